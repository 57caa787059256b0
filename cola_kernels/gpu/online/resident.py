"""A whole window of steps in one launch, with a one-layer model's weights, statistics and state in registers.

A program owns some units: their rows of W_hh and W_xh, their columns of W_hy, their statistics and their state. Each
also keeps its own copy of b_y, the inputs' centre and the norms, and all form the same error. With one program per
model nothing is exchanged. With several, they meet at one grid barrier a step, before the error is formed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit, slope_of, step
from cola_kernels.gpu.common import rule
from cola_kernels.gpu.common.tiles import next_axis, product, row_sums, select, span, whole_sums
from cola_kernels.gpu.losses import output_at, score, softmax_terms
from cola_kernels.gpu.online import exchange, layout, learning
from cola_kernels.gpu.online import resident_weights as weights
from cola_kernels.gpu.online.exchange import Exchange, slot_of
from cola_kernels.gpu.online.layout import GAIN_ROWS, PLANE_R, PLANE_S, PLANE_SCORED, Buffers, Tally, Work
from cola_kernels.gpu.online.learning import Norms, average, descend, step_of
from cola_kernels.gpu.online.resident_weights import Weights
from cola_kernels.spec.settings import Settings


class Averages(NamedTuple):
    """Those of the normalised update."""

    norms: Norms
    power: tl.tensor
    signal: tl.tuple  # [units] for each gate
    centre_h: tl.tensor  # [units]
    centre_u: tl.tensor  # [input_width]


@triton.jit
def centre_places(layer: Buffers, units: tl.tensor, C: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    k = tl.arange(0, C.input_width) + L.recurrent
    return (layer.centre + units, (units < L.recurrent) & (units < L.centred)), (layer.centre + k, k < L.centred)


@triton.jit
def load_averages(layer: Buffers, units: tl.tensor, C: tl.constexpr, L: tl.constexpr) -> Averages:
    signal = layout.load_rows(layer.stats + C.W * GAIN_ROWS + units, units < L.units, L.cell.entry.gates, C)
    centres = [tl.load(place[0], place[1], 0.0) for place in centre_places(layer, units, C, L)]
    return Averages(learning.load_norms(layer.norms), tl.load(layer.power), signal, *centres)


@triton.jit
def store_averages(
    layer: Buffers, units: tl.tensor, averages: Averages, last: tl.tensor, C: tl.constexpr, L: tl.constexpr
) -> None:
    for gate in tl.static_range(len(averages.signal)):
        tl.store(layer.stats + (GAIN_ROWS + gate) * C.W + units, averages.signal[gate], units < L.units)
    of_h, of_u = centre_places(layer, units, C, L)
    if L.centred:
        tl.store(of_h[0], averages.centre_h, of_h[1])
    if last:
        learning.store_norms(layer.norms, averages.norms)
        tl.store(layer.power, averages.power)
        if L.centred > L.recurrent:
            tl.store(of_u[0], averages.centre_u, of_u[1])


@triton.jit
def forward(
    W: Weights,
    planes: tl.tuple,
    h_prev: tl.tensor,
    u: tl.tensor,
    keep: tl.tensor,
    constants: tl.tuple,
    C: tl.constexpr,
    CELL: tl.constexpr,
    P: tl.constexpr,
) -> Unit:
    x: tl.tuple = ()
    recurrent: tl.tuple = ()
    for gate in tl.static_range(len(W.b)):
        x += (product(W.xh[gate], u, C.forward, tl.broadcast_to(W.b[gate][:, None], planes[0].shape)),)
        if CELL.entry.has_recurrence:
            sums = weights.recurrent_product(W, gate, h_prev, C, P)
            recurrent += (sums * keep[None, :] if C.resets and P.parts > 1 else sums,)
    return step(x, recurrent, planes, constants, CELL)


@triton.jit
def centre(
    h_prev: tl.tensor,
    u: tl.tensor,
    r: tl.tensor,
    scored: tl.tensor,
    averages: Averages,
    L: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Returns the centred h_prev and u, and this program's share of the powers |z|^2 and |r|^2 and of z . centre.

    Each unit carries an equal part of the inputs' sums, which saves them a sum over the warps of their own.
    """
    z_h, z_u = h_prev if L.recurrent else tl.zeros_like(h_prev), u.to(r.dtype)
    if L.centred:
        z_h, z_u = z_h - averages.centre_h[:, None], z_u - averages.centre_u[:, None]
    u_power, u_offset = tl.split(tl.sum(tl.join(z_u * z_u, z_u * averages.centre_u[:, None]), 0))
    power = z_h * z_h + u_power[None, :] * (1 / (P.units * P.parts))
    powers = tl.sum(tl.sum(tl.join(power * scored[None, :], r * r * scored[None, :]), 1), 0)
    offset = tl.sum(z_h * averages.centre_h[:, None], 0) + u_offset * (1 / P.parts)
    return z_h, z_u, powers, offset if L.centred else tl.zeros_like(scored)


@triton.jit
def update(
    W: Weights,
    averages: Averages,
    gradient: Gradient,
    z: tl.tuple,
    pre: tl.tensor,
    w: tl.tensor,
    ratio: tl.tensor,
    tally: Tally,
    settings: Settings,
    units: tl.tensor,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The layer's outer products with z, which is the centred h_prev, u and 1."""
    n = tl.where(ratio > 0, tally.n, 0.0)
    hh: tl.tuple = ()
    xh: tl.tuple = ()
    b: tl.tuple = ()
    signal: tl.tuple = ()
    for gate in tl.static_range(len(W.b)):
        d = gradient.x[gate]
        bias_change, signal_power = row_sums(d * z[2][None, :], learning.unweighted(d, w))
        signal += (average(averages.signal[gate], signal_power, n),)
        move = step_of(averages.norms, (averages.power, pre), signal[gate], ratio, tally, settings, C, False)
        xh += (descend(W.xh[gate], move.shrink, move.size[:, None], product(d, tl.trans(z[1]), C.backward)),)
        b += (descend(W.b[gate], move.shrink, move.size, bias_change),)
        diagonal = None if L.cell.entry.self_connections or gate > 0 else tl.where(n > 0, units, -1)
        hh += weights.update_recurrent(W, gate, gradient.recurrent[gate], z[0], move, diagonal, C, P)
    norms, power, _, centre_h, centre_u = averages
    return Weights(hh, xh, b, W.readout), Averages(norms, power, signal, centre_h, centre_u)


@triton.jit(do_not_specialize=["first_model", "M", "first", "steps", "patience"])
def run_steps(
    work: Work,
    layer: Buffers,
    readout: Buffers,
    shared: Exchange,
    first_model: tl.int64,
    M: tl.int64,
    first: tl.int32,
    steps: tl.int32,
    patience: tl.int32,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
    SEND: tl.constexpr,
    RECEIVE: tl.constexpr,
) -> None:
    """The window's steps. An interpreter runs programs in turn, so there a launch only does step `first`, and either
    stops once it has sent (SEND), or finds all sent and goes on (RECEIVE)."""
    CELL: tl.constexpr = L.cell
    part, rest = next_axis(tl.program_id(0), P.parts)
    block, m = next_axis(rest, C.R // P.rows)  # only inference has several blocks of rows
    m += first_model
    layer, readout = layout.of_model(layer, m, C), layout.of_model(readout, m, C)
    units, rows, outs = span(part, P.units), span(block, P.rows), tl.arange(0, P.outs)
    real = (units < L.units)[:, None]
    last = part == P.parts - 1  # stores what all programs have in common

    W = weights.load_weights(weights.weight_places(layer, readout, part, 0, C, L, P))
    settings, ratio = rule.load_settings(layer.settings), tl.load(layer.ratio)
    constants = layout.load_rows(layer.constants + units[:, None], real, CELL.constants, C)
    gain = learning.load_clipped_gain(layer.stats + units, units < L.units, settings, C)
    averages = load_averages(layer, units, C, L)
    state = layer.state + rows.to(tl.int64)[None, :] * C.W + units[:, None]
    planes = [tl.load(place, real, 0.0) for place in layout.plane_places(state, C, L)]
    r = tl.load(state + C.R * C.W * PLANE_R, real, 0.0)
    prev = rule.load_signal(state + C.R * C.W * PLANE_S, C.R * C.W, real)
    was_scored = tl.load(layer.state + rows.to(tl.int64) * C.W + part * P.units + C.R * C.W * PLANE_SCORED)
    loss, weight = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)

    # A step's first operands are loaded during the step before.
    inputs = work.inputs + tl.arange(0, C.input_width)[:, None] + rows.to(tl.int64)[None, :] * C.input_width
    fed = layout.feed_index(first, m, M, C)
    u, keep = tl.load(inputs + fed * (C.R * C.input_width)), tl.load(work.keep + fed * C.R + rows)
    moved = tl.load(work.step_weights + fed * C.R + rows) >= 0
    t, stop = first, steps if SEND and RECEIVE else first + 1
    while t < stop:
        fed, ahead = layout.feed_index(t, m, M, C), layout.feed_index(tl.minimum(t + 1, steps - 1), m, M, C)
        w = tl.load(work.step_weights + fed * C.R + rows)
        u_next, keep_next = tl.load(inputs + ahead * (C.R * C.input_width)), tl.load(work.keep + ahead * C.R + rows)
        live, scored, slot = w >= 0, (w > 0).to(w.dtype), slot_of(m, t)
        if C.resets:
            planes, r, was_scored = [plane * keep[None, :] for plane in planes], r * keep[None, :], was_scored * keep

        h_prev = planes[0] if P.parts == 1 else shared.h + slot_of(m, t - 1) * (P.rows * P.columns)
        unit = forward(W, planes, h_prev, u, keep, constants, C, CELL, P)
        planes = select(real & live[None, :] if C.ragged else real, unit.after, planes)
        traced = settings.readout_decay * r + (1 - settings.readout_decay) * planes[0] if C.trace else planes[0]
        r = tl.where(live[None, :], traced, r) if C.trace and C.ragged else traced
        result_rows = (t * M + m) * C.R + rows[None, :]
        if C.activity:
            layout.record(work, result_rows * C.W + units[:, None], real, planes, live, L)
        o = weights.readout_product(W.readout[0], r, C, P)
        z_h, z_u, powers, offset = centre(unit.before[0], u, r, scored, averages, L, P)

        if P.parts > 1:
            if SEND:
                at = (slot * P.rows + rows[None, :]) * P.columns + units[:, None]
                tl.store(shared.h + at, planes[0])
                exchange.send_outputs(shared, m, t, part, o, P)
                if C.learn:
                    tl.store(shared.z + at, z_h)
                    exchange.send_share(shared.powers, slot, part, powers, P)
                if L.centred:
                    exchange.send_share(shared.offsets, slot, part, offset, P)
            if not RECEIVE:
                return
            if SEND:
                counter = shared.arrivals + m * exchange.COUNTER_STRIDE
                exchange.grid_barrier(counter, (t + 1) * P.parts, work.faults + m, patience)
            o, powers = exchange.receive_outputs(shared, slot, P), exchange.sum_shares(shared.powers, slot, 2, P)
            if L.centred:
                offset = exchange.sum_shares(shared.offsets, slot, P.rows, P)
        o += W.readout[1][:, None]
        at = work.outputs + result_rows * C.K + output_at(outs, C)[:, None]
        tl.store(at, tl.where(live[None, :], o, 0.0), outs[:, None] < tl.where(last, C.K, 0))

        if C.learn:
            tally = layout.load_tally(work, fed)
            n = tl.where(ratio > 0, tally.n, 0.0)
            e, losses, errors = score(o, softmax_terms(o, outs < C.K), work.targets, outs, fed * C.R + rows, w, C)
            step_loss, error_power = whole_sums(losses, errors)
            loss, weight = loss + step_loss, weight + tally.weight
            g = (1 - settings.readout_decay) * product(W.readout[0], e, C.backward)
            if CELL.entry.rate_target[0] > 0:
                g += learning.rate_penalty(tl.sum(planes[0] * scored[None, :], 1), units < L.units, w, tally.n, L)
            slope = slope_of(unit, CELL)
            now = rule.teaching_signal(slope * g, slope, scored, gain.mu)
            if not CELL.entry.stateless:
                gain = rule.track_loop_gain(gain, now, prev, scored * was_scored, settings)
            gradient = learning.through_cell(unit, now.delta, 0, CELL)
            if C.input_grad:
                k, by_u = tl.arange(0, C.input_width)[:, None], tl.full(u.shape, 0, w.dtype)
                for gate in tl.static_range(len(W.b)):
                    by_u = product(tl.trans(W.xh[gate]), gradient.x[gate], C.backward, by_u)
                tl.store(work.input_grad + result_rows * C.D + k, by_u, k < C.D)

            pre, post = tl.split(powers)
            pre, post, centre_h, centre_u = pre + n, post + tally.n, averages.centre_h, averages.centre_u
            norms, share = learning.move_norms(averages.norms, error_power, post, tally, settings, C)
            if L.centred and share > 0:
                centre_h = learning.move_centre(centre_h, tl.sum(z_h * scored[None, :], 1), n, share)
                if not L.tokens:
                    centre_u = learning.move_centre(centre_u, tl.sum(z_u * scored[None, :], 1), n, share)
            averages = Averages(norms, average(averages.power, pre, n), averages.signal, centre_h, centre_u)

            # Triton lays a chain of products over the warps to suit the last one. W_xh's is wider than high in the
            # split path, so coming after W_hy's it spreads the rows over the warps, which otherwise each repeat them.
            power = norms.readout, post
            move = step_of(norms, power, norms.error, settings.readout_lr_ratio, tally, settings, C, True)
            W_hy = descend(W.readout[0], move.shrink, move.size, product(r, tl.trans(e), C.backward))
            W = Weights(W.hh, W.xh, W.b, (W_hy, W.readout[1] - move.size * tl.sum(e, 1)))
            z = z_h if P.parts == 1 else shared.z + slot * (P.rows * P.columns), z_u, 1 - offset
            W, averages = update(W, averages, gradient, z, pre, w, ratio, tally, settings, units, C, L, P)
            if C.normalized and share > 0:
                weights.take_snapshot(layer, readout, W, part, t >> 31, share, C, L, P)
            prev = rule.Signal(*select(live[None, :], now, prev)) if C.ragged else now
        was_scored = tl.where(live, scored, was_scored) if C.ragged else scored
        u, keep = u_next, keep_next
        t += 1

    units, rows = units + (t >> 31), rows + (t >> 31)  # as in `weight_places`
    tl.debug_barrier()
    state = layer.state + rows.to(tl.int64)[None, :] * C.W + units[:, None]
    mask = (units < L.units)[:, None] & moved[None, :]
    layout.store_all(layout.plane_places(state, C, L), planes, mask)
    tl.store(state + C.R * C.W * PLANE_R, r, mask)
    layout.store_signal(state, mask, prev, ratio > 0 if C.learn else False, was_scored[None, :], C)
    if C.learn:
        weights.store_weights(weights.weight_places(layer, readout, part, t >> 31, C, L, P), W, last)
        rule.store_gain(layer.stats + units, C.W, units < tl.where(ratio > 0, L.units, 0), gain)
        if C.normalized:
            store_averages(layer, units, averages, last, C, L)
        if last:
            layout.add_loss(work, m, loss, weight)
