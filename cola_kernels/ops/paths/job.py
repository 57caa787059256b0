"""What the choice of a path needs to know about a call."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import torch


class Refused(RuntimeError):
    """The GPU, or this process's share of it, cannot run a path just now. No model has changed."""


class Job(ABC):
    """A kind of call. Its three back ends take the same arguments, write into their tensors, and return the same."""

    device: torch.device
    paths: list[str]  # those that can take the call, with the likely fastest first
    key: Hashable  # all that the kernels are compiled for; its repr is the same in every process
    precision: int  # of the products, from gpu.common.tiles
    copies: int = 1  # independent models, whose number compiles nothing but may change which path is fastest

    @abstractmethod
    def on_gpu(self, path: str, *arguments: Any) -> Any: ...

    @abstractmethod
    def on_cpu(self, *arguments: Any) -> Any: ...

    @abstractmethod
    def on_reference(self, *arguments: Any) -> Any: ...

    @abstractmethod
    def make_up(self, steps: int, copies: int, random: torch.Generator) -> tuple[Any, ...]:
        """Arguments on the device that take the same kernels, and hold nothing of the user's. Results start as NaN."""

    def drift(self, path: str) -> float | None:
        """For a path whose programs wait for each other, how far two runs may differ. None for any other path."""
        return None
