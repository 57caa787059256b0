"""nn.GRU's step. The constant is b_hn."""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit
from cola_kernels.gpu.common.tiles import sigmoid, tanh

SAVED = 4


@triton.jit
def forward(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, cell: tl.constexpr) -> tl.tuple:
    r, z, m = sigmoid(x[0] + recurrent[0]), sigmoid(x[1] + recurrent[1]), recurrent[2] + p[0]
    n = tanh(x[2] + r * m)
    return (z * before[0] + (1 - z) * n,), (r, z, n, m)


@triton.jit
def backward(unit: Unit, after: tl.tuple, cell: tl.constexpr) -> Gradient:
    r, z, n, m = unit.saved
    by_z = after[0] * (unit.before[0] - n) * z * (1 - z)
    by_n = after[0] * (1 - z) * (1 - n * n)
    by_r = by_n * m * r * (1 - r)
    return Gradient((by_r, by_z, by_n), (by_r, by_z, r * by_n), (z * after[0],), (r * by_n,))
