"""The kernels on either side of the time loop, which check values in parallel over steps or over memory.

`stage` turns a window of the caller's data, of any types and strides, into the one form that the loop reads. So no
check lies on a step's critical path.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.rule import store_three
from cola_kernels.gpu.common.tiles import next_axis, span
from cola_kernels.gpu.online.layout import Work, report
from cola_kernels.spec import losses, online

LIMIT, NO_CLASS = tl.constexpr(losses.LIMIT), tl.constexpr(losses.NO_CLASS)
MOST_LABEL_WEIGHT, BAD_INPUT = tl.constexpr(losses.MOST_LABEL_WEIGHT), tl.constexpr(online.BAD_INPUT)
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
def within(values: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """A plain comparison would round the bounds to fp32."""
    return (values >= tl.full((), LOW, values.dtype)) & (values <= tl.full((), HIGH, values.dtype))


@triton.jit
def stage_inputs(
    work: Work, at: tl.tensor, step: tl.tensor, to: tl.tensor, live: tl.tensor, C: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """Returns whether each row is bad."""
    bad = tl.full(live.shape, 0, tl.int1)
    if C.tokens:
        ids = tl.load(at, live, 0).to(tl.int64)
        bad = (ids < 0) | (ids >= C.D)
        if C.input_width == 0:
            tl.store(work.inputs + to, tl.where(bad, 0, ids).to(tl.int32))
    for start in range(0, C.input_width, CHUNK):
        k = (start + tl.arange(0, CHUNK)).to(tl.int64)[None, :]
        if C.tokens:
            u = ((ids[:, None] == k) & live[:, None]).to(work.keep.dtype.element_ty)
        else:
            u = tl.load(at[:, None] + k * step, live[:, None] & (k < C.D), 0).to(work.keep.dtype.element_ty)
            bad |= tl.max(tl.where(within(u, -LIMIT, LIMIT), 0, 1), 1) > 0
        tl.store(work.inputs + to[:, None] * C.input_width + k, u, k < C.input_width)
    return bad


@triton.jit
def stage_targets(
    work: Work, at: tl.tensor, step: tl.tensor, to: tl.tensor, live: tl.tensor, C: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """Returns whether each row has a target, and whether it is bad."""
    if C.loss.entry.ids:
        y = tl.load(at, live, 0).to(tl.int64)
        known = live & (y != NO_CLASS)
        bad = known & ((y < 0) | (y >= C.targets))
        tl.store(work.targets + to, y.to(tl.int32))
    else:
        known = tl.full(live.shape, 0, tl.int1)
        bad = known
        for start in range(0, C.targets, CHUNK):
            k = (start + tl.arange(0, CHUNK)).to(tl.int64)[None, :]
            real = live[:, None] & (k < C.targets)
            y = tl.load(at[:, None] + k * step, real, 0).to(work.keep.dtype.element_ty)
            given = real & (y == y)
            known |= tl.max(given.to(tl.int32), 1) > 0
            bad |= tl.max((given & ~within(y, C.loss.entry.low, C.loss.entry.high)).to(tl.int32), 1) > 0
            tl.store(work.targets + to[:, None] * C.targets + k, y, k < C.targets)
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
    WEIGHTING: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One program for each step of the window and each feed. WEIGHTING gives the default step weights."""
    fed = tl.program_id(0).to(tl.int64)
    m, t = fed % F, first + fed // F
    zeros = tl.full((ROWS,), 0, work.keep.dtype.element_ty)
    n, weight, bad = zeros, zeros, zeros != 0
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
        bad |= stage_inputs(work, at, stride(strides.inputs[3]), to, live, C, CHUNK)
        w = zeros
        if C.learn:
            at = locate(targets, strides.targets, m, t, rows)
            known, bad_target = stage_targets(work, at, stride(strides.targets[3]), to, live, C, CHUNK)
            if step_weights is not None:
                w = tl.load(locate(step_weights, strides.step_weights, m, t, rows), live, 0).to(zeros.dtype)
            elif WEIGHTING == "last":
                w = (t == length - 1).to(zeros.dtype)
            elif WEIGHTING == "ramp":
                w = 2 * (t + 1).to(zeros.dtype) / (length + 1).to(zeros.dtype)
                if C.loss.entry.scores:
                    w = w * MOST_LABEL_WEIGHT / tl.maximum(length, MOST_LABEL_WEIGHT).to(zeros.dtype)
            else:
                w = zeros + 1
            bad |= bad_target | (live & ~within(w, 0, LIMIT))
            w = tl.where(known & (w > 0), w, 0.0)
            n += (w > 0).to(zeros.dtype)
            weight += w
        tl.store(work.step_weights + to, tl.where(live, w, -1.0))

    factor = tl.full((), 1, tl.float64)
    if schedule is not None:
        factor = tl.load(locate(schedule, strides.schedule, m, t, 0)).to(tl.float64)
    store_three(work.tallies + fed * 3, 1, None, (tl.sum(n, 0), tl.sum(weight, 0), factor))
    if (tl.max(bad.to(tl.int32), 0) > 0) | ~((factor >= 0) & (factor < float("inf"))):
        report(work.faults + m, BAD_INPUT)


@triton.jit
def audit(
    memory: tl.tensor,
    faults: tl.tensor,
    RANGES: tl.constexpr,
    BLOCKS: tl.constexpr,
    CODE: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Each of RANGES, in rising order, has the start and the end of a part of a model's memory, and its bounds."""
    block, m = next_axis(tl.program_id(0).to(tl.int64), BLOCKS)
    index = span(block, AUDIT_BLOCK) + RANGES[0][0]
    values = tl.load(memory + m * C.model_stride + index, index < RANGES[-1][1], 0.0)
    bad = index < 0
    for part in tl.static_range(len(RANGES)):
        bad |= (
            (index >= RANGES[part][0]) & (index < RANGES[part][1]) & ~within(values, RANGES[part][2], RANGES[part][3])
        )
    if tl.max(bad.to(tl.int32), 0) > 0:
        report(faults + m, CODE)
