"""What the choice of a path needs to know about a call."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from cola_kernels.cells import Cell

# A trial has no more rows than this. Any further ones only take more programs.
MOST_ROWS = 256


def trial_rows(rows: int) -> int:
    """A number that is padded as `rows` is, and leaves the last tile part empty. Such batches share a verdict."""
    return min(MOST_ROWS, -(-rows // 16) * 16) - 3


def uniform(random: torch.Generator, shape: tuple[int, ...], low: float = -1, high: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu").uniform_(low, high, generator=random)


def made_up_weights(cell: Cell, fan_in: int, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    """Of the inputs. A sparse cell needs large ones to fire within a trial's few steps."""
    return uniform(random, shape) * ((20 if cell.sparse else 2) / fan_in**0.5)


def made_up_constants(cell: Cell, units: int, random: torch.Generator) -> Tensor:
    """[constants, units], well within their ranges and within +-1."""
    constants = uniform(random, (len(cell.constants), units), 0.1, 0.9)
    for row, constant in zip(constants, cell.constants, strict=True):
        low, high = max(constant.low, -1), min(constant.high, 1)
        row.mul_(high - low).add_(low)
    return constants


class Refused(RuntimeError):
    """The GPU, or this process's share of it, cannot run a path just now. No model has changed."""


class Job(ABC):
    """A kind of call. Its three back ends take the same arguments, and do the same with them."""

    name: str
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
    def make_up(self, steps: int, copies: int, random: torch.Generator, steady: bool = False) -> tuple[Any, ...]:
        """Arguments on the device that take the same kernels, and hold nothing of the user's. Results start as NaN.

        With `steady` nothing is learnt, so that a difference in the last bits cannot grow.
        """

    @abstractmethod
    def outcome(self, arguments: tuple[Any, ...], returned: Any) -> dict[str, Any]:
        """By name, the tensors on which the back ends must agree, at any depth. Before a run, `returned` is None."""

    def drift(self, path: str) -> float | None:
        """For a path whose programs wait for each other, how far two runs may differ. None for any other path."""
        return None
