"""COLA's teaching signal and its running statistics, as in reference/rule.py. Tiles are [units, rows]."""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels import reference
from cola_kernels.gpu.common.tiles import inverse, row_sums
from cola_kernels.reference import Settings

EPS = tl.constexpr(reference.rule.EPS)


class LoopGain(NamedTuple):
    """[units] each."""

    S: tl.tensor
    Q: tl.tensor
    alpha: tl.tensor
    SAC: tl.tensor
    SAA: tl.tensor
    mu: tl.tensor


class Signal(NamedTuple):
    s: tl.tensor
    delta: tl.tensor
    slope: tl.tensor


@triton.jit
def teaching_signal(s: tl.tensor, slope: tl.tensor, scored: tl.tensor, mu: tl.tensor) -> Signal:
    """`scored` and, below, `paired` are 1 or 0 for each row. s is 0 in an unscored row, and so is the result."""
    return Signal(s, s * inverse(1 - mu[:, None] * slope), slope * scored[None, :])


@triton.jit
def alpha_sums(now: Signal, prev: Signal, paired: tl.tensor) -> tl.tuple:
    before = prev.delta * paired[None, :]
    return row_sums(now.delta * before, before * before)


@triton.jit
def mu_sums(now: Signal, prev: Signal, paired: tl.tensor, alpha: tl.tensor) -> tl.tuple:
    A = (alpha[:, None] * prev.s * now.slope - prev.slope * now.s) * paired[None, :]
    C = alpha[:, None] * prev.s - now.s
    return row_sums(A * C, A * A)


@triton.jit
def fit(old: tl.tuple, sums: tl.tuple, pairs: tl.tensor, rho: tl.tensor, most: tl.tensor) -> tl.tuple:
    """Moves two averages and their clipped ratio, unless no row is paired. A NaN stays in the averages."""
    share = tl.where(pairs > 0, 1 - rho, 0.0)
    each = inverse(tl.maximum(pairs, 1.0))
    above = old[0] + share * (sums[0] * each - old[0])
    below = old[1] + share * (sums[1] * each - old[1])
    ratio = tl.minimum(tl.maximum(above * inverse(below + EPS), -most), most)
    return above, below, tl.where(pairs > 0, ratio, old[2])


@triton.jit
def fit_alpha(gain: LoopGain, sums: tl.tuple, pairs: tl.tensor, settings: Settings) -> LoopGain:
    S, Q, alpha = fit((gain.S, gain.Q, gain.alpha), sums, pairs, settings.rho_alpha, settings.alpha_max)
    return LoopGain(S, Q, alpha, gain.SAC, gain.SAA, gain.mu)


@triton.jit
def fit_mu(gain: LoopGain, sums: tl.tuple, pairs: tl.tensor, settings: Settings) -> LoopGain:
    SAC, SAA, mu = fit((gain.SAC, gain.SAA, gain.mu), sums, pairs, settings.rho_mu, settings.mu_max)
    return LoopGain(gain.S, gain.Q, gain.alpha, SAC, SAA, mu)


@triton.jit
def track_loop_gain(gain: LoopGain, now: Signal, prev: Signal, paired: tl.tensor, settings: Settings) -> LoopGain:
    """For a batch that fits one tile. A larger one takes two passes, one for each fit."""
    pairs = tl.sum(paired, 0)
    gain = fit_alpha(gain, alpha_sums(now, prev, paired), pairs, settings)
    return fit_mu(gain, mu_sums(now, prev, paired, gain.alpha), pairs, settings)


@triton.jit
def load_settings(at: tl.tensor) -> Settings:
    return Settings(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
    )


@triton.jit
def load_three(at: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return tl.load(at, mask, 0.0), tl.load(at + stride, mask, 0.0), tl.load(at + stride + stride, mask, 0.0)


@triton.jit
def store_three(at: tl.tensor, stride: tl.tensor, mask: tl.tensor, values: tl.tuple) -> None:
    tl.store(at, values[0], mask)
    tl.store(at + stride, values[1], mask)
    tl.store(at + stride + stride, values[2], mask)


@triton.jit
def load_signal(at: tl.tensor, stride: tl.tensor, mask: tl.tensor) -> Signal:
    s, delta, slope = load_three(at, stride, mask)
    return Signal(s, delta, slope)


@triton.jit
def load_gain(at: tl.tensor, H: tl.constexpr, mask: tl.tensor) -> LoopGain:
    S, Q, alpha = load_three(at, H, mask)
    SAC, SAA, mu = load_three(at + 3 * H, H, mask)
    return LoopGain(S, Q, alpha, SAC, SAA, mu)


@triton.jit
def store_gain(at: tl.tensor, H: tl.constexpr, mask: tl.tensor, gain: LoopGain) -> None:
    store_three(at, H, mask, (gain.S, gain.Q, gain.alpha))
    store_three(at + 3 * H, H, mask, (gain.SAC, gain.SAA, gain.mu))
