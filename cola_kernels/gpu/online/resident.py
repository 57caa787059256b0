"""A whole window of steps in one launch, with a one-layer model's weights, statistics and state in registers.

A program owns some units: their rows of W_hh and W_xh, their columns of W_hy, their statistics and their state. Each
also keeps its own copy of b_y and the norms, and all form the same error. With one program per model nothing is
exchanged. With several, they meet at one grid barrier a step, between `forward` and `learn`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.old_cells import Cell, Neurons, choose, input_signal, reset, slope_at, step_cell
from cola_kernels.gpu.common.rule import (
    LoopGain,
    Signal,
    load_gain,
    load_signal,
    store_gain,
    store_three,
    teaching_signal,
    track_loop_gain,
)
from cola_kernels.gpu.common.tiles import next_axis, product, row_sums, span, whole_sums
from cola_kernels.gpu.online.exchange import (
    COUNTER_STRIDE,
    Exchange,
    grid_barrier,
    receive_outputs,
    receive_powers,
    send_outputs,
    send_powers,
    slot_of,
)
from cola_kernels.gpu.online.layout import (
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
    record,
    settings_of,
    state_of,
    store_cell,
    store_norms,
)
from cola_kernels.gpu.online.losses import score, softmax_terms
from cola_kernels.gpu.online.recurrent import load_recurrent, recurrent_product, store_recurrent, update_recurrent
from cola_kernels.gpu.online.step_size import Norms, average, descend, move_norms, step_sizes, unweighted
from cola_kernels.reference import Settings


class Weights(NamedTuple):
    hh: tl.tuple  # see `recurrent`
    xh: tl.tensor  # [units, width]
    b: tl.tensor  # [units]
    hy: tl.tensor  # [units, outs]
    b_y: tl.tensor  # [outs]


class Averages(NamedTuple):
    gain: LoopGain
    signal: tl.tensor  # [units]
    norms: Norms


@triton.jit
def places(net: tl.tensor, units: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    """Pointers and masks for Weights, except `hh`."""
    k, outs, real = tl.arange(0, C.width), tl.arange(0, P.outs), units < C.H
    readout = net + C.readout_at + outs * (C.H + 1)
    return (
        (net + (k[None, :] + C.H) * C.H + units[:, None], real[:, None] & (k < C.D)[None, :]),
        (net + (C.H + C.D) * C.H + units, real),
        (readout[None, :] + units[:, None], real[:, None] & (outs < C.K)[None, :]),
        (readout + C.H, outs < C.K),
    )


@triton.jit
def load_model(net: tl.tensor, units: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    xh, b, hy, b_y = places(net, units, C, P)
    W = Weights(
        load_recurrent(net, units, C, P),
        tl.load(xh[0], xh[1], 0.0),
        tl.load(b[0], b[1], 0.0),
        tl.load(hy[0], hy[1], 0.0),
        tl.load(b_y[0], b_y[1], 0.0),
    )
    stats, real = net + C.stats_at + units, units < C.H
    return W, Averages(load_gain(stats, C.H, real), tl.load(stats + C.H * SIGNAL, real, 0.0), load_norms(net, 0, C))


@triton.jit
def store_model(
    net: tl.tensor, units: tl.tensor, W: Weights, averages: Averages, lead: tl.tensor, C: tl.constexpr, P: tl.constexpr
) -> None:
    xh, b, hy, b_y = places(net, units, C, P)
    store_recurrent(net, units, W.hh, C, P)
    tl.store(xh[0], W.xh, xh[1])
    tl.store(b[0], W.b, b[1])
    tl.store(hy[0], W.hy, hy[1])
    stats, real = net + C.stats_at + units, units < C.H
    store_gain(stats, C.H, real, averages.gain)
    tl.store(stats + C.H * SIGNAL, averages.signal, real)
    if lead:
        tl.store(b_y[0], W.b_y, b_y[1])
        store_norms(net, 0, averages.norms, C, True)


@triton.jit
def update(
    W: Weights,
    averages: Averages,
    signals: tl.tuple,
    pre: tl.tuple,
    bias_change: tl.tensor,
    tally: Tally,
    settings: Settings,
    units: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
) -> Weights:
    """The outer products of `signals`, (d, e), with `pre`, (h_prev, u, r).

    Triton lays a chain of products over the warps to suit the last one. W_xh's is wider than high in the split path,
    so coming after W_hy's it spreads the rows over the warps, where otherwise each warp would repeat them all.
    """
    d, e = signals
    h_prev, u, r = pre
    steps = step_sizes(averages.norms, averages.signal, tally.n, tally.factor, settings, C.K, C.normalized)
    hy = descend(W.hy, steps.shrink, steps.readout, product(r, tl.trans(e), C.backward))
    b_y = W.b_y - steps.readout * tl.sum(e, 1)
    xh = descend(W.xh, steps.shrink, steps.units[:, None], product(d, tl.trans(u), C.backward))
    b = descend(W.b, steps.shrink, steps.units, bias_change)
    return Weights(update_recurrent(W.hh, d, h_prev, steps, tl.where(tally.n > 0, units, -1), C, P), xh, b, hy, b_y)


@triton.jit
def forward(
    W: Weights,
    cell: Cell,
    h_prev: tl.tensor,
    u: tl.tensor,
    live: tl.tensor,
    neurons: Neurons,
    kappa: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
) -> Cell:
    x = product(W.xh, u, C.forward, tl.broadcast_to(W.b[:, None], cell.h.shape))
    new = step_cell(recurrent_product(x, W.hh, h_prev, C, P), cell, neurons, kappa, C.cell)
    return choose(live, new, cell) if C.ragged else new


@triton.jit
def readout(W_hy: tl.tensor, r: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """This program's share of W_hy r. Each warp takes its own 16 units, or all would repeat the whole product."""
    if P.units > 16:
        W_hy = tl.permute(tl.reshape(W_hy, (P.units // 16, 16, P.outs)), (0, 2, 1))
        o = tl.sum(product(W_hy, tl.reshape(r, (P.units // 16, 16, P.rows)), C.forward), 0)
    else:
        o = product(tl.trans(W_hy), r, C.forward)
    return o


@triton.jit
def carry_on(live: tl.tensor, now: Signal, prev: Signal) -> Signal:
    at = live[None, :]
    return Signal(tl.where(at, now.s, prev.s), tl.where(at, now.delta, prev.delta), tl.where(at, now.slope, prev.slope))


@triton.jit(do_not_specialize=["first_model", "M", "first", "steps", "patience"])
def run_steps(
    work: Work,
    exchange: Exchange,
    first_model: tl.int64,
    M: tl.int64,
    first: tl.int32,
    steps: tl.int32,
    patience: tl.int32,
    C: tl.constexpr,
    P: tl.constexpr,
    FORWARD: tl.constexpr,
    LEARN: tl.constexpr,
) -> None:
    """The window's steps. An interpreter runs programs in turn, so there each launch only does the half of step
    `first` that lies before the barrier (FORWARD) or after it (LEARN)."""
    part, rest = next_axis(tl.program_id(0), P.parts)
    block, m = next_axis(rest, C.R // P.rows)  # only inference has several blocks of rows
    m += first_model
    units, rows = span(part, P.units), span(block, P.rows)
    real = (units < C.H)[:, None]
    lead = part == P.parts - 1  # stores what all programs have in common

    net = work.nets + m * C.size
    W, averages = load_model(net, units, C, P)
    settings, neurons = settings_of(net, C), neurons_of(net, 0, units, C)
    state = state_of(work, m, 0, C) + rows.to(tl.int64) * C.H
    cell = load_cell(state[None, :] + units[:, None], real, C)
    prev = load_signal(state[None, :] + units[:, None] + C.R * C.H * ROW_S, C.R * C.H, real)
    was_scored = tl.load(state + part * P.units + C.R * C.H * ROW_SCORED)
    loss, weight = tl.full((), 0, tl.float64), tl.full((), 0, tl.float64)

    # A step's first operands are loaded during the step before.
    inputs = work.inputs + tl.arange(0, C.width)[:, None] + rows.to(tl.int64)[None, :] * C.width
    fed = feed_index(first, m, M, C)
    u, keep = tl.load(inputs + fed * (C.R * C.width)), tl.load(work.keep + fed * C.R + rows)
    moved = tl.load(work.weights + fed * C.R + rows) >= 0
    t, stop = first, steps if FORWARD and LEARN else first + 1
    while t < stop:
        fed, ahead = feed_index(t, m, M, C), feed_index(tl.minimum(t + 1, steps - 1), m, M, C)
        w = tl.load(work.weights + fed * C.R + rows)
        u_next = tl.load(inputs + ahead * (C.R * C.width))
        keep_next = tl.load(work.keep + ahead * C.R + rows)
        live, scored = w >= 0, (w > 0).to(w.dtype)
        if C.resets:
            was_scored *= keep
            if FORWARD:
                cell = reset(cell, keep)
        h_prev = cell.h if P.parts == 1 else exchange.h + slot_of(m, t - 1) * (P.rows * P.columns)

        if FORWARD:
            before = cell.h * cell.h * scored[None, :]
            cell = forward(W, cell, h_prev, u, live, neurons, settings.readout_decay, C, P)
            if C.activity:
                record(work, ((t * M + m) * C.R + rows[None, :]) * C.H + units[:, None], real, cell, live, C)
        r = cell.r if C.trace else cell.h
        if FORWARD:
            o = readout(W.hy, r, C, P)
            if C.learn and C.normalized:
                powers = whole_sums(before, r * r * scored[None, :])

        if P.parts > 1:
            if FORWARD:
                at = exchange.h + (slot_of(m, t) * P.rows + rows[None, :]) * P.columns + units[:, None]
                tl.store(at, cell.h * keep_next[None, :] if C.resets else cell.h)
                send_outputs(exchange, m, t, part, o, P)
                if C.learn and C.normalized:
                    send_powers(exchange, m, t, part, powers, P)
            if FORWARD and LEARN:
                grid_barrier(exchange.arrivals + m * COUNTER_STRIDE, (t + 1) * P.parts, work.faults + m, patience)
            if LEARN:
                o = receive_outputs(exchange, m, t, P)
                if C.learn and C.normalized:
                    powers = receive_powers(exchange, m, t, P)

        if LEARN:
            o += W.b_y[:, None]
            outs, result_rows = tl.arange(0, P.outs), (t * M + m) * C.R + rows[None, :]
            at = work.outputs + result_rows * C.K + outs[:, None]
            tl.store(at, tl.where(live[None, :], o, 0.0), outs[:, None] < tl.where(lead, C.K, 0))

        if LEARN and C.learn:
            tally = load_tally(work, fed)
            e, step_loss, error_power = score(
                o, softmax_terms(o, outs < C.K), work.targets, outs, fed * C.R + rows, w, C
            )
            loss, weight = loss + step_loss, weight + tally.weight
            g = (1 - settings.readout_decay) * product(W.hy, e, C.backward)
            slope = slope_at(cell.h, cell.v, C.cell)
            now = teaching_signal(slope * g, slope, scored, averages.gain.mu)
            gain = track_loop_gain(averages.gain, now, prev, scored * was_scored, settings)
            d = input_signal(now.delta, neurons, C.cell)
            if C.input_grad:
                k = tl.arange(0, C.width)[:, None]
                tl.store(work.input_grad + result_rows * C.D + k, product(tl.trans(W.xh), d, C.backward), k < C.D)

            bias_change, signal_power = row_sums(d, unweighted(d, w))
            signal, norms = averages.signal, averages.norms
            if C.normalized:
                signal = average(signal, signal_power, tally.n)
                norms = move_norms(norms, error_power, powers[1], powers[0] + tally.power, tally.n, C.K)
            averages = Averages(gain, signal, norms)
            W = update(W, averages, (d, e), (h_prev, u, r), bias_change, tally, settings, units, C, P)
            if C.ragged:
                now, scored = carry_on(live, now, prev), tl.where(live, scored, was_scored)
            prev, was_scored = now, scored
        u, keep = u_next, keep_next
        t += 1

    # t - stop is 0, but the compiler cannot tell. Otherwise the addresses above would hold registers through the loop.
    units, rows = units + (t - stop), rows + (t - stop)
    tl.debug_barrier()
    at = state_of(work, m, 0, C) + rows.to(tl.int64)[None, :] * C.H + units[:, None]
    mask = (units < C.H)[:, None] & moved[None, :]
    store_cell(at, mask, cell, C, True)
    if LEARN:
        if not C.learn:
            zeros = tl.full(at.shape, 0, cell.h.dtype)
            prev, was_scored = Signal(zeros, zeros, zeros), was_scored * 0
        store_three(at + C.R * C.H * ROW_S, C.R * C.H, mask, prev)
        tl.store(at + C.R * C.H * ROW_SCORED, was_scored[None, :], mask)
    if LEARN and C.learn:
        store_model(net, units, W, averages, lead, C, P)
        if lead:
            tl.atomic_add(work.totals + m * 2, loss, sem="relaxed")
            tl.atomic_add(work.totals + m * 2 + 1, weight, sem="relaxed")
