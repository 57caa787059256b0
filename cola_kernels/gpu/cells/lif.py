"""RLIF, and with adaptation RadLIF. The planes are the spike, the potential v and the adaptation w."""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit
from cola_kernels.gpu.common.tiles import inverse

SAVED = 1


@triton.jit
def forward(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, cell: tl.constexpr) -> tl.tuple:
    lam, beta, a, b = p
    spike, v_prev, current = before[0], before[1], x[0]
    if cell.adaptive:
        w = beta * before[2] + a * v_prev + b * spike
        current -= w
    kept = v_prev - spike * (v_prev if cell.reset == "zero" else cell.threshold)
    v = lam * kept + (1 - lam) * current
    fired = (v - cell.threshold > 0).to(v.dtype)
    return (fired, v, w) if cell.adaptive else (fired, v), (kept - current,)


@triton.jit
def slope(unit: Unit, cell: tl.constexpr) -> tl.tensor:
    distance = tl.abs(unit.after[1] - cell.threshold) * (1 / cell.surrogate_width)
    if cell.surrogate == "triangle":
        result = tl.maximum(1 - distance, 0.0)
    elif cell.surrogate == "boxcar":
        result = (distance < 0.5).to(distance.dtype)
    elif cell.surrogate == "fast_sigmoid":
        result = inverse((1 + 2 * distance) * (1 + 2 * distance))
    else:
        tl.static_assert(cell.surrogate == "arctan")
        result = inverse(1 + distance * distance * 9.869604401089358)  # pi^2
    return result


@triton.jit
def backward(unit: Unit, after: tl.tuple, cell: tl.constexpr) -> Gradient:
    lam, beta, a, _ = unit.p
    spike, by_v = unit.before[0], after[0] + after[1]
    zero, by_x, by_lam = tl.zeros_like(by_v), (1 - lam) * by_v, by_v * unit.saved[0]
    by_v_prev = lam * by_v * (1 - spike if cell.reset == "zero" else 1)
    if cell.adaptive:
        by_w = after[2] - by_x
        by_p = by_lam, by_w * unit.before[2], by_w * unit.before[1], by_w * spike
        gradient = Gradient((by_x,), (by_x,), (zero, by_v_prev + a * by_w, beta * by_w), by_p)
    else:
        gradient = Gradient((by_x,), (by_x,), (zero, by_v_prev), (by_lam, zero, zero, zero))
    return gradient
