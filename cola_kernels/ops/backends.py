"""Which back end serves a call."""

from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from cola_kernels.cpu import rnn as cpu_rnn
from cola_kernels.ops import scan_oracle
from cola_kernels.ops.rnn_products import Products
from cola_kernels.scan_job import Passes

BACKENDS = ("auto", "triton", "cpp", "reference")
# Keeps an operator out of torch.compile's CUDA graphs, where it could neither raise a fault nor keep a workspace.
NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,)


@cache
def pick_backend(backend: str, device: torch.device) -> str:
    """Resolves "auto" for tensors on `device`."""
    if backend == "auto":
        backend = "triton" if device.type == "cuda" else "cpp"
    if backend == "cpp" and device.type != "cpu":
        raise ValueError(f'the C++ back end runs on the CPU, but the layer is on {device}; use layer.to("cpu")')
    return backend


@cache
def pick_passes(backend: str, device: torch.device) -> Passes:
    """The kernels behind `RNN` and `teaching_signal`."""
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, expected one of {', '.join(map(repr, BACKENDS))}")
    backend = pick_backend(backend, device)
    if backend == "cpp":
        return cpu_rnn
    return Products(import_module("cola_kernels.gpu.scan.scans") if backend == "triton" else scan_oracle)


def is_eager(tensor: Tensor) -> bool:
    """Whether a call may skip the dispatcher, which costs several times as much as a small step."""
    if type(tensor) is not Tensor or tensor.is_meta or torch.compiler.is_compiling():
        return False
    C = torch._C  # a dispatch mode, torch.jit.trace and torch.func would each miss a call that went round them
    return not (C._len_torch_dispatch_stack() or C._is_tracing() or C._are_functorch_transforms_active())
