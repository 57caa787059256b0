"""The tiled path's kernels for the first half of a step: the layers, the readout and the error.

Weights and state stay in global memory. A program owns one tile of what its kernel writes, and the order of the
launches is the only synchronisation. Sums over tiles are taken in a fixed order, so runs repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.old_cells import choose, reset, step_cell
from cola_kernels.gpu.common.rule import store_three
from cola_kernels.gpu.common.tiles import contract, next_axis, span, whole_sums
from cola_kernels.gpu.online.layout import (
    ROW_R,
    ROW_S,
    ROW_SCORED,
    Work,
    feed_index,
    load_cell,
    neurons_of,
    record,
    settings_of,
    state_of,
    store_cell,
    weights_of,
)
from cola_kernels.gpu.online.losses import score, softmax_terms


class Scratch(NamedTuple):
    """What one kernel of a step leaves for another."""

    h_prev: tl.tensor  # [2, M, L, R, H]: step t reads slot t % 2, with its resets applied, and fills the other
    errors: tl.tensor  # [M, R, K]: e
    d: tl.tensor  # [M, L, R, H]: s, then d
    powers: tl.tensor  # [M, L, 3, forward tiles]: the scored rows' |h_prev|^2, |h|^2 and |r|^2
    losses: tl.tensor  # [M, 2, scoring programs]: their w l and |e / w|^2
    # [M, token tiles, unit tiles]: the weight decay that a tile of token weights has yet to take. A tile is only
    # touched when one of its tokens comes, and at the end of a window, so a step's cost hardly grows with D.
    owed: tl.tensor


@triton.jit
def h_prev_of(
    scratch: Scratch, t: tl.tensor, m: tl.tensor, M: tl.tensor, layer: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    return scratch.h_prev + ((t % 2 * M + m) * C.L + layer) * (C.R * C.H)


@triton.jit
def owed_of(scratch: Scratch, m: tl.tensor, pre: tl.tensor, post: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return scratch.owed + (m * P.input_tiles + pre) * P.weight_tiles + post


@triton.jit(do_not_specialize=["t", "ahead", "layer", "M"])
def forward(
    work: Work,
    scratch: Scratch,
    t: tl.int32,
    ahead: tl.int32,
    layer: tl.int32,
    M: tl.int64,
    C: tl.constexpr,
    P: tl.constexpr,
    BOTTOM: tl.constexpr,
) -> None:
    """`ahead` is the next step, if the window has one."""
    TILES: tl.constexpr = P.unit_tiles * (C.R // P.rows)
    tile, m = next_axis(tl.program_id(0).to(tl.int64), TILES)
    units, rows = span(tile % P.unit_tiles, P.units), span(tile // P.unit_tiles, P.rows)
    layer, real, every = layer.to(tl.int64), units < C.H, tl.full((P.rows,), 1, tl.int1)
    net, fed = work.nets + m * C.size, feed_index(t, m, M, C) * C.R + rows
    W = weights_of(net, layer, C) + units
    FAN_IN: tl.constexpr = C.D if BOTTOM else C.H
    w, keep = tl.load(work.weights + fed), tl.load(work.keep + fed)
    keep_next = tl.load(work.keep + feed_index(ahead, m, M, C) * C.R + rows)
    offsets = rows[None, :] * C.H + units[:, None]
    at = state_of(work, m, layer, C) + offsets
    old = reset(load_cell(at, real[:, None], C), keep)

    x = tl.broadcast_to(tl.load(W + (C.H + FAN_IN) * C.H, real, 0.0)[:, None], (P.units, P.rows))
    x = contract(x, W, real, C.H, h_prev_of(scratch, t, m, M, layer, C) + rows * C.H, every, C.H, P.chunk, C.forward)
    W += C.H * C.H
    if not BOTTOM:
        x = contract(x, W, real, C.H, state_of(work, m, layer - 1, C) + rows * C.H, every, C.H, P.chunk, C.forward)
    elif C.tokens:
        ids = tl.load(work.inputs + fed).to(tl.int64)[None, :]
        picked = tl.load(W[:, None] + ids * C.H, real[:, None], 0.0)
        if C.learn:
            picked *= tl.load(owed_of(scratch, m, ids // P.side, units[:, None] // P.side, P), real[:, None], 0.0)
        x += picked
    else:
        x = contract(x, W, real, C.H, work.inputs + fed * C.width, every, C.D, P.input_chunk, C.forward)

    live = w >= 0
    kappa = settings_of(net, C).readout_decay
    new = choose(live, step_cell(x, old, neurons_of(net, layer, units, C), kappa, C.cell), old)
    r = new.r if C.trace else new.h
    mask = real[:, None] & live[None, :]
    tl.debug_barrier()
    store_cell(at, mask, new, C, layer == C.L - 1)
    tl.store(h_prev_of(scratch, t + 1, m, M, layer, C) + offsets, new.h * keep_next[None, :], real[:, None])
    if C.activity:
        record(work, ((t * M + m) * C.L + layer) * (C.R * C.H) + offsets, real[:, None], new, live, C)
    if not C.learn:
        store_three(at + C.R * C.H * ROW_S, C.R * C.H, mask, (0.0, 0.0, 0.0))
        tl.store(at + C.R * C.H * ROW_SCORED, 0.0, mask)
    elif C.normalized:
        scored = (w > 0)[None, :]
        before, after = whole_sums(tl.where(scored, old.h * old.h, 0.0), tl.where(scored, new.h * new.h, 0.0))
        post = tl.sum(tl.where(scored, r * r, 0.0)) if C.trace else after
        store_three(scratch.powers + (m * C.L + layer) * 3 * TILES + tile, TILES, None, (before, after, post))


@triton.jit
def score_tile(
    work: Work,
    at: tl.tensor,
    o: tl.tensor,
    terms: tl.tuple,
    outs: tl.tensor,
    fed: tl.tensor,
    w: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Stores e in the rows `at`, and returns the tile's sums of w l and |e / w|^2."""
    e, loss, power = score(o, terms, work.targets, outs, fed, w, C)
    tl.store(at[None, :] + outs[:, None], e, (outs < C.K)[:, None])
    return loss, power


@triton.jit(do_not_specialize=["t", "M"])
def readout(work: Work, scratch: Scratch, t: tl.int32, M: tl.int64, C: tl.constexpr, P: tl.constexpr) -> None:
    """If one tile holds all the outputs, this also scores them. Otherwise `score_rows` does."""
    tile, rest = next_axis(tl.program_id(0).to(tl.int64), P.out_tiles)
    block, m = next_axis(rest, C.R // P.readout_rows)
    outs, rows = span(tile, P.outs), span(block, P.readout_rows)
    real, fed = outs < C.K, feed_index(t, m, M, C) * C.R + rows
    w = tl.load(work.weights + fed)
    W = work.nets + m * C.size + C.readout_at + outs * (C.H + 1)
    r = state_of(work, m, C.L - 1, C) + C.R * C.H * ROW_R + rows * C.H
    o = tl.broadcast_to(tl.load(W + C.H, real, 0.0)[:, None], (P.outs, P.readout_rows))
    o = contract(o, W, real, 1, r, tl.full(rows.shape, 1, tl.int1), C.H, P.readout_chunk, C.forward)
    at = work.outputs + ((t * M + m) * C.R + rows[None, :]) * C.K + outs[:, None]
    tl.store(at, tl.where((w >= 0)[None, :], o, 0.0), real[:, None])
    if C.learn and P.out_tiles == 1:
        BLOCKS: tl.constexpr = C.R // P.readout_rows
        errors = scratch.errors + (m * C.R + rows) * C.K
        loss, power = score_tile(work, errors, o, softmax_terms(o, real), outs, fed, w, C)
        tl.store(scratch.losses + m * 2 * BLOCKS + block, loss)
        tl.store(scratch.losses + (m * 2 + 1) * BLOCKS + block, power)


@triton.jit(do_not_specialize=["t", "M"])
def score_rows(work: Work, scratch: Scratch, t: tl.int32, M: tl.int64, C: tl.constexpr, P: tl.constexpr) -> None:
    """One program for each row, which it reads in chunks."""
    row, m = next_axis(tl.program_id(0).to(tl.int64), C.R)
    rows = span(row, 1)
    fed = feed_index(t, m, M, C) * C.R + rows
    w = tl.load(work.weights + fed)
    outputs = work.outputs + ((t * M + m) * C.R + rows[None, :]) * C.K
    top, total = tl.full((1,), float("-inf"), w.dtype), tl.full((1,), 0, w.dtype)
    if C.classes:
        for chunk in range((C.K + P.score_chunk - 1) // P.score_chunk):
            outs = span(chunk, P.score_chunk)
            its_top, its_total = softmax_terms(tl.load(outputs + outs[:, None], (outs < C.K)[:, None], 0.0), outs < C.K)
            higher = tl.maximum(top, its_top)
            top, total = higher, total * tl.exp(top - higher) + its_total * tl.exp(its_top - higher)
    loss, power = tl.full((), 0, w.dtype), tl.full((), 0, w.dtype)
    for chunk in range((C.K + P.score_chunk - 1) // P.score_chunk):
        outs = span(chunk, P.score_chunk)
        o = tl.load(outputs + outs[:, None], (outs < C.K)[:, None], 0.0)
        sums = score_tile(work, scratch.errors + (m * C.R + rows) * C.K, o, (top, total), outs, fed, w, C)
        loss, power = loss + sums[0], power + sums[1]
    tl.store(scratch.losses + m * 2 * C.R + row, loss)
    tl.store(scratch.losses + (m * 2 + 1) * C.R + row, power)
