"""Runs the C++ back end for tensors on another device, through copies on the host."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from cola_kernels.torch_private import tree_map_only

Result = TypeVar("Result")


def on_host(function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `function` on copies of the tensors in `arguments`, at any depth. Copies back those that it changed, and
    moves those that it returns."""
    copies: list[tuple[Tensor, Tensor, Tensor]] = []

    def copy_in(tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("this call runs on copies on the CPU, so a CUDA graph cannot hold it; call it eagerly")
        copy = tensor.detach().to("cpu", memory_format=torch.contiguous_format)
        copies.append((tensor, copy, copy.clone()))
        return copy

    with torch.inference_mode(False):
        on_cpu = tree_map_only(Tensor, copy_in, arguments)
    try:
        result = function(*on_cpu)
    finally:  # what was learnt before an error is kept, as it is on the CPU
        with torch.inference_mode():
            for tensor, copy, before in copies:
                if not _same_bits(copy, before):
                    tensor.detach().copy_(copy)
    return tree_map_only(Tensor, lambda tensor: tensor.to(copies[0][0].device), result) if copies else result


class OnHost:
    """A module of the C++ back end, whose functions take tensors on any device."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self.module, name)
        return lambda *arguments: on_host(function, *arguments)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    """Unlike torch.equal, this takes a NaN to equal itself."""
    return torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))


@cache
def warn_once(device: torch.device, reason: str) -> None:
    warnings.warn(
        f"cola-kernels runs its C++ kernels on copies of the tensors on {device}, because {reason}. "
        "The results are right, but a layer that is kept on the CPU is faster.",
        stacklevel=2,
    )
