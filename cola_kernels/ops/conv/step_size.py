"""The step sizes in torch, with every number kept on the device.

`reference.step_size` has the equations. A step without scored rows cannot be skipped without asking the device, so it
is taken with a rate of 0, and moves no average.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cola_kernels.reference.rule import EPS
from cola_kernels.reference.step_size import DECAY, QUIET_POWER, SURGE_SHARE


class Rows:
    """The step weights w of one update, [B], which are 0 in a row that is not scored."""

    def __init__(self, w: Tensor) -> None:
        self.scored = w > 0
        count = self.scored.sum(dtype=w.dtype)
        self.per_w = w.reciprocal().where(self.scored, 0)
        self.any = count.clamp(max=1)  # 0 or 1
        self.n = count.clamp(min=1)
        self.speed = (1 - DECAY) * self.any  # of the running averages
        self.shares = self.scored / self.n

    def power(self, values: Tensor) -> Tensor:
        """The mean of |values[b]|^2 over the scored rows."""
        flat = (values.movedim(1, -1) if values.stride(1) == 1 else values).flatten(1)  # in memory's order
        return torch.linalg.vector_norm(flat, dim=1).square() @ self.shares

    def patch_power(self, maps: Tensor, taps: int) -> Tensor:
        """The mean squared length of `taps` positions of [B, channels, ...]."""
        return self.power(maps) * (taps / math.prod(maps.shape[2:]))


class Pace(NamedTuple):
    """What the layers' updates share."""

    rate: Tensor
    rows: Rows
    normalized: bool


def _unbiased(average: Tensor, mass: Tensor) -> Tensor:
    """Before the first scored step both are 0. The result is then 1, so that the step of 0 stays finite."""
    return (average / mass).where(mass > 0, 1)


def readout_step(norms: Tensor, lr: Tensor | float, rows: Rows, error: Tensor, post: Tensor) -> tuple[Pace, Tensor]:
    """Moves the first three norms, and returns the normalised pace and the readout's step. `post` is [r 1]."""
    K = error.shape[1]
    present = rows.power(post)
    norms[:3].lerp_(torch.stack([rows.any, rows.power(error) / K, present]), rows.speed)
    v_o, post_power = _unbiased(norms[1:3], norms[0])
    post_power = post_power.maximum(SURGE_SHARE * present)
    rate = lr * rows.any * torch.sqrt(v_o / (v_o + QUIET_POWER / K))
    return Pace(rate, rows, True), rate / (torch.sqrt(rows.n * (v_o + EPS)) * post_power)


def unit_steps(pace: Pace, mass: Tensor, pre: Tensor, signal: Tensor, pre_power: Tensor | float, d: Tensor) -> Tensor:
    """Each channel's step for d, [B, channels, ...]. Moves the averages `pre` and `signal`, but not their `mass`."""
    rows, positions = pace.rows, math.prod(d.shape[2:])
    if not pace.normalized:
        return (pace.rate / rows.n).expand_as(signal)
    squares = (d * d).sum(tuple(range(2, d.dim()))) if d.dim() > 2 else d * d
    present = 1 + pre_power
    pre.add_(rows.speed * (present - pre))
    signal.lerp_(rows.per_w @ (squares * rows.per_w[:, None]) / (rows.n * positions), rows.speed)
    common = pace.rate / (torch.sqrt(rows.n * positions) * _unbiased(pre, mass).clamp(min=SURGE_SHARE * present))
    return common * torch.rsqrt(_unbiased(signal, mass) + EPS)
