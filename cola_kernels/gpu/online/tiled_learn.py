"""The tiled path's kernels for the second half of a step: the teaching signal, top-down, then the updates."""

import triton
import triton.language as tl

from cola_kernels.gpu.common import rule
from cola_kernels.gpu.common.tiles import contract, next_axis, product, span
from cola_kernels.gpu.online import layout, learning
from cola_kernels.gpu.online.layout import GAIN_ROWS, PLANE_S, PLANE_SCORED, Buffers, Tally, Work, feed_index, of_model
from cola_kernels.gpu.online.tiled_forward import z_width


@triton.jit
def passed_down(
    layer: Buffers, k: tl.tensor, rows: tl.tensor, C: tl.constexpr, L: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """The gradient by a layer's inputs k, or by the readout's."""
    g = tl.full((P.units, P.rows), 0, layer.d.dtype.element_ty)
    W, every = layer.weight + (k + L.recurrent) * L.row_stride, tl.full((P.rows,), 1, tl.int1)
    for output in tl.static_range(tl.constexpr(L.outputs // L.units)):
        d = layer.d + (rows * L.outputs + output * L.units) * L.parts
        g = contract(g, W, k < L.inputs, L.column_stride, d, every, L.columns, P.chunk, C.backward)
    return g


@triton.jit
def add_up(at: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Over all rows."""
    total = tl.full((256,), 0, at.dtype.element_ty)
    for start in range(0, C.R, 256):
        rows = start + tl.arange(0, 256)
        total += tl.load(at + rows, rows < C.R, 0.0)
    return tl.sum(total, 0)


@triton.jit
def move_norms(
    work: Work, layer: Buffers, above: Buffers, tally: Tally, m: tl.tensor, C: tl.constexpr, TOP: tl.constexpr
) -> None:
    """Moves the layer's average of |z|^2. The top layer also adds up the loss, and moves the norms that all share."""
    if TOP:
        layout.add_loss(work, m, add_up(above.sums + C.R, C), tally.weight)
    if C.normalized:
        n, settings = tl.where(tl.load(layer.ratio) > 0, tally.n, 0.0), rule.load_settings(layer.settings)
        pre = add_up(layer.sums, C) + n
        power = learning.average(tl.load(layer.power), pre, n)
        if TOP:
            error, post = add_up(above.sums + 2 * C.R, C), add_up(above.sums, C) + tally.n
            norms, share = learning.move_norms(learning.load_norms(layer.norms), error, post, tally, settings, C)
        tl.debug_barrier()
        tl.store(layer.power, power)
        tl.store(layer.sums + 3 * C.R, pre)
        if TOP:
            learning.store_norms(layer.norms, norms)
            tl.store(layer.share, share)
            tl.store(above.sums + 3 * C.R, post)


@triton.jit
def load_block(
    work: Work, layer: Buffers, fed: tl.tensor, tile: tl.tensor, rows: tl.tensor, real: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A tile's offsets, slope and last signal, and its rows' step weights and pairing."""
    at = rows[None, :] * C.W + span(tile, real.shape[0])[:, None]
    w, keep = tl.load(work.step_weights + fed * C.R + rows), tl.load(work.keep + fed * C.R + rows)
    was_scored = tl.load(layer.state + C.R * C.W * PLANE_SCORED + rows * C.W + tile * real.shape[0])
    prev = rule.load_signal(layer.state + C.R * C.W * PLANE_S + at, C.R * C.W, real[:, None])
    return at, tl.load(layer.signal + at, real[:, None], 0.0), prev, w, tl.where(w > 0, was_scored * keep, 0.0)


@triton.jit(do_not_specialize=["t", "M"])
def signal(
    work: Work,
    layer: Buffers,
    above: Buffers,
    t: tl.int32,
    M: tl.int64,
    C: tl.constexpr,
    L: tl.constexpr,
    ABOVE: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """A program takes some outputs through all rows, twice: alpha must be known before mu's terms. One more program
    for each model moves the norms."""
    TILES: tl.constexpr = triton.cdiv(L.outputs, P.units)
    tile, m = next_axis(tl.program_id(0).to(tl.int64), TILES + 1)
    layer, above, fed = of_model(layer, m, C), of_model(above, m, C), feed_index(t, m, M, C)
    tally = layout.load_tally(work, fed)
    if tile == TILES:
        move_norms(work, layer, above, tally, m, C, ABOVE.cell is None)
    else:
        outputs, settings, trained = span(tile, P.units), rule.load_settings(layer.settings), tl.load(layer.ratio) > 0
        real, zeros = outputs < L.outputs, tl.full((P.units,), 0, tally.n.dtype)
        gain = learning.load_clipped_gain(layer.stats + outputs, real, settings, C)
        mu, h_sum = gain.mu, zeros
        for block in tl.range(C.R // P.rows if L.cell.entry.rate_target[0] > 0 else 0, num_stages=1):
            at, _, _, w, _ = load_block(work, layer, fed, tile, span(block, P.rows).to(tl.int64), real, C)
            h_sum += tl.sum(tl.load(layer.state + at, real[:, None] & (w > 0)[None, :], 0.0), 1)

        numerator, denominator, pairs = zeros, zeros, tl.full((), 0, mu.dtype)
        for block in tl.range(C.R // P.rows, num_stages=1):
            rows = span(block, P.rows).to(tl.int64)
            at, slope, prev, w, paired = load_block(work, layer, fed, tile, rows, real, C)
            g = passed_down(above, outputs, rows, C, ABOVE, P)
            if ABOVE.cell is None:
                g *= 1 - settings.readout_decay
            if L.cell.entry.rate_target[0] > 0:
                g += learning.rate_penalty(h_sum, real, w, tally.n, L)
            now = rule.teaching_signal(slope * g, slope, w > 0, mu)
            tl.store(layer.signal + C.R * C.W + at, now.s, real[:, None])
            sums = rule.alpha_sums(now, prev, paired)
            numerator, denominator, pairs = numerator + sums[0], denominator + sums[1], pairs + tl.sum(paired, 0)
        pairs *= 0 if L.cell.entry.stateless else 1  # a unit without a loop keeps its mu
        gain = rule.fit_alpha(gain, (numerator, denominator), pairs, settings)
        tl.debug_barrier()

        signal_rows = layout.load_rows(layer.stats + C.W * GAIN_ROWS + outputs, real, L.cell.entry.gates, C)
        numerator, denominator, powers = zeros, zeros, [tl.zeros_like(row) for row in signal_rows]
        for block in tl.range(C.R // P.rows, num_stages=1):
            rows = span(block, P.rows).to(tl.int64)
            at, slope, prev, w, paired = load_block(work, layer, fed, tile, rows, real, C)
            now = rule.teaching_signal(tl.load(layer.signal + C.R * C.W + at, real[:, None], 0.0), slope, w > 0, mu)
            sums = rule.mu_sums(now, prev, paired, gain.alpha)
            numerator, denominator = numerator + sums[0], denominator + sums[1]
            columns = outputs if L.outputs == L.units else outputs // L.units * (L.parts * L.units) + outputs % L.units
            d_at = layer.d + rows[None, :] * (L.outputs * L.parts) + columns[:, None]
            added: tl.tuple = ()
            for part in tl.static_range(tl.constexpr(L.parts)):
                d = now.delta * tl.load(d_at + part * L.units, real[:, None], 0.0)
                tl.debug_barrier()
                tl.store(d_at + part * L.units, d, real[:, None])
                if part < len(powers):
                    added += (powers[part] + tl.sum(learning.unweighted(d, w), 1),)
            powers = added
            live = real[:, None] & (w >= 0)[None, :]
            layout.store_signal(layer.state + at, live, now, trained, (w > 0).to(mu.dtype)[None, :], C)
        if trained:
            rule.store_gain(
                layer.stats + outputs, C.W, real, rule.fit_mu(gain, (numerator, denominator), pairs, settings)
            )
            for gate in tl.static_range(len(powers) * C.normalized):
                moved = learning.average(signal_rows[gate], powers[gate], tally.n)
                tl.store(layer.stats + (GAIN_ROWS + gate) * C.W + outputs, moved, real)


@triton.jit(do_not_specialize=["t", "M"])
def input_gradient(
    work: Work, layer: Buffers, t: tl.int32, M: tl.int64, C: tl.constexpr, L: tl.constexpr, P: tl.constexpr
) -> None:
    tile, rest = next_axis(tl.program_id(0).to(tl.int64), triton.cdiv(C.D, P.units))
    block, m = next_axis(rest, C.R // P.rows)
    k, rows = span(tile, P.units), span(block, P.rows)
    g = passed_down(of_model(layer, m, C), k, rows, C, L, P)
    tl.store(work.input_grad + ((t * M + m) * C.R + rows[None, :]) * C.D + k[:, None], g, (k < C.D)[:, None])


@triton.jit
def update_square(
    work: Work,
    layer: Buffers,
    square: tl.tensor,
    fed: tl.tensor,
    flush: tl.tensor,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """A square of token weights is only touched when one of its tokens comes, at a snapshot, or to `flush` its decay.
    So a step's cost hardly grows with D."""
    BIAS: tl.constexpr = L.recurrent + L.inputs
    INPUTS_AT: tl.constexpr = triton.cdiv(L.recurrent, P.side) * P.side
    across, down = next_axis(square, triton.cdiv(L.columns, P.side))
    columns, entries, recurrent = span(across, P.side), span(down, P.side), down * P.side < INPUTS_AT
    k = entries - tl.where(recurrent, 0, INPUTS_AT - L.recurrent)  # the weight's rows
    real, real_k = columns < L.columns, k < tl.where(recurrent, L.recurrent, BIAS + 1)
    tally, ratio, norms = layout.load_tally(work, fed), tl.load(layer.ratio), learning.load_norms(layer.norms)
    signal = tl.broadcast_to(norms.error, (P.side,))
    if L.cell is not None:
        signal = tl.load(layer.stats + (GAIN_ROWS + columns // L.units) * C.W + columns % L.units, real, 0.0)
    settings, share, moves = rule.load_settings(layer.settings), tl.load(layer.share), (ratio > 0) & (tally.n > 0)
    power = tl.load(layer.power), tl.load(layer.sums + 3 * C.R)
    shrink, size = learning.step_of(norms, power, signal, ratio, tally, settings, C, L.cell is None)

    due, ids = moves, work.inputs + fed * C.R
    if L.tokens:
        shrink *= tl.load(layer.pending_decay + square)
        due = recurrent | (flush > 0) | (share > 0) | (down == (INPUTS_AT + L.inputs) // P.side)
        for block in range(C.R // P.update_rows):
            in_square = (INPUTS_AT + tl.load(ids + span(block, P.update_rows))) // P.side == down
            due |= tl.max(in_square.to(tl.int32), 0) > 0
        tl.debug_barrier()
        tl.store(layer.pending_decay + square, tl.where(due, 1.0, shrink))
    if due:
        outer = tl.full((P.side, P.side), 0, size.dtype)
        d_at = layer.d + tl.where(recurrent, L.parts * L.units - L.columns, 0) + columns[:, None]
        for block in range(C.R // P.update_rows):
            rows = span(block, P.update_rows).to(tl.int64)
            z_at = layer.z + rows[:, None] * z_width(L, P.side)
            if L.tokens:
                z = tl.load(z_at + entries[None, :], entries[None, :] < INPUTS_AT, 0.0)
                z = tl.where(k[None, :] == BIAS, tl.load(z_at + INPUTS_AT), z)
                z = tl.where(k[None, :] == L.recurrent + tl.load(ids + rows)[:, None], 1.0, z)
            else:
                z = tl.load(z_at + entries[None, :])
            d = tl.load(d_at + rows[None, :] * (L.parts * L.units), real[:, None], 0.0)
            outer = product(d, z, C.backward, outer)
        at = layer.weight + columns[:, None] * L.column_stride + k[None, :] * L.row_stride
        mask = real[:, None] & real_k[None, :]
        decayed = tl.where(k == BIAS, 1.0, shrink)[None, :] if L.cell is None else shrink
        W = learning.descend(tl.load(at, mask, 0.0), decayed, size[:, None], outer)
        if L.cell is not None and not L.cell.entry.self_connections:
            W = tl.where(tl.where(moves & recurrent, columns, -1)[:, None] == k[None, :], 0.0, W)
        tl.debug_barrier()
        tl.store(at, W, mask)
        if C.normalized and share > 0:
            learning.snapshot(at, mask, W, share, C)

    if L.centred and moves & (share > 0) & (across == 0):
        centred, z_sum = real_k & (k < L.centred), tl.full((P.side,), 0, size.dtype)
        for block in range(C.R // P.update_rows):
            z_at = layer.z + span(block, P.update_rows).to(tl.int64)[:, None] * z_width(L, P.side)
            z_sum += tl.sum(tl.load(z_at + entries[None, :], centred[None, :], 0.0), 0)
        centre = learning.move_centre(tl.load(layer.centre + k, centred, 0.0), z_sum, tally.n, share)
        tl.debug_barrier()
        tl.store(layer.centre + k, centre, centred)


@triton.jit(do_not_specialize=["t", "M", "flush"])
def update(
    work: Work,
    layer: Buffers,
    readout: Buffers,
    t: tl.int32,
    M: tl.int64,
    flush: tl.int32,
    C: tl.constexpr,
    L: tl.constexpr,
    READOUT: tl.constexpr,
    SQUARES: tl.constexpr,
    READOUT_SQUARES: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """A program owns a square of the layer's weight, or of the readout's. `flush` is 1 at a window's last step."""
    square, m = next_axis(tl.program_id(0).to(tl.int64), SQUARES + READOUT_SQUARES)
    if SQUARES > 0 and square < SQUARES:
        update_square(work, of_model(layer, m, C), square, feed_index(t, m, M, C), flush, C, L, P)
    elif READOUT_SQUARES > 0:
        update_square(work, of_model(readout, m, C), square - SQUARES, feed_index(t, m, M, C), flush, C, READOUT, P)
