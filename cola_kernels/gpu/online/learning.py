"""What all paths do between the error and the weights, as in reference/online.py, step_size.py, averaging.py and
centring.py. `n` counts a step's scored rows. It is 0 for a frozen layer, and then nothing changes."""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit, backward
from cola_kernels.gpu.common.rule import EPS, LoopGain, load_gain
from cola_kernels.gpu.common.tiles import clip, inverse
from cola_kernels.gpu.online.layout import Tally
from cola_kernels.reference import averaging, centring, step_size
from cola_kernels.spec.settings import Settings

SHARE, QUIET_POWER = tl.constexpr(1 - step_size.DECAY), tl.constexpr(step_size.QUIET_POWER)
SPAN_SHARE, MOST_SPAN = tl.constexpr(averaging.SPAN_SHARE), tl.constexpr(averaging.MOST_SPAN)
WAIT_GROWTH, MOST_WAIT = tl.constexpr(averaging.WAIT_GROWTH), tl.constexpr(averaging.MOST_WAIT)
MOST_AGE, MOST_MOVE = tl.constexpr(averaging.MOST_AGE), tl.constexpr(centring.MOST_MOVE)
SURGE_SHARE = tl.constexpr(step_size.SURGE_SHARE)


class Norms(NamedTuple):
    """As spec.design.NORMS."""

    mass: tl.tensor
    error: tl.tensor
    readout: tl.tensor
    age: tl.tensor
    waited: tl.tensor


class Step(NamedTuple):
    shrink: tl.tensor
    size: tl.tensor  # for each summed input


@triton.jit
def load_norms(at: tl.tensor) -> Norms:
    return Norms(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))


@triton.jit
def store_norms(at: tl.tensor, norms: Norms) -> None:
    for index in tl.static_range(len(norms)):
        tl.store(at + index, norms[index])


@triton.jit
def load_clipped_gain(at: tl.tensor, mask: tl.tensor, settings: Settings, C: tl.constexpr) -> LoopGain:
    gain = load_gain(at, C.W, mask)
    return LoopGain(gain.S, gain.Q, gain.alpha, gain.SAC, gain.SAA, clip(gain.mu, settings.mu_max))


@triton.jit
def rate_penalty(h_sum: tl.tensor, real: tl.tensor, w: tl.tensor, n: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Its gradient by the outputs, from their sums over the scored rows."""
    excess = tl.where(real, h_sum * inverse(tl.maximum(n, 1.0)) - L.cell.entry.rate_target[1], 0.0)
    return excess[:, None] * L.cell.entry.rate_target[0] * tl.maximum(w, 0.0)[None, :]


@triton.jit
def through_cell(unit: Unit, delta: tl.tensor, OUTPUT: tl.constexpr, CELL: tl.constexpr) -> Gradient:
    """From the teaching signal of one of a unit's outputs to the gradient by its sums."""
    after: tl.tuple = ()
    for plane in tl.static_range(len(unit.after)):
        after += (delta if plane == OUTPUT else tl.zeros_like(delta),)
    return backward(unit, after, CELL)


@triton.jit
def average(old: tl.tensor, total: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Moves an average towards the mean over the scored rows."""
    return tl.where(n > 0, old + (total * inverse(n) - old) * SHARE, old)


@triton.jit
def unweighted(d: tl.tensor, w: tl.tensor) -> tl.tensor:
    """(d / w)^2, for d [units, rows] that is 0 where w is not positive."""
    d *= inverse(tl.maximum(w, 1e-37))[None, :]
    return d * d


@triton.jit
def move_norms(
    norms: Norms, error: tl.tensor, post: tl.tensor, tally: Tally, settings: Settings, C: tl.constexpr
) -> tl.tuple:
    """From the scored rows' sums of |e / w|^2 and |[r 1]|^2. Also returns the snapshot's share, which is mostly 0."""
    n = tally.n
    counts = (n > 0) & (settings.lr > 0) & (tally.factor > 0)
    age, waited = tl.minimum(norms.age + counts.to(n.dtype), MOST_AGE), norms.waited + counts.to(n.dtype)
    due = counts & (waited >= tl.minimum(1 + tl.floor(age * (1 / WAIT_GROWTH)), MOST_WAIT))
    share = tl.minimum(waited * inverse(tl.minimum(tl.maximum(age * SPAN_SHARE, 1.0), MOST_SPAN)), 1.0)
    error, post = average(norms.error, error * (1 / C.K), n), average(norms.readout, post, n)
    return Norms(average(norms.mass, n, n), error, post, age, tl.where(due, 0.0, waited)), tl.where(due, share, 0.0)


@triton.jit
def step_of(
    norms: Norms,
    power: tl.tuple,
    signal: tl.tensor,
    ratio: tl.tensor,
    tally: Tally,
    settings: Settings,
    C: tl.constexpr,
    READOUT: tl.constexpr,
) -> Step:
    """`power` is the average of |z|^2 and its sum at this step, and `signal` the average of (d / w)^2."""
    rate = settings.lr * tally.factor
    size = tl.broadcast_to(inverse(tally.n), signal.shape)
    if C.normalized:
        v_o = norms.error * inverse(norms.mass)
        rate *= tl.sqrt(v_o * C.K * inverse(v_o * C.K + QUIET_POWER))
        least = power[1] * inverse(tally.n) * SURGE_SHARE
        size = inverse(tl.sqrt(tally.n)) * inverse(tl.maximum(power[0] * inverse(norms.mass), least))
        size *= inverse(tl.sqrt(signal * inverse(norms.mass) + EPS))
    moves, decay = (tally.n > 0) & (ratio > 0), settings.weight_decay * (rate if READOUT else rate * ratio)
    return Step(tl.where(moves, 1 - decay, 1.0), tl.where(moves, rate * ratio * size, 0.0))


@triton.jit
def descend(W: tl.tensor, shrink: tl.tensor, size: tl.tensor, outer: tl.tensor) -> tl.tensor:
    """The step stays outside the product: tensor cores truncate, so summing straight into W would decay it."""
    return shrink * W - size * outer


@triton.jit
def snapshot(at: tl.tensor, mask: tl.tensor, W: tl.tensor, share: tl.tensor, C: tl.constexpr) -> None:
    """Moves the average of the weights W, whose own place is `at`."""
    old = tl.load(at + C.average_offset, mask, 0.0)
    tl.debug_barrier()
    tl.store(at + C.average_offset, old + share * (W - old), mask)


@triton.jit
def move_centre(centre: tl.tensor, z_sum: tl.tensor, n: tl.tensor, share: tl.tensor) -> tl.tensor:
    """From the sum of the centred z over the scored rows."""
    return tl.where(n > 0, centre + share * clip(z_sum * inverse(n), MOST_MOVE), centre)
