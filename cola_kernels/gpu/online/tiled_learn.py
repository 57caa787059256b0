"""The tiled path's kernels for the second half of a step: the teaching signal, top-down, then the updates."""

import triton
import triton.language as tl

from cola_kernels.gpu.common.old_cells import TANH, input_signal, slope_at
from cola_kernels.gpu.common.rule import (
    alpha_sums,
    fit_alpha,
    fit_mu,
    load_gain,
    load_signal,
    mu_sums,
    store_gain,
    store_three,
    teaching_signal,
)
from cola_kernels.gpu.common.tiles import contract, next_axis, product, span
from cola_kernels.gpu.online.layout import (
    ROW_R,
    ROW_S,
    ROW_SCORED,
    SIGNAL,
    Tally,
    Work,
    feed_index,
    load_cell,
    load_norms,
    load_tally,
    neurons_of,
    settings_of,
    state_of,
    stats_of,
    store_norms,
    weights_of,
)
from cola_kernels.gpu.online.step_size import Steps, average, descend, move_norms, step_sizes, unweighted
from cola_kernels.gpu.online.tiled_forward import Scratch, h_prev_of, owed_of


@triton.jit
def d_of(scratch: Scratch, m: tl.tensor, layer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return scratch.d + (m * C.L + layer) * (C.R * C.H)


@triton.jit
def add_up(at: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    total = tl.full((256,), 0, at.dtype.element_ty)
    for start in range(0, COUNT, 256):
        index = start + tl.arange(0, 256)
        total += tl.load(at + index, index < COUNT, 0.0)
    return tl.sum(total, 0)


@triton.jit
def keep_books(
    work: Work,
    scratch: Scratch,
    tally: Tally,
    m: tl.tensor,
    layer: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    """Adds up the tiles' sums into the loss and the norms."""
    TILES: tl.constexpr = P.unit_tiles * (C.R // P.rows)
    losses = scratch.losses + m * 2 * P.scorers
    if TOP:
        tl.atomic_add(work.totals + m * 2, add_up(losses, P.scorers).to(tl.float64), sem="relaxed")
        tl.atomic_add(work.totals + m * 2 + 1, tally.weight.to(tl.float64), sem="relaxed")
    if C.normalized:
        net, powers = work.nets + m * C.size, scratch.powers + (m * C.L + layer) * 3 * TILES
        below = tally.power
        if layer > 0:
            below = add_up(powers - 2 * TILES, TILES)
        error, post = add_up(losses + P.scorers, P.scorers), add_up(powers + 2 * TILES, TILES)
        norms = move_norms(load_norms(net, layer, C), error, post, add_up(powers, TILES) + below, tally.n, C.K)
        tl.debug_barrier()
        store_norms(net, layer, norms, C, TOP)


@triton.jit
def load_rows(
    work: Work, state: tl.tensor, fed: tl.tensor, units: tl.tensor, rows: tl.tensor, first: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A tile's slope and last signal, and its rows' weights and pairing. `first` is the first of the units."""
    at, real = state + rows[None, :] * C.H + units[:, None], (units < C.H)[:, None]
    cell, w = load_cell(at, real, C), tl.load(work.weights + fed * C.R + rows)
    was_scored = tl.load(state + C.R * C.H * ROW_SCORED + rows * C.H + first)
    paired = tl.where(w > 0, was_scored * tl.load(work.keep + fed * C.R + rows), 0.0)
    return slope_at(cell.h, cell.v, C.cell), load_signal(at + C.R * C.H * ROW_S, C.R * C.H, real), w, paired


@triton.jit(do_not_specialize=["t", "layer", "M"])
def signal(
    work: Work,
    scratch: Scratch,
    t: tl.int32,
    layer: tl.int32,
    M: tl.int64,
    C: tl.constexpr,
    P: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    """A program takes some units through all rows, twice: alpha must be known before mu's terms. One more program
    for each model keeps the books."""
    tile, m = next_axis(tl.program_id(0).to(tl.int64), P.unit_tiles + 1)
    layer, net, fed = layer.to(tl.int64), work.nets + m * C.size, feed_index(t, m, M, C)
    tally = load_tally(work, fed)
    if tile == P.unit_tiles:
        keep_books(work, scratch, tally, m, layer, C, P, TOP)
    else:
        units = span(tile, P.units)
        real, every = units < C.H, tl.full((P.rows,), 1, tl.int1)
        settings, neurons = settings_of(net, C), neurons_of(net, layer, units, C)
        state, stats = state_of(work, m, layer, C), stats_of(net, layer, C) + units
        d_at = d_of(scratch, m, layer, C) + units[:, None]
        gain, signal_power = load_gain(stats, C.H, real), tl.load(stats + C.H * SIGNAL, real, 0.0)
        mu, zeros = gain.mu, tl.full((P.units,), 0, gain.mu.dtype)

        above, below, pairs = zeros, zeros, tl.full((), 0, mu.dtype)
        for block in tl.range(C.R // P.rows, num_stages=1):
            rows = span(block, P.rows).to(tl.int64)
            slope, prev, w, paired = load_rows(work, state, fed, units, rows, tile * P.units, C)
            g = tl.full((P.units, P.rows), 0, mu.dtype)
            if TOP:
                errors = scratch.errors + (m * C.R + rows) * C.K
                g = contract(g, net + C.readout_at + units, real, C.H + 1, errors, every, C.K, P.out_chunk, C.backward)
                g *= 1 - settings.readout_decay
            else:
                W, d = weights_of(net, layer + 1, C) + (units + C.H) * C.H, d_of(scratch, m, layer + 1, C)
                g = contract(g, W, real, 1, d + rows * C.H, every, C.H, P.chunk, C.backward)
            now = teaching_signal(slope * g, slope, w > 0, mu)
            tl.store(d_at + rows[None, :] * C.H, now.s, real[:, None])
            sums = alpha_sums(now, prev, paired)
            above, below, pairs = above + sums[0], below + sums[1], pairs + tl.sum(paired, 0)
        gain = fit_alpha(gain, (above, below), pairs, settings)
        tl.debug_barrier()

        above, below, power = zeros, zeros, zeros
        for block in tl.range(C.R // P.rows, num_stages=1):
            rows = span(block, P.rows).to(tl.int64)
            slope, prev, w, paired = load_rows(work, state, fed, units, rows, tile * P.units, C)
            now = teaching_signal(tl.load(d_at + rows[None, :] * C.H, real[:, None], 0.0), slope, w > 0, mu)
            sums = mu_sums(now, prev, paired, gain.alpha)
            own = input_signal(now.delta, neurons, C.cell)
            above, below, power = above + sums[0], below + sums[1], power + tl.sum(unweighted(own, w), 1)
            tl.debug_barrier()
            tl.store(d_at + rows[None, :] * C.H, own, real[:, None])
            at, mask = state + rows[None, :] * C.H + units[:, None], real[:, None] & (w >= 0)[None, :]
            store_three(at + C.R * C.H * ROW_S, C.R * C.H, mask, now)
            tl.store(at + C.R * C.H * ROW_SCORED, (w > 0).to(mu.dtype)[None, :], mask)
        store_gain(stats, C.H, real, fit_mu(gain, (above, below), pairs, settings))
        if C.normalized:
            tl.store(stats + C.H * SIGNAL, average(signal_power, power, tally.n), real)


@triton.jit(do_not_specialize=["t", "M"])
def input_gradient(work: Work, scratch: Scratch, t: tl.int32, M: tl.int64, C: tl.constexpr, P: tl.constexpr) -> None:
    tile, rest = next_axis(tl.program_id(0).to(tl.int64), (C.D + P.units - 1) // P.units)
    block, m = next_axis(rest, C.R // P.rows)
    k, rows = span(tile, P.units), span(block, P.rows)
    W, d = work.nets + m * C.size + (k + C.H) * C.H, d_of(scratch, m, 0, C) + rows * C.H
    g = tl.full((P.units, P.rows), 0, W.dtype.element_ty)
    g = contract(g, W, k < C.D, 1, d, tl.full((P.rows,), 1, tl.int1), C.H, P.chunk, C.backward)
    tl.store(work.input_grad + ((t * M + m) * C.R + rows[None, :]) * C.D + k[:, None], g, (k < C.D)[:, None])


@triton.jit
def outer_product(
    signals: tl.tensor,
    post: tl.tensor,
    POST: tl.constexpr,
    activity: tl.tensor,
    pre: tl.tensor,
    PRE: tl.constexpr,
    C: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The tile [post, pre] of signals^T activity, and the signals' sums. Those are [R, POST] and [R, PRE], or with
    PRE = 0, token ids."""
    outer = tl.full((P.side, P.side), 0, signals.dtype.element_ty)
    sums = tl.full((P.side,), 0, outer.dtype)
    for block in range(C.R // P.update_rows):
        rows = span(block, P.update_rows).to(tl.int64)
        d = tl.load(signals + rows[None, :] * POST + post[:, None], (post < POST)[:, None], 0.0)
        if PRE == 0:
            z = (tl.load(activity + rows)[:, None] == pre[None, :]).to(d.dtype)
        else:
            z = tl.load(activity + rows[:, None] * PRE + pre[None, :], (pre < PRE)[None, :], 0.0)
        outer = product(d, z, C.backward, outer)
        sums += tl.sum(d, 1)
    return outer, sums


@triton.jit
def move(at: tl.tensor, mask: tl.tensor, shrink: tl.tensor, step: tl.tensor, outer: tl.tensor, held: tl.tensor) -> None:
    """Updates weights where they lie. Those in `held` become 0."""
    W = descend(tl.load(at, mask, 0.0), shrink, step, outer)
    tl.debug_barrier()
    tl.store(at, tl.where(held, 0.0, W), mask)


@triton.jit
def update_tokens(
    at: tl.tensor,
    mask: tl.tensor,
    owed: tl.tensor,
    d: tl.tensor,
    post: tl.tensor,
    ids: tl.tensor,
    tile: tl.tensor,
    steps: Steps,
    settle: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
) -> None:
    shrink = tl.load(owed) * steps.shrink
    due = settle > 0
    for block in range(C.R // P.update_rows):
        due |= tl.max((tl.load(ids + span(block, P.update_rows)) // P.side == tile).to(tl.int32), 0) > 0
    if due:
        outer = outer_product(d, post, C.H, ids, span(tile, P.side), 0, C, P)[0]
        move(at, mask, shrink, steps.units[:, None], outer, False)
    tl.debug_barrier()
    tl.store(owed, tl.where(due, 1.0, shrink))


@triton.jit(do_not_specialize=["t", "layer", "M", "settle"])
def update(
    work: Work,
    scratch: Scratch,
    t: tl.int32,
    layer: tl.int32,
    M: tl.int64,
    settle: tl.int32,
    C: tl.constexpr,
    P: tl.constexpr,
    BOTTOM: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    """A program owns a square of W_hh, W_xh or, in the top layer, W_hy. `settle` is 1 at a window's last step."""
    OWN: tl.constexpr = P.weight_tiles + (P.input_tiles if BOTTOM else P.weight_tiles)
    unit_tile, rest = next_axis(tl.program_id(0).to(tl.int64), P.weight_tiles)
    tile, m = next_axis(rest, OWN + (P.readout_tiles if TOP else 0))
    layer, units = layer.to(tl.int64), span(unit_tile, P.side)
    net, fed, real = work.nets + m * C.size, feed_index(t, m, M, C), units < C.H
    tally, signal_power = load_tally(work, fed), tl.load(stats_of(net, layer, C) + C.H * SIGNAL + units, real, 0.0)
    norms, settings = load_norms(net, layer, C), settings_of(net, C)
    steps = step_sizes(norms, signal_power, tally.n, tally.factor, settings, C.K, C.normalized)
    W, d = weights_of(net, layer, C) + units, d_of(scratch, m, layer, C)
    FAN_IN: tl.constexpr = C.D if BOTTOM else C.H

    if tile < P.weight_tiles:
        pre = span(tile, P.side)
        outer, sums = outer_product(d, units, C.H, h_prev_of(scratch, t, m, M, layer, C), pre, C.H, C, P)
        diagonal = tl.where(tally.n > 0, units, -1)[:, None] == pre[None, :] if C.cell != TANH else False
        mask = real[:, None] & (pre < C.H)[None, :]
        move(W[:, None] + pre[None, :] * C.H, mask, steps.shrink, steps.units[:, None], outer, diagonal)
        if tile == 0:
            move(W + (C.H + FAN_IN) * C.H, real, steps.shrink, steps.units, sums, False)
    elif tile < OWN:
        input_tile = tile - P.weight_tiles
        pre = span(input_tile, P.side)
        at, mask = W[:, None] + (pre[None, :] + C.H) * C.H, real[:, None] & (pre < FAN_IN)[None, :]
        if BOTTOM and C.tokens:
            owed = owed_of(scratch, m, input_tile, unit_tile, P)
            update_tokens(at, mask, owed, d, units, work.inputs + fed * C.R, input_tile, steps, settle, C, P)
        else:
            u = work.inputs + fed * (C.R * C.width) if BOTTOM else state_of(work, m, layer - 1, C)
            outer = outer_product(d, units, C.H, u, pre, C.width if BOTTOM else C.H, C, P)[0]
            move(at, mask, steps.shrink, steps.units[:, None], outer, False)
    elif TOP:
        outs = span(tile - OWN, P.side)
        r = state_of(work, m, layer, C) + C.R * C.H * ROW_R
        outer, sums = outer_product(scratch.errors + m * (C.R * C.K), outs, C.K, r, units, C.H, C, P)
        W_hy, mask = net + C.readout_at + outs * (C.H + 1), (outs < C.K)[:, None] & real[None, :]
        move(W_hy[:, None] + units[None, :], mask, steps.shrink, steps.readout, outer, False)
        if unit_tile == 0:
            move(W_hy + C.H, outs < C.K, 1.0, steps.readout, sums, False)
