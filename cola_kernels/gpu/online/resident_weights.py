"""The weights that a resident program holds in registers, and their products.

With one program per model a gate's W_hh is one chunk, [units, columns], and h is in registers too. With several, a
chunk is [warps, units, its columns / warps] and h is read from the exchange: `tl.dot` does not spread its inner axis
over warps, and this form gives each warp its own columns for both products, so W_hh never moves.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import product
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
    units: tl.tensor,
    b_y: tl.tensor,
    C: tl.constexpr,
    L: tl.constexpr,
    P: tl.constexpr,
) -> Weights:
    """The pointers and the mask of each tile. The readout's bias is masked out unless `b_y` is true."""
    k, outs, real = tl.arange(0, C.input_width)[None, :], tl.arange(0, P.outs), units < L.units
    hh: tl.tuple = ()
    xh: tl.tuple = ()
    b: tl.tuple = ()
    for gate in tl.static_range(tl.constexpr(L.cell.entry.gates)):
        at = layer.weight + gate * L.units + units
        for chunk in tl.static_range(tl.constexpr(P.chunks)):
            columns = columns_of(chunk, P)
            hh += ((at[:, None] + columns * L.columns, real[:, None] & (columns < L.units)),)
        xh += ((at[:, None] + (k + L.recurrent) * L.columns, real[:, None] & (k < L.inputs)),)
        b += ((at + (L.recurrent + L.inputs) * L.columns, real),)
    at = readout.weight + output_at(outs, C) * (L.units + 1)
    hy = at[None, :] + units[:, None], real[:, None] & (outs < C.K)[None, :]
    return Weights(hh, xh, b, (hy, (at + L.units, outs < tl.where(b_y, C.K, 0))))


@triton.jit
def load_weights(places: Weights) -> Weights:
    return Weights(*[[tl.load(place[0], place[1], 0.0) for place in part] for part in places])


@triton.jit
def store_weights(places: Weights, W: Weights, share: tl.tensor, C: tl.constexpr) -> None:
    """Given a share, this moves their average instead."""
    tl.debug_barrier()
    for part in tl.static_range(len(W)):
        for tile in tl.static_range(len(W[part])):
            at, mask = places[part][tile]
            if share is None:
                tl.store(at, W[part][tile], mask)
            else:
                snapshot(at, mask, W[part][tile], share, C)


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
    held: tl.tensor,
    C: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Returns a gate's chunks. `z` is given as h is above. `held` is None, or each unit's column that stays 0."""
    chunks: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        columns = columns_of(chunk, P)
        if P.parts == 1:
            outer = product(d, tl.trans(z), C.backward)
        else:
            pre = tl.load(z + columns + tl.arange(0, P.rows)[:, None] * P.columns, cache_modifier=".cg")
            outer = product(tl.broadcast_to(d[None, :, :], (P.warps, P.units, P.rows)), pre, C.backward)
        moved = descend(W.hh[GATE * P.chunks + chunk], step.shrink, step.size[:, None], outer)
        chunks += (moved if held is None else tl.where(columns == held[:, None], 0.0, moved),)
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
