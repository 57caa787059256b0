"""The step size and the update, as in reference/step_size.py. A step with no scored row changes nothing."""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.rule import EPS
from cola_kernels.gpu.common.tiles import inverse
from cola_kernels.reference import Settings, step_size

SHARE = tl.constexpr(1 - step_size.DECAY)
QUIET_POWER = tl.constexpr(step_size.QUIET_POWER)


class Norms(NamedTuple):
    """The scalars of reference.Norms; `pre` is one layer's."""

    mass: tl.tensor
    error: tl.tensor
    readout: tl.tensor
    pre: tl.tensor


class Steps(NamedTuple):
    shrink: tl.tensor
    readout: tl.tensor
    units: tl.tensor  # [units]


@triton.jit
def average(old: tl.tensor, total: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Moves an average towards the mean over the n scored rows."""
    return tl.where(n > 0, old + (total * inverse(n) - old) * SHARE, old)


@triton.jit
def move_norms(norms: Norms, error: tl.tensor, post: tl.tensor, pre: tl.tensor, n: tl.tensor, K: tl.constexpr) -> Norms:
    """From the sums over the scored rows of |e / w|^2, |r|^2 and |[h_prev u]|^2."""
    return Norms(
        average(norms.mass, n, n),
        average(norms.error, error * (1 / K), n),
        average(norms.readout, post + n, n),
        average(norms.pre, pre + n, n),
    )


@triton.jit
def unweighted(d: tl.tensor, w: tl.tensor) -> tl.tensor:
    """(d / w)^2, for d [units, rows] that is 0 where w is not positive."""
    d *= inverse(tl.maximum(w, 1e-37))[None, :]
    return d * d


@triton.jit
def step_sizes(
    norms: Norms,
    signal: tl.tensor,
    n: tl.tensor,
    factor: tl.tensor,
    settings: Settings,
    K: tl.constexpr,
    NORMALIZED: tl.constexpr,
) -> Steps:
    """`factor` is this step's of the schedule."""
    rate = settings.lr * factor
    if NORMALIZED:
        v_o = norms.error * inverse(norms.mass)
        rate *= tl.sqrt(v_o * K * inverse(v_o * K + QUIET_POWER))
        scale = rate * norms.mass * inverse(tl.sqrt(n))
        step_o = scale * inverse(norms.readout) * inverse(tl.sqrt(v_o + EPS))
        step_i = scale * inverse(norms.pre) * inverse(tl.sqrt(signal * inverse(norms.mass) + EPS))
    else:
        step_o = rate * inverse(n)
        step_i = tl.broadcast_to(step_o, signal.shape)
    return Steps(
        tl.where(n > 0, 1 - settings.weight_decay * rate, 1.0),
        tl.where(n > 0, settings.readout_lr_ratio * step_o, 0.0),
        tl.where(n > 0, step_i, 0.0),
    )


@triton.jit
def descend(W: tl.tensor, shrink: tl.tensor, step: tl.tensor, outer: tl.tensor) -> tl.tensor:
    """The step stays outside the product: tensor cores truncate, so summing straight into W would decay it."""
    return shrink * W - step * outer
