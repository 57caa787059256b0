"""nn.LSTM's step. The planes are h and c."""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit
from cola_kernels.gpu.common.tiles import sigmoid, tanh

SAVED = 4


@triton.jit
def forward(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, cell: tl.constexpr) -> tl.tuple:
    i, f, g, o = sigmoid(x[0]), sigmoid(x[1]), tanh(x[2]), sigmoid(x[3])
    c = f * before[1] + i * g
    return (o * tanh(c), c), (i, f, g, o)


@triton.jit
def backward(unit: Unit, after: tl.tuple, cell: tl.constexpr) -> Gradient:
    i, f, g, o = unit.saved
    tanh_c = tanh(unit.after[1])
    by_c = after[1] + after[0] * o * (1 - tanh_c * tanh_c)
    by_i = by_c * g * i * (1 - i)
    by_f = by_c * unit.before[1] * f * (1 - f)
    by_g = by_c * i * (1 - g * g)
    by_o = after[0] * tanh_c * o * (1 - o)
    return Gradient((by_i, by_f, by_g, by_o), (by_i, by_f, by_g, by_o), (tl.zeros_like(by_c), by_c * f), ())
