"""RNN's recurrence with fixed weights: the forward pass, and the exact backward pass, which has the same form.

    forward:   h     = phi(x + W_hh h_prev)
    backward:  delta = slope * (g + W_hh^T delta_next)

Rows never meet, so a narrow layer takes one launch with no grid barrier. A wide one takes a launch for each step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.old_cells import activation, slope_at
from cola_kernels.gpu.common.tiles import contract, next_axis, product, span


class Packed(NamedTuple):
    """A sequence [N, H], laid out as in `scan_job`."""

    data: tl.tensor
    stride: tl.tensor


class Recurrence(NamedTuple):
    """What is known at compile time."""

    H: int
    cell: int
    backward: bool
    descending: bool  # the scan runs from step T - 1 to step 0
    precision: int
    units: int  # of a tile
    rows: int


@triton.jit
def rows_at(i: tl.tensor, starts: tl.tensor, T: tl.tensor, B: tl.tensor, DESCENDING: tl.constexpr) -> tl.tuple:
    """The index in N of the first row of a scan's i-th step, and its number of rows: 0 past the end."""
    t = tl.minimum(i, T - 1).to(tl.int64)
    if DESCENDING:
        t = T - 1 - t
    if starts is None:
        first, count = t * B, B
    else:
        first = tl.load(starts + t)
        count = tl.load(starts + t + 1) - first
    return first, tl.where(i < T, count, 0)


@triton.jit
def tile_of(sequence: Packed, first: tl.tensor, units: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return sequence.data + (first + rows[None, :]) * sequence.stride + units[:, None]


@triton.jit
def load_step(
    x: Packed, outputs: Packed, step: tl.tuple, units: tl.tensor, rows: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A step's x or g and, going backward, its outputs."""
    mask = (units < C.H)[:, None] & (rows < step[1])[None, :]
    given = tl.load(tile_of(x, step[0], units, rows), mask, 0.0)
    return given, tl.load(tile_of(outputs, step[0], units, rows), mask, 0.0) if C.backward else given


@triton.jit
def respond(total: tl.tensor, h: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return slope_at(h, h, C.cell) * total if C.backward else activation(total, C.cell)


@triton.jit(do_not_specialize=["T", "B"])
def recur(
    x: Packed,
    outputs: Packed,
    w_hh: tl.tensor,
    state: tl.tensor,
    starts: tl.tensor,
    T: tl.int64,
    B: tl.int64,
    C: tl.constexpr,
) -> None:
    """A program takes some rows through all steps, with W_hh on chip. The backward pass has no `state`."""
    units, rows = tl.arange(0, C.units), span(tl.program_id(0).to(tl.int64), C.rows)
    real = units < C.H
    post, pre = units[:, None], units[None, :]
    W = tl.load(w_hh + (pre * C.H + post if C.backward else post * C.H + pre), real[:, None] & real[None, :], 0.0)
    carried = tl.full((C.units, C.rows), 0, W.dtype)
    if not C.backward:
        carried = tl.load(state + rows[None, :] * C.H + post, real[:, None] & (rows < B)[None, :], 0.0)
    i = tl.full((), 0, tl.int64)
    step = rows_at(i, starts, T, B, C.descending)
    given = load_step(x, outputs, step, units, rows, C)
    while i < T:
        tl.debug_barrier()
        ahead = rows_at(i + 1, starts, T, B, C.descending)
        coming = load_step(x, outputs, ahead, units, rows, C)
        live = (rows < step[1])[None, :]
        carried = tl.where(live, respond(product(W, carried, C.precision, given[0]), given[1], C), carried)
        tl.store(tile_of(x, step[0], units, rows), carried, real[:, None] & live)
        i, step, given = i + 1, ahead, coming
    if not C.backward:
        tl.store(state + rows[None, :] * C.H + post, carried, real[:, None] & (rows < B)[None, :])


class Window(NamedTuple):
    """Some steps of a wide layer, at the fixed addresses that a CUDA graph needs. R is B, padded."""

    W: tl.tensor  # [H, H]: W_hh, or going backward its transpose
    given: tl.tensor  # [steps, R, H]: x or g
    outputs: tl.tensor  # likewise, going backward
    counts: tl.tensor  # int64 [steps]: of live rows
    carried: tl.tensor  # [steps + 1, R, H]: h or delta, before each step and after the last


@triton.jit
def window_tile(R: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """This program's units, rows and step."""
    tile, rest = next_axis(tl.program_id(0).to(tl.int64), (C.H + C.units - 1) // C.units)
    block, i = next_axis(rest, R // C.rows)
    return span(tile, C.units), span(block, C.rows), i


@triton.jit(do_not_specialize=["first", "T", "B"])
def shuttle(
    window: Window,
    x: Packed,
    outputs: Packed,
    starts: tl.tensor,
    first: tl.int64,
    T: tl.int64,
    B: tl.int64,
    R: tl.constexpr,
    C: tl.constexpr,
    INWARD: tl.constexpr,
) -> None:
    """Fills the window with the scan's steps from `first` on, or copies its results back over x."""
    units, rows, i = window_tile(R, C)
    step, real = rows_at(first + i, starts, T, B, C.descending), (units < C.H)[:, None]
    offsets = (i * R + rows[None, :]) * C.H + units[:, None]
    if INWARD:
        given, h = load_step(x, outputs, step, units, rows, C)
        tl.store(window.given + offsets, given, real)
        if C.backward:
            tl.store(window.outputs + offsets, h, real)
        if tl.min(units, 0) + tl.min(rows, 0) == 0:
            tl.store(window.counts + i, step[1])
    else:
        results = tl.load(window.carried + R * C.H + offsets, real, 0.0)
        tl.store(tile_of(x, step[0], units, rows), results, real & (rows < step[1])[None, :])


@triton.jit(do_not_specialize=["i"])
def recur_once(window: Window, i: tl.int64, R: tl.constexpr, C: tl.constexpr, CHUNK: tl.constexpr) -> None:
    units, rows, _ = window_tile(R, C)
    real, every = units < C.H, tl.full((C.rows,), 1, tl.int1)
    before = window.carried + (i * R + rows) * C.H
    offsets = (i * R + rows[None, :]) * C.H + units[:, None]
    total = tl.load(window.given + offsets, real[:, None], 0.0)
    h = tl.load(window.outputs + offsets, real[:, None], 0.0) if C.backward else total
    old, live = tl.load(window.carried + offsets, real[:, None], 0.0), rows < tl.load(window.counts + i)
    total = contract(total, window.W + units * C.H, real, 1, before, every, C.H, CHUNK, C.precision)
    tl.store(window.carried + R * C.H + offsets, tl.where(live[None, :], respond(total, h, C), old), real[:, None])
