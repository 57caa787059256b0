"""The size of an update, for layers that take their steps in torch. `reference.step_size` has the equations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cola_kernels.ops.online.faults import diverged
from cola_kernels.reference.rule import EPS
from cola_kernels.reference.step_size import DECAY, QUIET_POWER


class Scored(NamedTuple):
    """The rows that have a loss at one step. Signals are 0 in all others."""

    n: int
    weights: Tensor | None = None  # [B, 1]: w, but 1 in an unscored row; None if all are 1
    mask: Tensor | None = None  # [B], bool; None if all rows are scored

    def power(self, values: Tensor) -> float:
        """The mean of |values[b]|^2 over the scored rows."""
        flat = (values if self.mask is None else values[self.mask]).reshape(-1)
        return flat.dot(flat).item() / self.n


class Pace(NamedTuple):
    """What all layers' updates share at one step."""

    rate: float
    shrink: float  # the weight decay's factor
    normalized: bool


class Averages:
    """Running averages of a few numbers, kept on the host during a call. `store[0]` is the average of 1."""

    def __init__(self, store: Tensor) -> None:
        self.store = store
        self.mass, *self.values = store.tolist()

    def add(self, *values: float) -> list[float]:
        """Returns the averages without the bias of their start at 0."""
        self.mass += (1 - DECAY) * (1 - self.mass)
        self.values = [old + (1 - DECAY) * (new - old) for old, new in zip(self.values, values, strict=True)]
        return [value / self.mass for value in self.values]

    def write_back(self) -> None:
        self.store.copy_(torch.tensor([self.mass, *self.values], dtype=torch.float64, device="cpu"))


def checked(factor: float) -> float:
    """torch refuses a factor that fp32 cannot hold."""
    if not abs(factor) < 1e38:
        raise diverged([])
    return factor


def readout_step(averages: Averages, lr: float, error: Tensor, post: Tensor, rows: Scored) -> tuple[float, float]:
    """The rate and the readout's normalised step, from e / w [B, K] and [r 1]."""
    error_power, post_power = averages.add(rows._replace(mask=None).power(error), rows.power(post))
    rate = lr * math.sqrt(error_power / (error_power + QUIET_POWER))
    return rate, rate / (math.sqrt(rows.n * (error_power / error.shape[1] + EPS)) * post_power)


class UnitSteps:
    """One layer's step for each unit or channel. `norms` is [2 + units]: the averages of 1, |pre|^2 and (d / w)^2."""

    def __init__(self, norms: Tensor) -> None:
        self.averages, self.signal = Averages(norms[:2]), norms[2:]
        self.decay, self.eps = norms.new_full((), DECAY), norms.new_full((), EPS)  # torch is slower with numbers

    def __call__(self, pace: Pace, rows: Scored, d: Tensor, pre_power: float) -> tuple[float, Tensor]:
        """d is [B, units], or [B, units, ...] with positions. The step is the product of the two results."""
        if not pace.normalized:
            return checked(pace.rate / rows.n), torch.ones_like(self.signal)
        if rows.weights is not None:
            d = d / (rows.weights if d.dim() == 2 else rows.weights.view(-1, *[1] * (d.dim() - 1)))
        count = rows.n * math.prod(d.shape[2:])
        (pre_power,) = self.averages.add(pre_power)
        mass = self.averages.mass
        self.signal.mul_(self.decay).add_((d * d).sum((0, *range(2, d.dim()))), alpha=(1 - DECAY) / count)
        scale = torch.add(self.signal, self.eps, alpha=mass).rsqrt_()
        return checked(pace.rate * math.sqrt(mass / count) / pre_power), scale
