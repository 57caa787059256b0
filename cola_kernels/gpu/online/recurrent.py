"""A program's rows of W_hh, held in registers as a tuple of column chunks.

With one program per model there is one chunk, [units, columns], and h is in registers too. With several, a chunk
is [warps, units, its columns / warps] and h is read from the exchange: `tl.dot` does not spread its inner axis over
warps, and this form gives each warp its own columns for both products, so W_hh never moves.
"""

import triton
import triton.language as tl

from cola_kernels.gpu.common.old_cells import TANH
from cola_kernels.gpu.common.tiles import product
from cola_kernels.gpu.online.step_size import Steps, descend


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
def load_recurrent(weights: tl.tensor, units: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    W: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        columns = columns_of(chunk, P)
        mask = (columns < C.H) & (units < C.H)[:, None]
        W += (tl.load(weights + columns * C.H + units[:, None], mask, 0.0),)
    return W


@triton.jit
def store_recurrent(weights: tl.tensor, units: tl.tensor, W: tl.tuple, C: tl.constexpr, P: tl.constexpr) -> None:
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        columns = columns_of(chunk, P)
        tl.store(weights + columns * C.H + units[:, None], W[chunk], (columns < C.H) & (units < C.H)[:, None])


@triton.jit
def recurrent_product(x: tl.tensor, W: tl.tuple, h: tl.tensor, C: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """x + W_hh h. `h` is a tile, or with several programs a pointer to [rows, columns]."""
    if P.parts == 1:
        x = product(W[0], h, C.forward, x)
    else:
        shares = tl.full((P.warps, P.units, P.rows), 0, x.dtype)
        for chunk in tl.static_range(tl.constexpr(P.chunks)):
            at = h + tl.permute(columns_of(chunk, P), (0, 2, 1)) + tl.arange(0, P.rows) * P.columns
            shares = product(W[chunk], tl.load(at, cache_modifier=".cg"), C.forward, shares)
        x += tl.sum(shares, 0)
    return x


@triton.jit
def update_recurrent(
    W: tl.tuple, d: tl.tensor, h: tl.tensor, steps: Steps, diagonal: tl.tensor, C: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """A spiking unit's weight in its `diagonal` column, [units], becomes 0."""
    new: tl.tuple = ()
    for chunk in tl.static_range(tl.constexpr(P.chunks)):
        columns = columns_of(chunk, P)
        if P.parts == 1:
            outer = product(d, tl.trans(h), C.backward)
        else:
            pre = tl.load(h + columns + tl.arange(0, P.rows)[:, None] * P.columns, cache_modifier=".cg")
            outer = product(tl.broadcast_to(d[None, :, :], (P.warps, P.units, P.rows)), pre, C.backward)
        moved = descend(W[chunk], steps.shrink, steps.units[:, None], outer)
        if C.cell != TANH:
            moved = tl.where(columns == diagonal[:, None], 0.0, moved)
        new += (moved,)
    return new
