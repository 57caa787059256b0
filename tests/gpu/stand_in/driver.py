"""Runs Triton's own binder, compiler, loader and launcher on CPU tensors, against the libcuda in cuda.c.

This needs a process without TRITON_INTERPRET, in which the real libcuda has not been loaded.
"""

import ctypes
import re
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext
from ctypes import c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends import nvidia
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler import CompiledKernel

from cola_kernels.gpu.common import graph, replay, runtime
from cola_kernels.ops import backends

KIB = 1024
# The most shared memory for one program, by compute capability.
SHARED = {75: 64 * KIB, 80: 163 * KIB, 86: 99 * KIB, 89: 99 * KIB, 90: 227 * KIB, 120: 99 * KIB}
OnKernel = ctypes.CFUNCTYPE(None, c_void_p, c_int, c_int, c_int, c_int, ctypes.POINTER(c_void_p))


class Received(NamedTuple):
    """A launch or a graph's node, as the driver sees it."""

    name: str
    programs: int
    threads: int
    shared: int
    parameters: list  # the bytes of each, as many as the kernel's PTX declares


class Gpu:
    def __init__(self):
        self.kernels = []  # the distinct ones that Triton loaded or refused to
        self.launches = []
        self.nodes = []
        self.expected = []  # the launches that were asked for

    def on_kernel(self, function, is_node, programs, threads, shared, parameters):
        (kernel,) = (kernel for kernel in self.kernels if kernel.function == function)
        values = [ctypes.string_at(parameters[index], size) for index, size in enumerate(parameter_sizes(kernel))]
        (self.nodes if is_node else self.launches).append(Received(kernel.name, programs, threads, shared, values))

    def check_parameters(self):
        """Triton's launcher, the PTX signature and our graphs must agree on every parameter."""
        for asked, received in zip(self.expected, self.launches, strict=True):
            values = graph.parameters(asked)
            wanted = [bytes(value)[: len(got)] for value, got in zip(values, received.parameters, strict=True)]
            assert received.parameters == wanted, received.name


@cache
def parameter_sizes(kernel):
    signature = re.search(r"\.entry [^)]*", kernel.asm["ptx"])[0]
    return [max(1, int(bits) // 8) for bits in re.findall(r"\.param \.[a-z](\d+)", signature)]


@cache
def libcuda():
    folder = tempfile.TemporaryDirectory()
    path, headers = Path(folder.name, "libcuda.so.1"), Path(nvidia.__path__[0], "include")
    source = Path(__file__).with_name("cuda.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-I", headers, source, "-o", path, f"-Wl,-soname,{path.name}"], check=True
    )
    triton.knobs.nvidia.libcuda_path = folder.name
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.folder = folder
    return library


def graph_launches():
    return c_int.in_dll(libcuda(), "graph_launches").value


@contextmanager
def gpu_of(capability):
    """Launches are compiled for that GPU, loaded within its limits and handed to the driver, but nothing runs."""
    gpu, load, obstacle = Gpu(), CompiledKernel._init_handles, backends.obstacle
    callback = OnKernel(gpu.on_kernel)
    c_void_p.in_dll(libcuda(), "on_kernel").value = ctypes.cast(callback, c_void_p).value
    c_int.in_dll(libcuda(), "shared_limit").value = SHARED[capability]
    driver = CudaDriver()
    driver.get_current_device = lambda: capability  # Triton keeps its kernels by device
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: divmod(capability, 10)
    triton.runtime.driver.set_active(driver)

    def launcher(kernel):
        if kernel not in gpu.kernels:
            gpu.kernels.append(kernel)
        if kernel._run is None:
            load(kernel)
        return kernel._run

    with (
        mock.patch.object(CompiledKernel, "run", property(launcher)),
        mock.patch.object(backends, "obstacle", lambda device: None if device.type == "cpu" else obstacle(device)),
        mock.patch.object(runtime, "on_device", lambda device: nullcontext()),
        mock.patch.object(runtime, "is_hopper", lambda device: capability == 90),
        mock.patch.dict(replay._kept, clear=True),
        mock.patch.object(replay.Captures, "run", lambda _, work, form: work(form)),
        runtime.recording() as gpu.expected,
    ):
        yield gpu
    backends.pick_backend.cache_clear()
    backends.pick_passes.cache_clear()
    gpu.check_parameters()
