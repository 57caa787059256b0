"""The cells, as in reference/cells.py. Tiles are [units, rows]."""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import exp, inverse

CELLS = ("tanh", "rlif", "radlif", "relu")
TANH, RLIF, RADLIF, RELU = map(tl.constexpr, range(len(CELLS)))


class Neurons(NamedTuple):
    """[units, 1] each."""

    lam: tl.tensor
    beta: tl.tensor
    a: tl.tensor
    b: tl.tensor


class Cell(NamedTuple):
    """What the forward step carries. A part that a cell lacks is never read, so the compiler drops it."""

    h: tl.tensor
    r: tl.tensor
    v: tl.tensor
    w: tl.tensor


@triton.jit
def activation(x: tl.tensor, CELL: tl.constexpr) -> tl.tensor:
    """Both keep a NaN."""
    if CELL == RELU:
        h = tl.where(x < 0, 0.0, x)
    else:
        size = tl.abs(x)
        q = exp(-2 * size)
        h = (1 - q) * inverse(1 + q)
        # Near 0, 1 - q has lost most of its digits, and the series is exact to rounding.
        SMALL: tl.constexpr = 1e-4 if x.dtype == tl.float64 else 0.02
        h = tl.where(size < SMALL, x - x * x * x * (1 / 3), tl.where(x < 0, -h, h))
    return h


@triton.jit
def step_cell(x: tl.tensor, old: Cell, neurons: Neurons, kappa: tl.tensor, CELL: tl.constexpr) -> Cell:
    v, w = old.v, old.w
    if CELL == TANH:
        h = activation(x, CELL)
    else:
        if CELL == RADLIF:
            w = neurons.beta * old.w + neurons.a * old.v + neurons.b * old.h
            x -= w
        v = neurons.lam * (old.v - old.h) + (1 - neurons.lam) * x
        h = (v > 1).to(x.dtype)
    return Cell(h, kappa * old.r + (1 - kappa) * h, v, w)


@triton.jit
def slope_at(h: tl.tensor, v: tl.tensor, CELL: tl.constexpr) -> tl.tensor:
    if CELL == TANH:
        slope = 1 - h * h
    elif CELL == RELU:
        slope = (h > 0).to(h.dtype)
    else:
        slope = tl.maximum(1 - tl.abs(v - 1), 0.0)
    return slope


@triton.jit
def input_signal(delta: tl.tensor, neurons: Neurons, CELL: tl.constexpr) -> tl.tensor:
    """d = c * delta: the signal by the summed input."""
    if CELL != TANH:
        delta *= 1 - neurons.lam
    return delta


@triton.jit
def choose(rows: tl.tensor, a: Cell, b: Cell) -> Cell:
    at = rows[None, :]
    return Cell(tl.where(at, a.h, b.h), tl.where(at, a.r, b.r), tl.where(at, a.v, b.v), tl.where(at, a.w, b.w))


@triton.jit
def reset(cell: Cell, keep: tl.tensor) -> Cell:
    at = keep[None, :]
    return Cell(cell.h * at, cell.r * at, cell.v * at, cell.w * at)


@triton.jit
def load_neurons(at: tl.tensor, H: tl.constexpr, mask: tl.tensor, CELL: tl.constexpr) -> Neurons:
    if CELL == TANH:
        none = tl.full((1, 1), 0, at.dtype.element_ty)
        neurons = Neurons(none, none, none, none)
    else:
        at, mask = at[:, None], mask[:, None]
        lam, beta = tl.load(at, mask, 0.0), tl.load(at + H, mask, 0.0)
        neurons = Neurons(lam, beta, tl.load(at + 2 * H, mask, 0.0), tl.load(at + 3 * H, mask, 0.0))
    return neurons
