"""The weights that a resident program holds in registers, and their products.

With one program per model a gate's W_hh is one chunk, [units, columns], and h is in registers too. With several, a
chunk is [warps, units, its columns / warps] and h is read from the exchange: `tl.dot` does not spread its inner axis
over warps, and this form gives each warp its own columns for both products, so W_hh never moves.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import INTERPRETED, product, span
from cola_kernels.gpu.losses import output_at
from cola_kernels.gpu.online.layout import Buffers
from cola_kernels.gpu.online.learning import Step, descend, snapshot


class Weights(NamedTuple):
    hh: tl.tuple  # each gate's chunks in turn
    xh: tl.tuple  # [units, input_width] for each gate
    b: tl.tuple  # [units] for each gate
    readout: tl.tuple  # W_hy [units, outs] and b_y [outs]


@triton.jit
def columns_of(CHUNK: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """[1, columns] or [warps, 1, columns]."""
    if P.parts == 1:
        columns = tl.arange(0, P.columns)[None, :]
    else:
        EACH: tl.constexpr = P.columns // P.chunks // P.warps
        columns = (tl.arange(0, P.warps)[:, None, None] + CHUNK * P.warps) * EACH + tl.arange(0, EACH)[None, None, :]
    return columns


@triton.jit
def weight_places(
    layer: Buffers,
    readout: Buffers,
    part: tl.tensor,
    zero: tl.tensor,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
) -> Weights:
    """The pointers and the mask of each tile. `zero` is a 0 that the compiler cannot know before this call, so that
    the addresses do not hold registers through the time loop."""
    units, k, outs = (
        span(part, P.units) + zero,
        tl.arange(0, C.input_width)[None, :] + zero,
        tl.arange(0, P.outs) + zero,
    )
    real = units < L.units
    hh: tl.tuple = ()
    xh: tl.tuple = ()
    b: tl.tuple = ()
    for gate in tl.static_range(tl.constexpr(L.cell.entry.gates)):
        at = layer.weight + gate * L.units + units
        for chunk in tl.static_range(tl.constexpr(P.chunks)):
            columns = columns_of(chunk, P) + zero
            hh += ((at[:, None] + columns * L.columns, real[:, None] & (columns < L.units)),)
        xh += ((at[:, None] + (k + L.recurrent) * L.columns, real[:, None] & (k < L.inputs)),)
        b += ((at + (L.recurrent + L.inputs) * L.columns, real),)
    at = readout.weight + output_at(outs, C) * (L.units + 1)
    hy = at[None, :] + units[:, None], real[:, None] & (outs < C.K)[None, :]
    return Weights(hh, xh, b, (hy, (at + L.units, outs < C.K)))


@triton.jit
def load_weights(places: Weights) -> Weights:
    return Weights(*[[tl.load(place[0], place[1], 0.0) for place in part] for part in places])


@triton.jit
def store_weights(places: Weights, W: Weights, last: tl.tensor) -> None:
    """Only the `last` program stores b_y. tl.store would first rearrange each tile through shared memory, for which the
    time loop has no registers to spare."""
    STORE: tl.constexpr = "{.reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.f32 [$1], $2; mov.b32 $0, 0;}"
    tl.debug_barrier()
    for part in tl.static_range(len(W)):
        for index in tl.static_range(len(W[part])):
            at, mask, tile = places[part][index][0], places[part][index][1], W[part][index]
            if part == len(W) - 1 and index == 1:  # b_y
                mask = tl.where(last, mask, False)
            if INTERPRETED or tile.dtype != tl.float32:
                tl.store(at, tile, mask)
            else:
                tl.inline_asm_elementwise(
                    STORE, "=r,l,f,r", [at.to(tl.int64), tile, mask.to(tl.int32)], tl.int32, False, 1
                )
    tl.debug_barrier()


@triton.jit
def snapshot_stored(
    at: tl.tensor, real: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr, share: tl.tensor, C: tl.constexpr
) -> None:
    """Of the COUNT weights that start at each pointer, STRIDE apart. It takes a few at a time, to spare registers."""
    EACH: tl.constexpr = 2048 // at.shape[0]
    start = (share < 0).to(tl.int32)  # a 0 like that of `weight_places`
    while start < COUNT:
        k = start + tl.arange(0, EACH)[None, :]
        places, mask = at[:, None] + k * STRIDE, real[:, None] & (k < COUNT)
        snapshot(places, mask, tl.load(places, mask, 0.0), share, C)
        start += EACH


@triton.jit
def take_snapshot(
    layer: Buffers,
    readout: Buffers,
    W: Weights,
    part: tl.tensor,
    zero: tl.tensor,
    share: tl.tensor,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
) -> None:
    places, units = weight_places(layer, readout, part, zero, C, L, P), span(part, P.units) + zero
    store_weights(places, W, part == P.parts - 1)
    for gate in tl.static_range(len(W.b)):
        at = layer.weight + gate * L.units + units
        snapshot_stored(at, units < L.units, L.recurrent + L.inputs + 1, L.columns, share, C)
    snapshot_stored(readout.weight + units, units < L.units, C.K, L.units + 1, share, C)
    if part == P.parts - 1:
        snapshot(places.readout[1][0], places.readout[1][1], W.readout[1], share, C)


@triton.jit
def recurrent_product(W: Weights, GATE: tl.constexpr, h: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """W_hh h. `h` is a tile, or with several programs a pointer to [rows, columns]."""
    if P.parts == 1:
        x = product(W.hh[GATE], h, C.forward)
    else:
        shares = tl.full((P.warps, P.units, P.rows), 0, W.b[0].dtype)
        for chunk in tl.static_range(tl.constexpr(P.chunks)):
            at = h + tl.permute(columns_of(chunk, P), (0, 2, 1)) + tl.arange(0, P.rows) * P.columns
            shares = product(W.hh[GATE * P.chunks + chunk], tl.load(at, cache_modifier=".cg"), C.forward, shares)
        x = tl.sum(shares, 0)
    return x


@triton.jit
def update_recurrent(
    W: Weights,
    GATE: tl.constexpr,
    d: tl.tensor,
    z: tl.tensor,
    step: Step,
    diagonal: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Returns a gate's chunks. `z` is given as h is above. Each unit's `diagonal` column, if given, stays 0."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        columns = columns_of(chunk, P)
        if P.parts == 1:
            outer = product(d, tl.trans(z), C.backward)
        else:
            pre = tl.load(z + columns + tl.arange(0, P.rows)[:, None] * P.columns, cache_modifier=".cg")
            outer = product(tl.broadcast_to(d[None, :, :], (P.warps, P.units, P.rows)), pre, C.backward)
        moved = descend(W.hh[GATE * P.chunks + chunk], step.shrink, step.size[:, None], outer)
        chunks += (moved if diagonal is None else tl.where(columns == diagonal[:, None], 0.0, moved),)
    return chunks


@triton.jit
def readout_product(W_hy: tl.tensor, r: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """This program's share of W_hy r. Each warp takes its own 16 units, or all would repeat the whole product."""
    if P.units > 16:
        W_hy = tl.permute(tl.reshape(W_hy, (P.units // 16, 16, P.outs)), (0, 2, 1))
        o = tl.sum(product(W_hy, tl.reshape(r, (P.units // 16, 16, P.rows)), C.forward), 0)
    else:
        o = product(tl.trans(W_hy), r, C.forward)
    return o
