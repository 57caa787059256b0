"""A CUDA graph that is put together from launches, node by node, through the driver.

Capturing a stream would be shorter, but other threads would notice. While it lasts they cannot synchronise the device,
and torch's capture also marks the device's random generator, so that their dropout raises.
"""

import ctypes
import weakref
from collections.abc import Iterator
from ctypes import byref, c_double, c_float, c_int64, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import triton

from cola_kernels.gpu.common.runtime import Launch

# Triton ends each kernel's parameters with pointers to scratch memory, which our kernels do not use.
SCRATCH_POINTERS = 2


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("unused", c_void_p * 3),
    )


class Graph:
    """Kernels that run one after another. They must have been launched once, which loads them."""

    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches  # keeps the kernels and their tensors alive
        self.executable = c_void_p()
        graph, last = c_void_p(), c_void_p()
        _call("cuGraphCreate", byref(graph), c_uint(0))
        try:
            for launch in launches:
                last = _add_node(graph, last, launch)
            _call("cuGraphInstantiateWithFlags", byref(self.executable), graph, c_uint64(0))
        finally:
            _driver().cuGraphDestroy(graph)
        weakref.finalize(self, _driver().cuGraphExecDestroy, self.executable).atexit = False

    def replay(self) -> None:
        """In the current stream."""
        active = triton.runtime.driver.active
        _call("cuGraphLaunch", self.executable, c_void_p(active.get_current_stream(active.get_current_device())))


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with the CUDA driver's error {code}")


def _add_node(graph: c_void_p, last: c_void_p, launch: Launch) -> c_void_p:
    kernel, values = launch.kernel, parameters(launch)
    description = KernelNode(
        function=kernel.function,
        grid=(launch.programs, 1, 1),
        block=(32 * kernel.metadata.num_warps, 1, 1),
        shared_bytes=kernel.metadata.shared,
        parameters=(c_void_p * len(values))(*map(ctypes.addressof, values)),
    )
    node = c_void_p()
    after = (byref(last), c_size_t(1)) if last else (None, c_size_t(0))
    _call("cuGraphAddKernelNode_v2", byref(node), graph, *after, byref(description))
    return node


def parameters(launch: Launch) -> list[Any]:
    """What the compiled kernel takes. The driver reads only as many bytes of an integer as its parameter has."""
    kinds = tuple(launch.kernel.src.signature.values())
    return [*_flatten(kinds, launch.arguments), *(c_void_p() for _ in range(SCRATCH_POINTERS))]


def _flatten(kind: Any, value: Any) -> Iterator[Any]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _flatten(*pair)
    elif kind.startswith("*"):
        yield c_void_p(value.data_ptr())
    elif kind != "constexpr":
        yield {"fp32": c_float, "fp64": c_double}.get(kind, c_int64)(value)
