"""Compiles, for a GPU that is not there, the very kernels that a call of the public API would launch on it.

This needs a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from cola_kernels.gpu import runtime


class Usage(NamedTuple):
    name: str
    registers: int  # per thread
    spilled: int  # bytes of stack per thread
    shared: int  # bytes per program


def usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return Usage(kernel.name, int(registers), int(stack), kernel.metadata.shared)


@contextmanager
def compiling_for(capability):
    """Launches on CPU tensors are specialised and compiled as usual, but do not run. Yields the distinct kernels."""
    kernels, run = [], jit.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        if kernel not in kernels:
            kernels.append(kernel)

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=driver)),
        mock.patch.object(jit.JITFunction, "run", compile_only),
        mock.patch.object(runtime, "on_device", lambda device: nullcontext()),
    ):
        yield kernels
