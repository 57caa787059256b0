"""Which back end serves a call."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from cola_kernels.scan_job import Scans

BACKENDS = ("auto", "triton", "cpp", "reference")


def pick_backend(backend: str, device: torch.device) -> str:
    """Resolves "auto" for tensors on `device`."""
    if backend == "auto":
        backend = "triton" if device.type == "cuda" else "cpp"
    if backend == "cpp" and device.type != "cpu":
        raise ValueError(f'the C++ back end runs on the CPU, but the layer is on {device}; use layer.to("cpu")')
    return backend


_SCANS = {"triton": "gpu.scans", "cpp": "ops.scan_oracle", "reference": "ops.scan_oracle"}


@cache
def pick_scans(backend: str, device: torch.device) -> Scans:
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, expected one of {', '.join(map(repr, BACKENDS))}")
    module: Any = import_module(f"cola_kernels.{_SCANS[pick_backend(backend, device)]}")
    return module


def is_eager(tensor: Tensor) -> bool:
    """Whether a call may skip the dispatcher, which costs several times as much as a small step."""
    plain = type(tensor) is Tensor and not tensor.is_meta
    return plain and not torch.compiler.is_compiling() and not torch._C._len_torch_dispatch_stack()
