"""Builds a module whose tensors have shapes and no memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_FILLED = {"rand", "randn", "zeros", "ones"}


@contextmanager
def shapes_only() -> Iterator[None]:
    with torch.device("meta"), _SkipArithmetic():
        yield


class _SkipArithmetic(TorchFunctionMode):
    """Answers the operations that initialise weights with empty tensors.

    The meta device's own versions of them import torch's compiler, which takes seconds. Any other operation is left to
    that device, and so is right but may be slow.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if name in _FILLED and kwargs.get("device") is None:
            return torch.empty(*args, **{key: value for key, value in kwargs.items() if key != "generator"})
        if not tensors or not tensors[0].is_meta:
            return func(*args, **kwargs)
        tags = _tags(name)
        if name.endswith("_") and not name.endswith("__") and name != "requires_grad_":
            return func(*args, **kwargs) if torch.Tag.inplace_view in tags else tensors[0]
        if torch.Tag.pointwise in tags:
            sample = func(*map(_one_value, args), **{key: _one_value(value) for key, value in kwargs.items()})
            return torch.empty(np.broadcast_shapes(*(tensor.shape for tensor in tensors)), dtype=sample.dtype)
        return func(*args, **kwargs)


def _tags(name: str) -> set[torch.Tag]:
    operator = getattr(torch.ops.aten, {"__rsub__": "sub", "__rdiv__": "div", "__rpow__": "pow"}.get(name, name), None)
    if name.startswith("__r") or not name.startswith("__"):
        return {tag for overload in getattr(operator, "overloads", list)() for tag in getattr(operator, overload).tags}
    return set()


def _one_value(value: Any) -> Any:
    """Stands in for a tensor where only the result's type is wanted."""
    return torch.ones((1,) * value.dim(), dtype=value.dtype, device="cpu") if isinstance(value, Tensor) else value
