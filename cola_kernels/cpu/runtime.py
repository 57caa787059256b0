"""The extension, and the instruction set and threads that it runs on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

# Loaded after torch, so that both share one OpenMP library and one pool of threads.
extension = import_module("cola_kernels._C")

# A forked child inherits that pool without its threads, so torch's own operations would wait for them for ever.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")


def instruction_sets() -> tuple[str, ...]:
    """Those that this machine can run, narrowest first."""
    return _INSTRUCTION_SETS[: extension.widest_isa() + 1]


def instruction_set() -> str:
    """The one in use."""
    return _INSTRUCTION_SETS[extension.active_isa()]


def has_threads() -> bool:
    """False if the extension was built without OpenMP, so that every call runs on one thread."""
    return extension.has_threads


def threads() -> int:
    """The most threads that a call uses: torch's number, but no more than there are cores."""
    return extension.usable_threads(torch.get_num_threads())


@contextmanager
def forced(instruction_set: str | None = None, threads: int = 0) -> Iterator[None]:
    """For tests and benchmarks: run on this instruction set, and on this many threads however small the job."""
    extension.force(instruction_sets().index(instruction_set or instruction_sets()[-1]), threads)
    try:
        yield
    finally:
        extension.force(extension.widest_isa(), 0)


def claim(tensors: list[torch.Tensor], writes: bool) -> Any:
    """A context in which no other thread's call changes the models that these tensors stand for, nor with `writes`
    reads them. Calls take their turns in the order in which they came."""
    return extension.Claim([tensor.data_ptr() for tensor in tensors], writes)
