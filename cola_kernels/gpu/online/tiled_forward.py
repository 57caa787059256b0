"""The tiled path's kernels for the first half of a step: the layers, the readout and the error.

Weights and state stay in global memory. A program owns one tile of what its kernel writes, and the order of the
launches is the only synchronisation. Sums over tiles are taken in a fixed order, so runs repeat bit for bit.
While learning, each block of rows has one more program, which gathers z for the update.
"""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import slope_of, step
from cola_kernels.gpu.common.rule import load_settings
from cola_kernels.gpu.common.tiles import contract, exp, next_axis, span
from cola_kernels.gpu.losses import output_at, score, softmax_terms
from cola_kernels.gpu.online import layout
from cola_kernels.gpu.online.layout import PLANE_R, Buffers, LayerShape, Work, feed_index, of_model
from cola_kernels.gpu.online.learning import through_cell


@triton.constexpr_function
def z_width(L: LayerShape, side: int) -> int:
    """z's recurrent part, and its inputs with the 1, each fill whole squares. Tokens are left out."""
    return (triton.cdiv(L.recurrent, side) + triton.cdiv(1 if L.tokens else L.inputs + 1, side)) * side


@triton.jit
def inputs_of(
    work: Work, layer: Buffers, fed: tl.tensor, rows: tl.tensor, C: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """A pointer to each row's inputs, or to its token."""
    return work.inputs + fed * (1 if L.tokens else C.input_width) if L.bottom else layer.inputs + rows * C.W


@triton.jit
def gather_part(
    layer: Buffers,
    to: tl.tensor,
    source: tl.tensor,
    keep: tl.tensor,
    scored: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Centres SIZE entries of z, which meet the weight's rows from FIRST on. Returns |z|^2 joined to z . centre."""
    sums = tl.full((scored.shape[0], 32, 2), 0, to.dtype.element_ty)
    for start in range(0, SIZE, 32):
        k = start + tl.arange(0, 32)[None, :]
        centre = tl.load(layer.centre + FIRST + k, (k < SIZE) & (FIRST + k < L.centred), 0.0)
        z = tl.where(scored[:, None], tl.load(source[:, None] + k, k < SIZE, 0.0) * keep - centre, 0.0)
        tl.store(to[:, None] + k, z, k < SIZE)
        sums += tl.join(z * z, z * centre)
    return tl.sum(sums, 1)


@triton.jit
def gather(
    layer: Buffers,
    h_prev: tl.tensor,
    u: tl.tensor,
    keep: tl.tensor,
    scored: tl.tensor,
    rows: tl.tensor,
    L: tl.constexpr,
    P: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = 0 if L.tokens else L.inputs
    to = layer.z + rows * z_width(L, P.side)
    sums = gather_part(layer, to, h_prev, keep, scored, 0, L.recurrent, L)
    to += triton.cdiv(L.recurrent, P.side) * P.side
    power, offset = tl.split(sums + gather_part(layer, to, u, 1.0, scored, L.recurrent, INPUTS, L))
    tl.store(to + INPUTS, 1 - offset)
    tl.store(layer.sums + rows, power + scored.to(power.dtype) * (1 if L.tokens else 0))


@triton.jit
def input_sums(
    layer: Buffers,
    u: tl.tensor,
    columns: tl.tensor,
    real: tl.tensor,
    CHUNK: tl.constexpr,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
) -> tl.tensor:
    """W_xh u + b, [columns, rows]."""
    W = layer.weight + columns * L.column_stride + L.recurrent * L.row_stride
    x = tl.broadcast_to(tl.load(W + L.inputs * L.row_stride, real, 0.0)[:, None], (columns.shape[0], u.shape[0]))
    if L.tokens:
        ids = tl.load(u).to(tl.int64)[None, :]
        picked = tl.load(W[:, None] + ids * L.row_stride, real[:, None], 0.0)
        if C.learn:
            square_row = triton.cdiv(L.recurrent, P.side) + ids // P.side
            square = square_row * triton.cdiv(L.columns, P.side) + columns[:, None] // P.side
            picked *= tl.load(layer.pending_decay + square, real[:, None], 0.0)
        x += picked
    else:
        x = contract(x, W, real, L.row_stride, u, tl.full(u.shape, 1, tl.int1), L.inputs, CHUNK, C.forward)
    return x


@triton.jit(do_not_specialize=["t", "index", "M"])
def forward(
    work: Work,
    layer: Buffers,
    t: tl.int32,
    index: tl.int32,
    M: tl.int64,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
) -> None:
    """Runs the layer `index`. Also leaves each output's slope, and its gradient by the sums."""
    CELL: tl.constexpr = L.cell
    TILES: tl.constexpr = triton.cdiv(L.units, P.units)
    tile, rest = next_axis(tl.program_id(0).to(tl.int64), TILES + C.learn)
    block, m = next_axis(rest, C.R // P.rows)
    layer, units, rows = of_model(layer, m, C), span(tile, P.units), span(block, P.rows)
    fed = feed_index(t, m, M, C) * C.R + rows
    w, keep = tl.load(work.step_weights + fed), tl.load(work.keep + fed)
    h_prev, u = layer.h_prev + (t % 2 * C.R + rows) * C.W, inputs_of(work, layer, fed, rows, C, L)
    if C.learn and tile == TILES:
        gather(layer, h_prev, u, keep[:, None], w > 0, rows, L, P)
    else:
        real, every = units < L.units, tl.full((P.rows,), 1, tl.int1)
        x: tl.tuple = ()
        recurrent: tl.tuple = ()
        for gate in tl.static_range(tl.constexpr(CELL.entry.gates)):
            columns, zeros = units + gate * L.units, tl.full((P.units, P.rows), 0, w.dtype)
            x += (input_sums(layer, u, columns, real, P.chunk, C, L, P),)
            sums = contract(
                zeros, layer.weight + columns, real, L.columns, h_prev, every, L.recurrent, P.chunk, C.forward
            )
            recurrent += (sums * keep[None, :],)
        offsets, inside = rows[None, :] * C.W + units[:, None], real[:, None]
        places = layout.plane_places(layer.state + offsets, C, L)
        before = [tl.load(place, inside, 0.0) * keep[None, :] for place in places]
        constants = layout.load_rows(layer.constants + units[:, None], inside, CELL.constants, C)
        unit = step(x, recurrent, before, constants, CELL)

        live = inside & (w >= 0)[None, :]
        tl.debug_barrier()
        layout.store_all(places, unit.after, live)
        if C.activity:
            layout.record(work, ((t * M + m) * C.L + index) * (C.R * C.W) + offsets, inside, unit.after, w >= 0, L)
        for output in tl.static_range(tl.constexpr(CELL.entry.outputs)):
            at, h = offsets + output * L.units, unit.after[output]
            tl.store(layer.h_prev + (t + 1).to(tl.int64) % 2 * (C.R * C.W) + at, tl.where(live, h, 0.0), inside)
            if index == C.L - 1:
                kappa, trace = load_settings(layer.settings).readout_decay, layer.state + C.R * C.W * PLANE_R + at
                r = kappa * tl.load(trace, live & C.trace, 0.0) * keep[None, :] + (1 - kappa) * h
                tl.debug_barrier()
                tl.store(trace, r, live)
            if C.learn:
                tl.store(layer.signal + at, slope_of(unit, CELL), inside)
                gradient = through_cell(unit, tl.zeros_like(h) + 1, output, CELL)
                d = layer.d + (rows[None, :] * CELL.entry.outputs + output) * (L.parts * L.units) + units[:, None]
                for part in tl.static_range(tl.constexpr(L.parts)):
                    tl.store(d + part * L.units, (gradient.x + gradient.recurrent)[part], inside)
            else:
                layout.store_signal(layer.state + at, live, (h, h, h), False, 0.0, C)


@triton.jit
def score_rows(
    work: Work,
    readout: Buffers,
    outputs: tl.tensor,
    fed: tl.tensor,
    rows: tl.tensor,
    CHUNK: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Reads some rows' outputs in chunks, and leaves e and the rows' sums."""
    w = tl.load(work.step_weights + fed)
    top, total = tl.full(w.shape, float("-inf"), w.dtype), tl.zeros_like(w)
    for chunk in range(triton.cdiv(C.K, CHUNK) if C.loss.entry.ids else 0):
        outs = span(chunk, CHUNK)
        terms = softmax_terms(tl.load(outputs + outs[:, None], (outs < C.K)[:, None], 0.0), outs < C.K)
        higher = tl.maximum(top, terms[0])
        top, total = higher, total * exp(top - higher) + terms[1] * exp(terms[0] - higher)
    loss, power = tl.zeros_like(w), tl.zeros_like(w)
    for chunk in range(triton.cdiv(C.K, CHUNK)):
        outs = span(chunk, CHUNK)
        at, real = output_at(outs, C)[:, None], (outs < C.K)[:, None]
        e, losses, errors = score(tl.load(outputs + at, real, 0.0), (top, total), work.targets, outs, fed, w, C)
        tl.store(readout.d + rows[None, :] * C.K + at, e, real)
        loss, power = loss + tl.sum(losses, 0), power + tl.sum(errors, 0)
    tl.store(readout.sums + C.R + rows, loss)
    tl.store(readout.sums + 2 * C.R + rows, power)


@triton.jit(do_not_specialize=["t", "M"])
def read_out(
    work: Work, readout: Buffers, t: tl.int32, M: tl.int64, C: tl.constexpr, L: tl.constexpr, P: tl.constexpr
) -> None:
    """If one tile holds all the outputs, this also scores them. Otherwise `score_outputs` does."""
    TILES: tl.constexpr = triton.cdiv(C.K, P.outs)
    tile, rest = next_axis(tl.program_id(0).to(tl.int64), TILES + C.learn)
    block, m = next_axis(rest, C.R // P.readout_rows)
    readout, outs, rows = of_model(readout, m, C), span(tile, P.outs), span(block, P.readout_rows)
    fed = feed_index(t, m, M, C) * C.R + rows
    w, r = tl.load(work.step_weights + fed), readout.inputs + rows * C.W
    if C.learn and tile == TILES:
        gather(readout, r, r, 1.0, w > 0, rows, L, P)
    else:
        o = input_sums(readout, r, outs, outs < C.K, P.readout_chunk, C, L, P)
        outputs = work.outputs + ((t * M + m) * C.R + rows[None, :]) * C.K
        tl.store(outputs + outs[:, None], tl.where((w >= 0)[None, :], o, 0.0), (outs < C.K)[:, None])
        if C.learn and TILES == 1:
            tl.debug_barrier()
            score_rows(work, readout, outputs, fed, rows, P.outs, C)


@triton.jit(do_not_specialize=["t", "M"])
def score_outputs(work: Work, readout: Buffers, t: tl.int32, M: tl.int64, C: tl.constexpr, P: tl.constexpr) -> None:
    """One program for each row."""
    row, m = next_axis(tl.program_id(0).to(tl.int64), C.R)
    rows = span(row, 1)
    outputs = work.outputs + ((t * M + m) * C.R + rows[None, :]) * C.K
    score_rows(work, of_model(readout, m, C), outputs, feed_index(t, m, M, C) * C.R + rows, rows, P.score_chunk, C)
