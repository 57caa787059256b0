"""A bank of resonators. The planes are Re c and Im c, and the constants nu and theta."""

import triton
import triton.language as tl

from cola_kernels.gpu.cells import Gradient, Unit
from cola_kernels.gpu.common.tiles import exp, inverse, tanh

SAVED = 1


@triton.jit
def _pole(p: tl.tuple) -> tl.tuple:
    """Re lam, Im lam and the gain sqrt(1 - |lam|^2), in a form that keeps its digits where |lam| is close to 1."""
    radius = exp(-exp(p[0]))
    return radius * tl.cos(p[1]), radius * tl.sin(p[1]), tl.sqrt(tanh(exp(p[0])) * (1 + radius * radius))


@triton.jit
def forward(x: tl.tuple, recurrent: tl.tuple, before: tl.tuple, p: tl.tuple, cell: tl.constexpr) -> tl.tuple:
    re, im, gain = _pole(p)
    return (re * before[0] - im * before[1] + gain * x[0], re * before[1] + im * before[0]), x


@triton.jit
def backward(unit: Unit, after: tl.tuple, cell: tl.constexpr) -> Gradient:
    re, im, gain = _pole(unit.p)
    turned_re, turned_im = re * unit.before[0] - im * unit.before[1], unit.after[1]
    through_gain = (re * re + im * im) * inverse(gain) * unit.saved[0] * after[0]
    by_nu = exp(unit.p[0]) * (through_gain - after[0] * turned_re - after[1] * turned_im)
    by_theta = after[1] * turned_re - after[0] * turned_im
    by_before = re * after[0] + im * after[1], re * after[1] - im * after[0]
    return Gradient((gain * after[0],), (gain * after[0],), by_before, (by_nu, by_theta))
