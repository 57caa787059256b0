"""The losses, as in reference/losses.py. Tiles are [outputs, rows]."""

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import exp, inverse, whole_sums
from cola_kernels.reference import losses

NO_CLASS = tl.constexpr(losses.NO_CLASS)
MOST_LABEL_WEIGHT = tl.constexpr(losses.MOST_LABEL_WEIGHT)


@triton.jit
def softmax_terms(o: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Each row's largest output, and its sum of exp(o - largest), over the `real` outputs."""
    o = tl.where(real[:, None], o, float("-inf"))
    top = tl.max(o, 0)
    return top, tl.sum(exp(o - top[None, :]), 0)


@triton.jit
def cross_entropy(o: tl.tensor, terms: tl.tuple, y: tl.tensor, outs: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """Each output's share of the loss, and the gradient. Both are 0 outside the tile `counts`."""
    onehot = (outs[:, None] == y[None, :]) & counts
    shifted = o - terms[0][None, :]
    p = tl.where(counts, exp(shifted) * inverse(terms[1])[None, :], 0.0)
    return tl.where(onehot, tl.log(terms[1])[None, :] - shifted, 0.0), tl.where(onehot, p - 1, p)


@triton.jit
def squared_error(o: tl.tensor, y: tl.tensor, counts: tl.tensor) -> tl.tuple:
    """As cross_entropy. A NaN in y means no target."""
    error = tl.where(counts & (y == y), o - y, 0.0)
    return error * error * 0.5, error


@triton.jit
def score(
    o: tl.tensor, terms: tl.tuple, targets: tl.tensor, outs: tl.tensor, rows: tl.tensor, w: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Returns e, and the tile's sums of w l and |e / w|^2. `rows` index the staged targets."""
    counts = (outs < C.K)[:, None] & (w > 0)[None, :]
    if C.classes:
        loss, error = cross_entropy(o, terms, tl.load(targets + rows), outs, counts)
    else:
        y = tl.load(targets + rows[None, :] * C.K + outs[:, None], (outs < C.K)[:, None], 0.0)
        loss, error = squared_error(o, y, counts)
    loss, power = whole_sums(loss * w[None, :], error * error)
    return error * w[None, :], loss, power


@triton.jit
def ramp(t: tl.tensor, lengths: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    w = 2 * (t + 1) / (lengths + 1)
    if CLASSES:
        w = w * MOST_LABEL_WEIGHT / tl.maximum(lengths, MOST_LABEL_WEIGHT)
    return w
