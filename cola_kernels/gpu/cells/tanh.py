"""h = tanh(x)."""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit
from cola_kernels.gpu.common.tiles import tanh

SAVED = 0


@triton.jit
def forward(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, cell: tl.constexpr) -> tl.tuple:
    return (tanh(x[0]),), ()


@triton.jit
def slope(unit: Unit, cell: tl.constexpr) -> tl.tensor:
    return 1 - unit.after[0] * unit.after[0]


@triton.jit
def backward(unit: Unit, after: tl.tuple, cell: tl.constexpr) -> Gradient:
    return Gradient(after, after, (tl.zeros_like(after[0]),), ())
