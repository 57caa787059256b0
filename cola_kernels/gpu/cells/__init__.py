"""The cells' equations, one file each, as in reference/cells/. Planes, sums and constants travel as tuples of tiles.

A file has `forward`, which returns the new planes and the SAVED tiles that its derivatives need, `backward`, and
`slope` unless that is 1. The last argument of each is the cell's entry, which is known at compile time.
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.cells import Cell
from cola_kernels.gpu.common.tiles import source_key


class Unit(NamedTuple):
    """One step of a tile of units."""

    before: tl.tuple  # the planes: the outputs, then the private state
    after: tl.tuple
    saved: tl.tuple
    p: tl.tuple  # the constants


class Gradient(NamedTuple):
    """By each argument of `forward`, as in the reference."""

    x: tl.tuple
    recurrent: tl.tuple
    before: tl.tuple
    p: tl.tuple


@dataclass(frozen=True)
class CellKernel:
    """The constexpr argument through which a kernel reaches a cell."""

    entry: Cell
    forward: triton.JITFunction
    slope: "triton.JITFunction | None"
    backward: triton.JITFunction
    planes: int
    saved: int
    constants: int
    source: str


@cache
def kernel_of(cell: Cell) -> CellKernel:
    module = import_module(f"{__name__}.{cell.kernel}")
    functions = {"forward": module.forward, "slope": getattr(module, "slope", None), "backward": module.backward}
    counts = {"planes": cell.outputs + len(cell.state), "saved": module.SAVED, "constants": len(cell.constants)}
    return CellKernel(cell, **functions, **counts, source=source_key(*filter(None, functions.values())))


@triton.jit
def step(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, CELL: tl.constexpr) -> Unit:
    """One step of any cell, from each gate's W_xh u + b and W_hh h. Without recurrence, the second is not read."""
    cell: tl.constexpr = CELL.entry
    sums: tl.tuple = ()
    for gate in tl.static_range(len(x)):
        sums += (x[gate] + recurrent[gate] if cell.has_recurrence and not cell.separate_sums else x[gate],)
    after, saved = CELL.forward(sums, recurrent, before, p, cell)
    return Unit(before, after, saved, p)


@triton.jit
def slope_of(unit: Unit, CELL: tl.constexpr) -> tl.tensor:
    cell: tl.constexpr = CELL.entry
    return tl.zeros_like(unit.after[0]) + 1 if CELL.slope is None else CELL.slope(unit, cell)


@triton.jit
def backward(unit: Unit, after: tl.tuple, CELL: tl.constexpr) -> Gradient:
    """`after` has each output's gradient times the slope, then what the next step passed back to the private planes."""
    cell: tl.constexpr = CELL.entry
    return CELL.backward(unit, after, cell)
