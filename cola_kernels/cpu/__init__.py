"""The CPU back end: hands tensors to the C++ extension."""

from cola_kernels.cpu.runtime import forced, has_threads, instruction_set, instruction_sets, threads

__all__ = ["forced", "has_threads", "instruction_set", "instruction_sets", "threads"]
