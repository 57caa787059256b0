"""Which back end serves a call."""

import torch

BACKENDS = ("auto", "triton", "cpp", "reference")


def pick_backend(backend: str, device: torch.device) -> str:
    """Resolves "auto" for tensors on `device`."""
    if backend == "auto":
        backend = "triton" if device.type == "cuda" else "cpp"
    if backend == "cpp" and device.type != "cpu":
        raise ValueError(f'the C++ back end runs on the CPU, but the layer is on {device}; use layer.to("cpu")')
    return backend
