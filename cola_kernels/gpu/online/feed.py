"""The kernels on either side of the time loop. They check values, and run in parallel over steps or weights.

`stage` turns a window of the caller's data, of any types and strides, into the one form that the loop reads. So the
loop's kernels are the same whichever optional arguments a call has, and no check lies on a step's critical path.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import span
from cola_kernels.gpu.online.layout import BAD_INPUT, DIVERGED, LIMIT, Work, report
from cola_kernels.gpu.online.losses import NO_CLASS, ramp

AUDIT_BLOCK = tl.constexpr(4096)


class Strides(NamedTuple):
    """Each tensor's strides along (model, step, row, feature), encoded by `opaque`."""

    inputs: tl.tuple
    lengths: tl.tuple
    resets: tl.tuple
    targets: tl.tuple
    step_weights: tl.tuple
    schedule: tl.tuple


def opaque(stride: int) -> int:
    """Triton compiles anew when an integer in a tuple is 1 or a multiple of 16. This is never either."""
    return 2 * stride + 3


@triton.jit
def stride(encoded: tl.tensor) -> tl.tensor:
    return (encoded.to(tl.int64) - 3) >> 1


@triton.jit
def locate(tensor: tl.tensor, strides: tl.tuple, m: tl.tensor, t: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return tensor + m * stride(strides[0]) + t * stride(strides[1]) + rows * stride(strides[2])


@triton.jit
def stage_inputs(
    work: Work, at: tl.tensor, step: tl.tensor, to: tl.tensor, live: tl.tensor, C: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """Returns each row's |u|^2, and whether it is bad."""
    power = tl.full(live.shape, 0, work.nets.dtype.element_ty)
    if C.tokens:
        ids = tl.load(at, live, 0).to(tl.int64)
        bad = (ids < 0) | (ids >= C.D)
        ids = tl.where(bad, 0, ids)
        power += 1
        if C.width == 0:
            tl.store(work.inputs + to, ids.to(tl.int32))
    else:
        bad = power != 0
    for start in range(0, C.width, CHUNK):
        k = (start + tl.arange(0, CHUNK)).to(tl.int64)[None, :]
        if C.tokens:
            u = ((ids[:, None] == k) & live[:, None]).to(power.dtype)
        else:
            u = tl.load(at[:, None] + k * step, live[:, None] & (k < C.D), 0).to(power.dtype)
            bad |= tl.max(tl.where(tl.abs(u) <= LIMIT, 0, 1), 1) > 0
            power += tl.sum(u * u, 1)
        tl.store(work.inputs + to[:, None] * C.width + k, u, k < C.width)
    return power, bad


@triton.jit
def stage_targets(
    work: Work, at: tl.tensor, step: tl.tensor, to: tl.tensor, live: tl.tensor, C: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """Returns whether each row has a target, and whether it is bad."""
    if C.classes:
        y = tl.load(at, live, 0).to(tl.int64)
        known = live & (y != NO_CLASS)
        bad = known & ((y < 0) | (y >= C.K))
        tl.store(work.targets + to, y.to(tl.int32))
    else:
        known = tl.full(live.shape, 0, tl.int1)
        bad = known
        for start in range(0, C.K, CHUNK):
            k = (start + tl.arange(0, CHUNK)).to(tl.int64)[None, :]
            real = live[:, None] & (k < C.K)
            y = tl.load(at[:, None] + k * step, real, 0).to(work.nets.dtype.element_ty)
            known |= tl.max(tl.where(real & (y == y), 1, 0), 1) > 0
            bad |= tl.max(tl.where(tl.abs(y) > LIMIT, 1, 0), 1) > 0
            tl.store(work.targets + to[:, None] * C.K + k, y, k < C.K)
    return known, bad


@triton.jit(do_not_specialize=[*Strides._fields, "first", "T", "B", "F"])
def stage(
    work: Work,
    inputs: tl.tensor,
    lengths: tl.tensor,
    resets: tl.tensor,
    targets: tl.tensor,
    step_weights: tl.tensor,
    schedule: tl.tensor,
    strides: Strides,
    first: tl.int64,
    T: tl.int64,
    B: tl.int64,
    F: tl.int64,
    C: tl.constexpr,
    RAMP: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each step of the window and each feed."""
    fed = tl.program_id(0).to(tl.int64)
    m, t = fed % F, first + fed // F
    zeros = tl.full((ROWS,), 0, work.nets.dtype.element_ty)
    n, weight, power, bad = zeros, zeros, zeros, zeros != 0
    for block in range(C.R // ROWS):
        rows = span(block, ROWS).to(tl.int64)
        to = fed * C.R + rows
        length = tl.where(rows < B, T, 0).to(tl.int64)
        if lengths is not None:
            length = tl.load(locate(lengths, strides.lengths, m, t, rows), rows < B, 0).to(tl.int64)
            bad |= (length < 0) | (length > T)
        live = t < length
        keep = zeros + 1
        if resets is not None:
            keep = tl.where(tl.load(locate(resets, strides.resets, m, t, rows), live, 0) != 0, zeros, keep)
        tl.store(work.keep + to, keep)

        at = locate(inputs, strides.inputs, m, t, rows)
        squares, bad_input = stage_inputs(work, at, stride(strides.inputs[3]), to, live, C, CHUNK)
        bad |= bad_input
        w = zeros
        if C.learn:
            at = locate(targets, strides.targets, m, t, rows)
            known, bad_target = stage_targets(work, at, stride(strides.targets[3]), to, live, C, CHUNK)
            if step_weights is not None:
                w = tl.load(locate(step_weights, strides.step_weights, m, t, rows), live, 0).to(zeros.dtype)
            elif RAMP:
                w = ramp(t.to(zeros.dtype), length.to(zeros.dtype), C.classes)
            else:
                w = zeros + 1
            bad |= bad_target | (live & ~((w >= 0) & (w <= LIMIT)))
            w = tl.where(known & (w > 0), w, 0.0)
            n += (w > 0).to(zeros.dtype)
            weight += w
            power += tl.where(w > 0, squares, 0.0)
        tl.store(work.weights + to, tl.where(live, w, -1.0))

    factor = tl.full((), 1, tl.float64)
    if schedule is not None:
        factor = tl.load(locate(schedule, strides.schedule, m, t, 0)).to(tl.float64)
    tl.store(work.tallies + fed * 4, tl.sum(n, 0))
    tl.store(work.tallies + fed * 4 + 1, tl.sum(weight, 0))
    tl.store(work.tallies + fed * 4 + 2, tl.sum(power, 0))
    tl.store(work.tallies + fed * 4 + 3, factor)
    if (tl.max(bad.to(tl.int32), 0) > 0) | ~((factor >= 0) & (factor < float("inf"))):
        report(work.faults + m, BAD_INPUT)


@triton.jit(do_not_specialize=["size"])
def audit_state(work: Work, size: tl.int64) -> None:
    """One program for each block of the starting states, which have `size` elements in all."""
    index = span(tl.program_id(0).to(tl.int64), AUDIT_BLOCK)
    values = tl.load(work.state + index, index < size, 0.0)
    if tl.min((tl.abs(values) < float("inf")).to(tl.int32), 0) == 0:
        report(work.faults, BAD_INPUT)


@triton.jit(do_not_specialize=["loss"])
def audit_nets(work: Work, loss: tl.tensor, C: tl.constexpr) -> None:
    """One program for each block of each model that has learnt. The first also forms its loss."""
    BLOCKS: tl.constexpr = (C.neurons_at + AUDIT_BLOCK - 1) // AUDIT_BLOCK
    program = tl.program_id(0).to(tl.int64)
    m, index = program // BLOCKS, span(program % BLOCKS, AUDIT_BLOCK)
    size = tl.abs(tl.load(work.nets + m * C.size + index, index < C.neurons_at, 0.0))
    good = tl.min(tl.where(index < C.stats_at, size <= LIMIT, size < float("inf")).to(tl.int32), 0) > 0
    if program % BLOCKS == 0:
        weight = tl.load(work.totals + m * 2 + 1)
        mean = (tl.load(work.totals + m * 2) / tl.where(weight > 0, weight, 1.0)).to(size.dtype)
        tl.store(loss + m, mean)
        good &= tl.abs(mean) < float("inf")
    if ~good:
        report(work.faults + m, DIVERGED)
