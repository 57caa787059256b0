"""One step of a tile of units, forward or backward. Both directions have the same form:

    forward:   planes = cell(x, W_hh h, planes)
    backward:  d, planes = cell'(slope * (g + W_hh^T d_next + planes), planes)

What a step sends through W_hh, h or d, is its message. The product that the next step makes of it is its echo.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu import cells
from cola_kernels.gpu.common.tiles import select
from cola_kernels.gpu.scan.tape import (
    Data,
    Tile,
    load_given,
    load_tape,
    only,
    part,
    store_deltas,
    store_unit,
    unit_of,
)


class Loaded(NamedTuple):
    """What a step reads. It does not depend on the step before, so it can be loaded early."""

    given: tl.tuple
    tape: tl.tuple  # going backward
    live: tl.tensor  # [1, rows]
    reset: tl.tensor


class Carried(NamedTuple):
    planes: tl.tuple  # or going backward, their gradients
    message: tl.tuple
    by_constants: tl.tuple  # the sums so far, if they are wanted


@triton.jit
def load_step(data: Data, tile: Tile, C: tl.constexpr) -> Loaded:
    live, reset = tile.present, tile.at < 0
    if C.live:
        live = tl.load(data.live + tile.at, tile.present, 0) != 0
    if C.resets:
        reset = tl.load(data.resets + tile.at, tile.present, 0) != 0
    if C.backward:
        loaded = Loaded(load_given(data, tile, C.outputs, C), load_tape(data, tile, C), live, reset)
    else:
        loaded = Loaded(load_given(data, tile, C.gates, C), (), live, reset)
    return loaded


@triton.jit
def unless_reset(loaded: Loaded, blocks: tl.tuple, C: tl.constexpr) -> tl.tuple:
    if C.resets:
        blocks = only(~loaded.reset, blocks)
    return blocks


@triton.jit
def forward_step(
    data: Data,
    tile: Tile,
    loaded: Loaded,
    echo: tl.tuple,
    carried: Carried,
    p: tl.tuple,
    C: tl.constexpr,
    CELL: tl.constexpr,
) -> Carried:
    unit = cells.step(loaded.given, unless_reset(loaded, echo, C), unless_reset(loaded, carried.planes, C), p, CELL)
    outputs = part(unit.after, 0, C.outputs)
    if C.live:
        outputs = only(loaded.live, outputs)
    store_unit(data, tile, outputs, unit, C, CELL)
    # A padded unit's planes stay 0, so that nothing of them can reach the real ones.
    planes = select(loaded.live & tile.mask, unit.after, carried.planes)
    return Carried(planes, part(planes, 0, C.outputs), carried.by_constants)


@triton.jit
def backward_step(
    data: Data,
    tile: Tile,
    loaded: Loaded,
    echo: tl.tuple,
    carried: Carried,
    p: tl.tuple,
    C: tl.constexpr,
    CELL: tl.constexpr,
) -> Carried:
    unit, live = unit_of(data, loaded.tape, p, C, CELL), loaded.live & tile.mask
    slope = cells.slope_of(unit, CELL)
    after: tl.tuple = ()
    for output in tl.static_range(tl.constexpr(C.outputs)):
        after += (slope * (loaded.given[output] + echo[output] + carried.planes[output]),)
    gradient = cells.backward(unit, after + part(carried.planes, C.outputs, CELL.planes), CELL)
    d_recurrent = only(live, gradient.recurrent)
    store_deltas(data, tile, only(live, gradient.x), d_recurrent, C)

    by_constants: tl.tuple = ()
    for index in tl.static_range(len(carried.by_constants)):
        by_constants += (carried.by_constants[index] + tl.where(live, gradient.p[index], 0.0),)
    planes = select(live, unless_reset(loaded, gradient.before, C), carried.planes)
    return Carried(planes, unless_reset(loaded, d_recurrent, C), by_constants)


@triton.jit
def take_step(
    data: Data,
    tile: Tile,
    loaded: Loaded,
    echo: tl.tuple,
    carried: Carried,
    p: tl.tuple,
    C: tl.constexpr,
    CELL: tl.constexpr,
) -> Carried:
    if C.backward:
        carried = backward_step(data, tile, loaded, echo, carried, p, C, CELL)
    else:
        carried = forward_step(data, tile, loaded, echo, carried, p, C, CELL)
    return carried
