"""h = max(x, 0), which keeps a NaN."""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit

SAVED = 0


@triton.jit
def forward(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, cell: tl.constexpr) -> tl.tuple:
    return (tl.where(x[0] < 0, 0.0, x[0]),), ()


@triton.jit
def slope(unit: Unit, cell: tl.constexpr) -> tl.tensor:
    return (unit.after[0] > 0).to(unit.after[0].dtype)


@triton.jit
def backward(unit: Unit, after: tl.tuple, cell: tl.constexpr) -> Gradient:
    return Gradient(after, after, (tl.zeros_like(after[0]),), ())
