"""The rule without weights: RNN's backward scan, and `teaching_signal`. A program owns some units, in all rows."""

import triton
import triton.language as tl

from cola_kernels.gpu.common.old_cells import slope_at
from cola_kernels.gpu.common.rule import (
    LoopGain,
    Signal,
    alpha_sums,
    fit_alpha,
    fit_mu,
    load_gain,
    load_signal,
    mu_sums,
    store_gain,
    store_three,
    teaching_signal,
    track_loop_gain,
)
from cola_kernels.gpu.common.tiles import next_axis, span
from cola_kernels.gpu.scan.scan_kernels import Packed, load_step, rows_at, tile_of
from cola_kernels.reference import Settings

GIVEN = tl.constexpr(-1)  # in place of a cell: the two sequences hold s and the slope, not g and h


@triton.jit
def rule_settings(values: tl.tuple, dtype: tl.constexpr) -> Settings:
    """From rho_alpha, rho_mu, alpha_max and mu_max."""
    none = tl.full((), 0, dtype)
    rho_alpha, rho_mu = tl.full((), values[0], dtype), tl.full((), values[1], dtype)
    alpha_max, mu_max = tl.full((), values[2], dtype), tl.full((), values[3], dtype)
    return Settings(none, none, none, none, rho_alpha, rho_mu, alpha_max, mu_max)


@triton.jit
def load_rows(
    g: Packed, h: Packed, scored: tl.tensor, step: tl.tuple, units: tl.tensor, rows: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A tile of each sequence, and whether each row is scored."""
    a, b = load_step(g, h, step, units, rows, C)
    flags = rows < step[1]
    if scored is not None:
        flags = tl.load(scored + step[0] + rows, flags, 0) != 0
    return a, b, flags


@triton.jit
def signal_of(loaded: tl.tuple, mu: tl.tensor, C: tl.constexpr) -> Signal:
    s, slope, scored = loaded
    if C.cell != GIVEN:
        slope = slope_at(slope, slope, C.cell)
        s *= slope
    s, slope = tl.where(scored[None, :], s, 0.0), tl.where(scored[None, :], slope, 0.0)
    return teaching_signal(s, slope, scored.to(s.dtype), mu)


@triton.jit
def load_prev(
    prev: tl.tensor, loaded: tl.tuple, B: tl.tensor, units: tl.tensor, rows: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """The last step's signal, and which of the `loaded` rows are paired."""
    if prev is None:
        zeros = tl.full((C.units, C.rows), 0, loaded[0].dtype)
        signal, paired = Signal(zeros, zeros, zeros), rows < 0
    else:
        at, first = prev + rows * C.H, tl.program_id(0) * C.units
        signal = load_signal(at[None, :] + units[:, None], B * C.H, (units < C.H)[:, None] & (rows < B)[None, :])
        paired = tl.load(at + 3 * B * C.H + first, loaded[2], 0.0) > 0
    return signal, paired.to(loaded[0].dtype)


@triton.jit
def two_passes(
    sequences: tl.tuple,
    scored: tl.tensor,
    step: tl.tuple,
    prev: tl.tensor,
    now: tl.tensor,
    B: tl.tensor,
    gain: LoopGain,
    settings: Settings,
    C: tl.constexpr,
) -> LoopGain:
    """One step for any number of rows. `sequences` are g, h and delta. What it writes may overlie what it reads."""
    g, h, delta = sequences
    units = span(tl.program_id(0).to(tl.int64), C.units)
    mu, zeros = gain.mu, tl.full((C.units,), 0, gain.mu.dtype)
    above, below, pairs, block = zeros, zeros, tl.full((), 0, mu.dtype), tl.full((), 0, tl.int64)
    while block * C.rows < step[1]:
        rows = span(block, C.rows)
        loaded = load_rows(g, h, scored, step, units, rows, C)
        before, paired = load_prev(prev, loaded, B, units, rows, C)
        sums = alpha_sums(signal_of(loaded, mu, C), before, paired)
        above, below, pairs, block = above + sums[0], below + sums[1], pairs + tl.sum(paired, 0), block + 1
    gain = fit_alpha(gain, (above, below), pairs, settings)

    above, below, block = zeros, zeros, tl.full((), 0, tl.int64)
    while block * C.rows < step[1]:
        rows = span(block, C.rows)
        loaded = load_rows(g, h, scored, step, units, rows, C)
        before, paired = load_prev(prev, loaded, B, units, rows, C)
        signal = signal_of(loaded, mu, C)
        sums = mu_sums(signal, before, paired, gain.alpha)
        above, below, block = above + sums[0], below + sums[1], block + 1
        tl.debug_barrier()
        at, mask = now + rows[None, :] * C.H + units[:, None], (units < C.H)[:, None] & (rows < step[1])[None, :]
        store_three(at, B * C.H, mask, signal)
        tl.store(at + 3 * B * C.H, loaded[2].to(mu.dtype)[None, :], mask)
        tl.store(tile_of(delta, step[0], units, rows), signal.delta, mask)
    tl.debug_barrier()
    return fit_mu(gain, (above, below), pairs, settings)


@triton.jit(do_not_specialize=["B"])
def signal_step(
    s: tl.tensor,
    slope: tl.tensor,
    stats: tl.tensor,
    prev: tl.tensor,
    scored: tl.tensor,
    delta: tl.tensor,
    now: tl.tensor,
    B: tl.int64,
    rho_alpha: tl.float64,
    rho_mu: tl.float64,
    alpha_max: tl.float64,
    mu_max: tl.float64,
    C: tl.constexpr,
) -> None:
    units, B, H = span(tl.program_id(0).to(tl.int64), C.units), B.to(tl.int64), tl.full((), C.H, tl.int64)
    settings = rule_settings((rho_alpha, rho_mu, alpha_max, mu_max), stats.dtype.element_ty)
    gain = load_gain(stats + units, C.H, units < C.H)
    sequences = Packed(s, H), Packed(slope, H), Packed(delta, H)
    gain = two_passes(sequences, scored, (B * 0, B), prev, now, B, gain, settings, C)
    good = units < C.H
    for index in tl.static_range(6):
        good &= tl.abs(gain[index]) < float("inf")
    store_gain(stats + units, C.H, good, gain)


@triton.jit(do_not_specialize=["T", "B"])
def tracking_scan(
    g: Packed,
    h: Packed,
    stats: tl.tensor,
    scored: tl.tensor,
    prev: tl.tensor,
    starts: tl.tensor,
    T: tl.int64,
    B: tl.int64,
    rho_alpha: tl.float64,
    rho_mu: tl.float64,
    alpha_max: tl.float64,
    mu_max: tl.float64,
    C: tl.constexpr,
) -> None:
    """`prev` is None if the rows fit one tile, and then stay in registers. Otherwise it is zeros, [PREV, B, H]."""
    units, B = span(tl.program_id(0).to(tl.int64), C.units), B.to(tl.int64)
    settings = rule_settings((rho_alpha, rho_mu, alpha_max, mu_max), stats.dtype.element_ty)
    gain, i = load_gain(stats + units, C.H, units < C.H), tl.full((), 0, tl.int64)
    if prev is None:
        rows, zeros = tl.arange(0, C.rows), tl.full((C.units, C.rows), 0, gain.mu.dtype)
        before, was_scored = Signal(zeros, zeros, zeros), rows < 0
        step = rows_at(i, starts, T, B, C.descending)
        loaded = load_rows(g, h, scored, step, units, rows, C)
        while i < T:
            tl.debug_barrier()
            ahead = rows_at(i + 1, starts, T, B, C.descending)
            coming = load_rows(g, h, scored, ahead, units, rows, C)
            now = signal_of(loaded, gain.mu, C)
            tl.store(tile_of(g, step[0], units, rows), now.delta, (units < C.H)[:, None] & (rows < step[1])[None, :])
            gain = track_loop_gain(gain, now, before, (loaded[2] & was_scored).to(zeros.dtype), settings)
            i, step, before, was_scored, loaded = i + 1, ahead, now, loaded[2], coming
    else:
        while i < T:
            step = rows_at(i, starts, T, B, C.descending)
            gain = two_passes((g, h, g), scored, step, prev, prev, B, gain, settings, C)
            i += 1
    store_gain(stats + units, C.H, units < C.H, gain)


@triton.jit(do_not_specialize=["N"])
def fixed_scan(g: Packed, h: Packed, mu: tl.tensor, N: tl.int64, C: tl.constexpr) -> None:
    """While mu stays as it is, the steps do not depend on each other."""
    tile, block = next_axis(tl.program_id(0).to(tl.int64), (C.H + C.units - 1) // C.units)
    units, rows = span(tile, C.units), span(block, C.rows)
    now = signal_of(load_rows(g, h, None, (N * 0, N), units, rows, C), tl.load(mu + units, units < C.H, 0.0), C)
    tl.debug_barrier()
    tl.store(tile_of(g, 0, units, rows), now.delta, (units < C.H)[:, None] & (rows < N)[None, :])
