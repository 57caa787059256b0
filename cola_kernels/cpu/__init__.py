"""The CPU back end: hands tensors to the C++ extension."""

from cola_kernels.cpu.runtime import forced, instruction_set, instruction_sets, threads

__all__ = ["forced", "instruction_set", "instruction_sets", "threads"]
