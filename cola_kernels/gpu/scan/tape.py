"""Where a scan's data lies, and how a tile of one step is read and written.

A row of `Tape.saved` holds blocks of U: the planes before the step, the private planes after it, and the tiles that
the cell saves. A cell that carries nothing through its units needs no planes from before the step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Unit


class Data(NamedTuple):
    """A scan's tensors, as in `spec.scan`. One that `Shape` says is absent points anywhere."""

    given: tl.tensor  # x, or going backward g
    outputs: tl.tensor
    saved: tl.tensor
    d: tl.tensor
    d_recurrent: tl.tensor
    planes: tl.tensor
    constants: tl.tensor
    by_constants: tl.tensor
    starts: tl.tensor
    live: tl.tensor  # int8
    resets: tl.tensor  # int8


class Shape(NamedTuple):
    """What is known at compile time."""

    U: int
    gates: int
    outputs: int  # per unit
    earlier: int  # saved planes from before the step
    given_stride: int  # -1 if nothing is given
    outputs_stride: int
    saved_stride: int  # 0 if nothing is saved
    backward: bool
    descending: bool  # the scan runs from step T - 1 to step 0
    recurrent: bool
    separate_sums: bool
    by_constants: bool
    packed: bool
    live: bool
    resets: bool
    precision: int
    units: int  # of a tile
    rows: int


class Tile(NamedTuple):
    """Some units and rows at one step."""

    units: tl.tensor  # [units, 1]
    at: tl.tensor  # [1, rows]: the rows' indices in N
    present: tl.tensor  # [1, rows]: whether the step has the row
    mask: tl.tensor  # [units, rows]


@triton.jit
def rows_at(i: tl.tensor, starts: tl.tensor, T: tl.tensor, B: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The index in N of the first row of a scan's i-th step, and its number of rows: 0 past the end."""
    t = tl.minimum(i, T - 1).to(tl.int64)
    if C.descending:
        t = T - 1 - t
    if C.packed:
        first = tl.load(starts + t)
        count = tl.load(starts + t + 1) - first
    else:
        first, count = t * B, B
    return first, tl.where(i < T, count, 0)


@triton.jit
def tile_at(step: tl.tuple, units: tl.tensor, rows: tl.tensor, C: tl.constexpr) -> Tile:
    present = (rows < step[1])[None, :]
    return Tile(units[:, None], step[0] + rows[None, :], present, (units < C.U)[:, None] & present)


@triton.jit
def load_blocks(at: tl.tensor, stride: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    blocks: tl.tuple = ()
    for index in tl.static_range(COUNT):
        blocks += (tl.load(at + index * stride, mask, 0.0),)
    return blocks


@triton.jit
def store_blocks(at: tl.tensor, stride: tl.tensor, mask: tl.tensor, blocks: tl.tuple) -> None:
    for index in tl.static_range(len(blocks)):
        tl.store(at + index * stride, blocks[index], mask)


@triton.jit
def zero_blocks(data: Data, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    blocks: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        blocks += (tl.full((C.units, C.rows), 0, data.outputs.dtype.element_ty),)
    return blocks


@triton.jit
def only(condition: tl.tensor, blocks: tl.tuple) -> tl.tuple:
    """0 elsewhere, even in place of a NaN."""
    kept: tl.tuple = ()
    for index in tl.static_range(len(blocks)):
        kept += (tl.where(condition, blocks[index], 0.0),)
    return kept


@triton.jit
def part(blocks: tl.tuple, FIRST: tl.constexpr, END: tl.constexpr) -> tl.tuple:
    taken: tl.tuple = ()
    for index in tl.static_range(FIRST, END):
        taken += (blocks[index],)
    return taken


@triton.jit
def load_constants(data: Data, units: tl.tensor, C: tl.constexpr, CELL: tl.constexpr) -> tl.tuple:
    return load_blocks(data.constants + units[:, None], C.U, (units < C.U)[:, None], CELL.constants)


@triton.jit
def load_given(data: Data, tile: Tile, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    if C.given_stride >= 0:
        given = load_blocks(data.given + tile.at * C.given_stride + tile.units, C.U, tile.mask, COUNT)
    else:
        given = zero_blocks(data, COUNT, C)
    return given


@triton.jit
def store_unit(data: Data, tile: Tile, outputs: tl.tuple, unit: Unit, C: tl.constexpr, CELL: tl.constexpr) -> None:
    store_blocks(data.outputs + tile.at * C.outputs_stride + tile.units, C.U, tile.mask, outputs)
    if C.saved_stride:
        saved = part(unit.before, 0, C.earlier) + part(unit.after, C.outputs, CELL.planes) + unit.saved
        store_blocks(data.saved + tile.at * C.saved_stride + tile.units, C.U, tile.mask, saved)


@triton.jit
def load_tape(data: Data, tile: Tile, C: tl.constexpr) -> tl.tuple:
    """The outputs, then all that was saved. The compiler drops the loads of what the cell does not read."""
    outputs = load_blocks(data.outputs + tile.at * C.outputs_stride + tile.units, C.U, tile.mask, C.outputs)
    at = data.saved + tile.at * C.saved_stride + tile.units
    return outputs + load_blocks(at, C.U, tile.mask, C.saved_stride // C.U)


@triton.jit
def unit_of(data: Data, tape: tl.tuple, p: tl.tuple, C: tl.constexpr, CELL: tl.constexpr) -> Unit:
    """The step as the forward pass saw it."""
    PRIVATE: tl.constexpr = C.outputs + C.earlier
    SAVED: tl.constexpr = C.earlier + CELL.planes
    before = part(tape, C.outputs, PRIVATE) + zero_blocks(data, CELL.planes - C.earlier, C)
    return Unit(before, part(tape, 0, C.outputs) + part(tape, PRIVATE, SAVED), part(tape, SAVED, len(tape)), p)


@triton.jit
def store_deltas(data: Data, tile: Tile, d: tl.tuple, d_recurrent: tl.tuple, C: tl.constexpr) -> None:
    offsets = tile.at * (C.gates * C.U) + tile.units
    store_blocks(data.d + offsets, C.U, tile.mask, d)
    if C.separate_sums:
        store_blocks(data.d_recurrent + offsets, C.U, tile.mask, d_recurrent)
