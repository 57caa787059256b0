"""Which back end serves a call."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

from cola_kernels.cpu import scan as cpu_scan
from cola_kernels.ops.host import OnHost, warn_once
from cola_kernels.ops.scan import oracle as scan_oracle
from cola_kernels.ops.scan.products import Products
from cola_kernels.spec.scan import Passes

BACKENDS = ("auto", "triton", "cpp", "reference")
OLDEST_GPU = (8, 0)  # the first with TF32 and bf16
# Keeps an operator out of torch.compile's CUDA graphs, where it could neither raise a fault nor keep a workspace.
NO_CUDA_GRAPH = (torch.Tag.cudagraph_unsafe,)


@cache
def pick_backend(backend: str, device: torch.device) -> str:
    """Resolves "auto" for tensors on `device`. Only "auto" gives "cpp" off the CPU, where it works on host copies."""
    if backend == "auto":
        return "cpp" if device.type == "cpu" or obstacle(device) else "triton"
    if backend == "cpp" and device.type != "cpu":
        raise ValueError(
            f'the C++ back end runs on the CPU, but the layer is on {device}; use layer.to("cpu") or backend="auto"'
        )
    if backend == "triton" and (reason := obstacle(device)):
        raise ValueError(f'the Triton back end cannot run on {device}, because {reason}; use backend="auto"')
    return backend


@cache
def obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on a device. On ROCm their inline PTX would end the process."""
    if device.type == "cuda" and torch.version.hip:
        return "the kernels need an NVIDIA GPU, and torch is built for ROCm"
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < OLDEST_GPU:
        return "the kernels need a GPU of sm_{}{} or later, and this one is sm_{}{}".format(*OLDEST_GPU, *capability)
    if device.type not in ("cpu", "cuda"):
        return "the kernels need an NVIDIA GPU"
    try:
        runtime = import_module("cola_kernels.gpu.common.runtime")
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    if device.type == "cpu" and not runtime.INTERPRETED:
        return "the kernels need an NVIDIA GPU, or TRITON_INTERPRET=1"
    return None


def on_cpp(module: Any, device: torch.device) -> Any:
    """A module of the C++ back end, for tensors on `device`."""
    if device.type == "cpu":
        return module
    warn_once(device, obstacle(device))
    return OnHost(module)


@cache
def pick_passes(backend: str, device: torch.device) -> Passes:
    """The kernels behind the autograd layers and `teaching_signal`."""
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}, expected one of {', '.join(map(repr, BACKENDS))}")
    if pick_backend(backend, device) == "triton":
        return import_module("cola_kernels.ops.paths.scan").ChosenPasses(backend)
    if backend != "reference":
        return on_cpp(cpu_scan, device)
    return Products(scan_oracle)
