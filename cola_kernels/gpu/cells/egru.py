"""The event-based GRU. The planes are the output y and the state c, and the constant is the threshold."""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit
from cola_kernels.gpu.common.tiles import sigmoid, tanh

SAVED = 5


@triton.jit
def forward(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, cell: tl.constexpr) -> tl.tuple:
    z, f, m = sigmoid(x[0] + recurrent[0]), sigmoid(x[1] + recurrent[1]), recurrent[2]
    n = tanh(x[2] + f * m)
    v = z * before[1] + (1 - z) * n
    speaks = (v > p[0]).to(v.dtype)
    return (speaks * v, v - speaks * p[0]), (z, f, n, m, v)


@triton.jit
def slope(unit: Unit, cell: tl.constexpr) -> tl.tensor:
    v, threshold = unit.saved[4], unit.p[0]
    return (v > threshold).to(v.dtype) + v * 0.7 * tl.maximum(1 - tl.abs(v - threshold), 0.0)


@triton.jit
def backward(unit: Unit, after: tl.tuple, cell: tl.constexpr) -> Gradient:
    z, f, n, m, _ = unit.saved
    by_v = after[0] + after[1]
    by_z = by_v * (unit.before[1] - n) * z * (1 - z)
    by_n = by_v * (1 - z) * (1 - n * n)
    by_f = by_n * m * f * (1 - f)
    zero = tl.zeros_like(by_v)
    return Gradient((by_z, by_f, by_n), (by_z, by_f, f * by_n), (zero, by_v * z), (zero,))
