"""The kernels of the forward scan and of the exact backward scan. Rows never meet, so neither has a grid barrier.

On the resident path, a program takes some rows through all steps with W_hh on chip. On the stepped path, each step is
a launch, and the programs hand each other their messages through two slots in memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import contract, next_axis, product, span
from cola_kernels.gpu.scan.steps import Carried, load_step, take_step
from cola_kernels.gpu.scan.tape import (
    Data,
    load_blocks,
    load_constants,
    part,
    rows_at,
    store_blocks,
    tile_at,
    zero_blocks,
)

POINTERS = tl.constexpr(len(Data._fields))


class Fixed(NamedTuple):
    """The stepped path's tensors, at the fixed addresses that a CUDA graph needs. R is B, padded."""

    W: tl.tensor  # W_hh, or going backward its transpose
    messages: tl.tensor  # [2, R, W's columns]
    bound: tl.tensor  # int64: the addresses in `Data`, then T, B and the index of the graph's first step


@triton.jit
def own_tile(C: tl.constexpr) -> tl.tuple:
    """This program's units and rows."""
    tile, block = next_axis(tl.program_id(0).to(tl.int64), (C.U + C.units - 1) // C.units)
    return span(tile, C.units), span(block, C.rows)


@triton.jit
def planes_at(units: tl.tensor, rows: tl.tensor, B: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The offsets into a plane [B, U], the distance between planes, and the mask."""
    return rows[None, :] * C.U + units[:, None], B.to(tl.int64) * C.U, (units < C.U)[:, None] & (rows < B)[None, :]


@triton.jit
def load_carried(data: Data, where: tl.tuple, C: tl.constexpr, CELL: tl.constexpr) -> Carried:
    offsets, stride, mask = where
    planes = load_blocks(data.planes + offsets, stride, mask, CELL.planes)
    by_constants = load_blocks(data.by_constants + offsets, stride, mask, CELL.constants if C.by_constants else 0)
    return Carried(planes, zero_blocks(data, C.gates, C) if C.backward else part(planes, 0, C.outputs), by_constants)


@triton.jit
def store_carried(data: Data, where: tl.tuple, carried: Carried) -> None:
    offsets, stride, mask = where
    store_blocks(data.planes + offsets, stride, mask, carried.planes)
    store_blocks(data.by_constants + offsets, stride, mask, carried.by_constants)


@triton.jit
def resident_echo(data: Data, W: tl.tuple, message: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """W has a square for each gate."""
    echo = zero_blocks(data, C.outputs if C.backward else C.gates, C)
    if C.recurrent:
        if C.backward:
            for gate in tl.static_range(len(W)):
                echo = (product(W[gate], message[gate], C.precision, echo[0]),)
        else:
            echo = ()
            for gate in tl.static_range(len(W)):
                echo += (product(W[gate], message[0], C.precision),)
    return echo


@triton.jit(do_not_specialize=["T", "B"])
def resident_scan(
    data: Data,
    w_hh: tl.tensor,
    strides: tl.tuple,
    T: tl.int64,
    B: tl.int64,
    C: tl.constexpr,
    CELL: tl.constexpr,
) -> None:
    """With recurrence, one tile holds all units, and each has one output."""
    units, rows = own_tile(C)
    post, pre = (units[None, :], units[:, None]) if C.backward else (units[:, None], units[None, :])
    at, real = w_hh + post * strides[0] + pre * strides[1], (post < C.U) & (pre < C.U)
    W = load_blocks(at, C.U * strides[0], real, C.gates if C.recurrent else 0)
    p, where = load_constants(data, units, C, CELL), planes_at(units, rows, B, C)
    carried = load_carried(data, where, C, CELL)

    i = tl.full((), 0, tl.int64)
    step = rows_at(i, data.starts, T, B, C)
    loaded = load_step(data, tile_at(step, units, rows, C), C)
    while i < T:
        ahead = rows_at(i + 1, data.starts, T, B, C)
        coming = load_step(data, tile_at(ahead, units, rows, C), C)
        echo = resident_echo(data, W, carried.message, C)
        carried = take_step(data, tile_at(step, units, rows, C), loaded, echo, carried, p, C, CELL)
        i, step, loaded = i + 1, ahead, coming
    tl.debug_barrier()
    store_carried(data, where, carried)


@triton.jit(do_not_specialize=["T", "B", "first"], do_not_specialize_on_alignment=["data"])
def bind(bound: tl.tensor, data: Data, T: tl.int64, B: tl.int64, first: tl.int64) -> None:
    """Points the steps of a graph at a call's tensors."""
    for index in tl.static_range(POINTERS):
        tl.store(bound + index, data[index].to(tl.int64))
    tl.store(bound + POINTERS, T)
    tl.store(bound + POINTERS + 1, B)
    tl.store(bound + POINTERS + 2, first)


@triton.jit
def bound_data(fixed: Fixed) -> Data:
    FLOATS: tl.constexpr = fixed.W.dtype
    at = fixed.bound
    return Data(
        tl.load(at).to(FLOATS),  # given
        tl.load(at + 1).to(FLOATS),  # outputs
        tl.load(at + 2).to(FLOATS),  # saved
        tl.load(at + 3).to(FLOATS),  # d
        tl.load(at + 4).to(FLOATS),  # d_recurrent
        tl.load(at + 5).to(FLOATS),  # planes
        tl.load(at + 6).to(FLOATS),  # constants
        tl.load(at + 7).to(FLOATS),  # by_constants
        tl.load(at + 8).to(tl.pointer_type(tl.int64)),  # starts
        tl.load(at + 9).to(tl.pointer_type(tl.int8)),  # live
        tl.load(at + 10).to(tl.pointer_type(tl.int8)),  # resets
    )


@triton.jit(do_not_specialize=["i"])
def scan_step(
    fixed: Fixed, i: tl.int64, R: tl.constexpr, CHUNK: tl.constexpr, C: tl.constexpr, CELL: tl.constexpr
) -> None:
    """The i-th step after the bound one. It reads slot i % 2 of the messages, and writes the other."""
    INNER: tl.constexpr = C.U * (C.gates if C.backward else C.outputs)
    data, sizes = bound_data(fixed), fixed.bound + POINTERS
    T, B, first = tl.load(sizes), tl.load(sizes + 1), tl.load(sizes + 2)
    units, rows = own_tile(C)
    tile = tile_at(rows_at(first + i, data.starts, T, B, C), units, rows, C)
    p, where = load_constants(data, units, C, CELL), planes_at(units, rows, B, C)
    loaded, carried = load_step(data, tile, C), load_carried(data, where, C, CELL)

    real, every = units < C.U, tl.full((C.rows,), 1, tl.int1)
    received = fixed.messages + (i % 2 * R + rows) * INNER
    zeros = zero_blocks(data, C.outputs if C.backward else C.gates, C)
    echo: tl.tuple = ()
    for block in tl.static_range(len(zeros)):
        weights = fixed.W + (block * C.U + units) * INNER
        echo += (contract(zeros[block], weights, real, 1, received, every, INNER, CHUNK, C.precision),)
    carried = take_step(data, tile, loaded, echo, carried, p, C, CELL)

    tl.debug_barrier()
    store_carried(data, where, carried)
    sent = fixed.messages + ((i + 1) % 2 * R + rows[None, :]) * INNER + units[:, None]
    store_blocks(sent, C.U, real[:, None], carried.message)
