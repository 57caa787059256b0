"""The rule without weights: an autograd layer's COLA scan, and `teaching_signal`.

A program of the kernels that move the statistics owns some units, in all rows. They write delta, which `through_cell`
then takes back to the summed inputs, for all steps at once.
"""

import triton
import triton.language as tl

from cola_kernels.gpu import cells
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
from cola_kernels.gpu.common.tiles import span
from cola_kernels.gpu.scan.recurrence import own_tile
from cola_kernels.gpu.scan.tape import (
    Data,
    Tile,
    load_constants,
    load_given,
    load_tape,
    rows_at,
    store_blocks,
    store_deltas,
    tile_at,
    unit_of,
    zero_blocks,
)
from cola_kernels.spec import scan
from cola_kernels.spec.settings import Settings

MOST_LOOP_GAIN = tl.constexpr(scan.MOST_LOOP_GAIN)


@triton.jit
def rule_settings(values: tl.tuple, dtype: tl.constexpr) -> Settings:
    """From rho_alpha, rho_mu, alpha_max and mu_max."""
    none = tl.full((), 0, dtype)
    rho_alpha, rho_mu = tl.full((), values[0], dtype), tl.full((), values[1], dtype)
    alpha_max, mu_max = tl.full((), values[2], dtype), tl.full((), values[3], dtype)
    return Settings(none, none, none, none, rho_alpha, rho_mu, alpha_max, mu_max)


@triton.jit
def load_clipped_gain(stats: tl.tensor, units: tl.tensor, settings: Settings, C: tl.constexpr) -> LoopGain:
    """mu_max may have been lowered since mu was fitted."""
    S, Q, alpha, SAC, SAA, mu = load_gain(stats + units, C.U, units < C.U)
    return LoopGain(S, Q, alpha, SAC, SAA, tl.minimum(tl.maximum(mu, -settings.mu_max), settings.mu_max))


@triton.jit
def load_rows(data: Data, tile: Tile, C: tl.constexpr) -> tl.tuple:
    """g, the tape, and whether each row is scored, which `data.live` holds."""
    scored = tile.present
    if C.live:
        scored = tl.load(data.live + tile.at, tile.present, 0) != 0
    return load_given(data, tile, 1, C)[0], load_tape(data, tile, C), tl.reshape(scored, (C.rows,))


@triton.jit
def signal_of(data: Data, loaded: tl.tuple, p: tl.tuple, mu: tl.tensor, C: tl.constexpr, CELL: tl.constexpr) -> Signal:
    """Without a cell, s and the slope stand in for g and the outputs."""
    g, tape, scored = loaded
    if CELL is None:
        s, slope = g, tape[0]
    else:
        slope = cells.slope_of(unit_of(data, tape, p, C, CELL), CELL)
        s = slope * g
    s, slope = tl.where(scored[None, :], s, 0.0), tl.where(scored[None, :], slope, 0.0)
    signal = teaching_signal(s, slope, scored.to(s.dtype), mu)
    if CELL is None:
        capped = s * (1 / (1 - MOST_LOOP_GAIN))
        signal = Signal(s, tl.where(mu[:, None] * slope > MOST_LOOP_GAIN, capped, signal.delta), slope)
    return signal


@triton.jit
def load_prev(prev: tl.tensor, B: tl.tensor, units: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The last step's signal, and whether each row was scored."""
    at, first = prev + rows * C.U, tl.program_id(0) * C.units
    signal = load_signal(at[None, :] + units[:, None], B * C.U, (units < C.U)[:, None] & (rows < B)[None, :])
    return signal, tl.load(at + 3 * B * C.U + first, rows < B, 0.0) > 0


@triton.jit
def store_prev(
    prev: tl.tensor, signal: Signal, scored: tl.tensor, B: tl.tensor, units: tl.tensor, rows: tl.tensor, C: tl.constexpr
) -> None:
    at, mask = prev + rows[None, :] * C.U + units[:, None], (units < C.U)[:, None] & (rows < B)[None, :]
    store_three(at, B * C.U, mask, signal)
    tl.store(at + 3 * B * C.U, scored.to(signal.s.dtype)[None, :], mask)


@triton.jit
def two_passes(
    data: Data,
    step: tl.tuple,
    carried: tl.tuple,
    B: tl.tensor,
    p: tl.tuple,
    gain: LoopGain,
    settings: Settings,
    C: tl.constexpr,
    CELL: tl.constexpr,
) -> LoopGain:
    """One step for any number of rows. `carried` is `prev` and `now`. What it writes may overlie what it reads."""
    prev, now = carried
    units = span(tl.program_id(0).to(tl.int64), C.units)
    mu, zeros = gain.mu, tl.full((C.units,), 0, gain.mu.dtype)
    above, below, pairs, block = zeros, zeros, tl.full((), 0, mu.dtype), tl.full((), 0, tl.int64)
    while block * C.rows < step[1]:
        rows = span(block, C.rows)
        loaded = load_rows(data, tile_at(step, units, rows, C), C)
        before, was_scored = load_prev(prev, B, units, rows, C)
        paired = (loaded[2] & was_scored).to(mu.dtype)
        sums = alpha_sums(signal_of(data, loaded, p, mu, C, CELL), before, paired)
        above, below, pairs, block = above + sums[0], below + sums[1], pairs + tl.sum(paired, 0), block + 1
    gain = fit_alpha(gain, (above, below), pairs, settings)

    above, below, block = zeros, zeros, tl.full((), 0, tl.int64)
    while block * C.rows < step[1]:
        rows = span(block, C.rows)
        tile = tile_at(step, units, rows, C)
        loaded = load_rows(data, tile, C)
        before, was_scored = load_prev(prev, B, units, rows, C)
        signal = signal_of(data, loaded, p, mu, C, CELL)
        sums = mu_sums(signal, before, (loaded[2] & was_scored).to(mu.dtype), gain.alpha)
        above, below, block = above + sums[0], below + sums[1], block + 1
        tl.debug_barrier()
        store_prev(now, signal, loaded[2], B, units, rows, C)
        tl.debug_barrier()
        tl.store(data.d + tile.at * C.U + tile.units, signal.delta, tile.mask)
    tl.debug_barrier()
    return fit_mu(gain, (above, below), pairs, settings)


@triton.jit(do_not_specialize=["B"])
def signal_step(
    data: Data,
    stats: tl.tensor,
    prev: tl.tensor,
    now: tl.tensor,
    B: tl.int64,
    rho_alpha: tl.float64,
    rho_mu: tl.float64,
    alpha_max: tl.float64,
    mu_max: tl.float64,
    C: tl.constexpr,
) -> None:
    units, B = span(tl.program_id(0).to(tl.int64), C.units), B.to(tl.int64)
    settings = rule_settings((rho_alpha, rho_mu, alpha_max, mu_max), stats.dtype.element_ty)
    gain = load_clipped_gain(stats, units, settings, C)
    gain = two_passes(data, (B * 0, B), (prev, now), B, (), gain, settings, C, None)
    good = units < C.U
    for index in tl.static_range(6):
        good &= tl.abs(gain[index]) < float("inf")
    store_gain(stats + units, C.U, good, gain)


@triton.jit(do_not_specialize=["T", "B"])
def tracking_scan(
    data: Data,
    stats: tl.tensor,
    prev: tl.tensor,
    T: tl.int64,
    B: tl.int64,
    rho_alpha: tl.float64,
    rho_mu: tl.float64,
    alpha_max: tl.float64,
    mu_max: tl.float64,
    ONE_TILE: tl.constexpr,
    C: tl.constexpr,
    CELL: tl.constexpr,
) -> None:
    """Writes delta to `data.d`, [N, U]. If the rows fit one tile, the last step's signal stays in registers."""
    units, B = span(tl.program_id(0).to(tl.int64), C.units), B.to(tl.int64)
    settings = rule_settings((rho_alpha, rho_mu, alpha_max, mu_max), stats.dtype.element_ty)
    gain, p = load_clipped_gain(stats, units, settings, C), load_constants(data, units, C, CELL)
    i = tl.full((), 0, tl.int64)
    if ONE_TILE:
        rows = tl.arange(0, C.rows)
        before, was_scored = load_prev(prev, B, units, rows, C)
        step = rows_at(i, data.starts, T, B, C)
        loaded = load_rows(data, tile_at(step, units, rows, C), C)
        while i < T:
            ahead = rows_at(i + 1, data.starts, T, B, C)
            coming = load_rows(data, tile_at(ahead, units, rows, C), C)
            now, tile = signal_of(data, loaded, p, gain.mu, C, CELL), tile_at(step, units, rows, C)
            tl.store(data.d + tile.at * C.U + tile.units, now.delta, tile.mask)
            gain = track_loop_gain(gain, now, before, (loaded[2] & was_scored).to(gain.mu.dtype), settings)
            i, step, before, was_scored, loaded = i + 1, ahead, now, loaded[2], coming
        tl.debug_barrier()
        store_prev(prev, before, was_scored, B, units, rows, C)
    else:
        while i < T:
            gain = two_passes(data, rows_at(i, data.starts, T, B, C), (prev, prev), B, p, gain, settings, C, CELL)
            i += 1
    store_gain(stats + units, C.U, units < C.U, gain)


@triton.jit(do_not_specialize=["N"])
def through_cell(data: Data, mu: tl.tensor, N: tl.int64, C: tl.constexpr, CELL: tl.constexpr) -> None:
    """Takes delta back through the cell. With `mu`, which then stays as it is, g is given and delta is formed here.

    `data.by_constants` is [constants, N, U].
    """
    units, rows = own_tile(C)
    tile, p = tile_at((N * 0, N), units, rows, C), load_constants(data, units, C, CELL)
    loaded = load_rows(data, tile, C)
    delta = loaded[0]
    if mu is not None:
        delta = signal_of(data, loaded, p, tl.load(mu + units, units < C.U, 0.0), C, CELL).delta
    after = (delta,) + zero_blocks(data, CELL.planes - 1, C)  # noqa: RUF005, as Triton cannot unpack
    gradient = cells.backward(unit_of(data, loaded[1], p, C, CELL), after, CELL)
    store_deltas(data, tile, gradient.x, gradient.recurrent, C)
    if C.by_constants:
        store_blocks(data.by_constants + tile.at * C.U + tile.units, N.to(tl.int64) * C.U, tile.mask, gradient.p)
