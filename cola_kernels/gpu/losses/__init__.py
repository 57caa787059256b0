"""The losses, one file each, as in reference/losses/. Tiles are [outputs, rows], with a target's outputs side by side.

Each file has `compare(o, y)`, which returns each output's share of the loss and the gradient by it. It need not look
out for missing targets. With class ids, `o` is the log of the outputs' softmax and `y` is one-hot.
"""

from dataclasses import dataclass
from functools import cache
from importlib import import_module

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import exp, source_key
from cola_kernels.spec.losses import Loss


@dataclass(frozen=True)
class LossKernel:
    """The constexpr argument through which a kernel reaches a loss."""

    entry: Loss
    compare: triton.JITFunction
    source: str


@cache
def kernel_of(loss: Loss) -> LossKernel:
    compare = import_module(f"{__name__}.{loss.name}").compare
    return LossKernel(loss, compare, source_key(compare))


@triton.jit
def output_at(outs: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """The outputs that lie at these places of a tile."""
    return outs % C.loss.entry.outputs_per_target * C.targets + outs // C.loss.entry.outputs_per_target


@triton.jit
def softmax_terms(o: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Each row's largest output, and its sum of exp(o - largest), over the `real` outputs."""
    o = tl.where(real[:, None], o, float("-inf"))
    top = tl.max(o, 0)
    return top, tl.sum(exp(o - top[None, :]), 0)


@triton.jit
def score(
    o: tl.tensor, terms: tl.tuple, targets: tl.tensor, outs: tl.tensor, rows: tl.tensor, w: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Returns the tiles e, w l and (e / w)^2, which are 0 where nothing is scored. `rows` index the staged targets."""
    counts = (outs < C.K)[:, None] & (w > 0)[None, :]
    if C.loss.entry.ids:
        y = (outs[:, None] == tl.load(targets + rows)[None, :]).to(o.dtype)
        o = o - terms[0][None, :] - tl.log(terms[1])[None, :]
    else:
        at = targets + rows[None, :] * C.targets + outs[:, None] // C.loss.entry.outputs_per_target
        y = tl.load(at, (outs < C.K)[:, None], 0.0)
        counts &= y == y
    loss, error = C.loss.compare(o, y)
    error = tl.where(counts, error, 0.0)
    return error * w[None, :], tl.where(counts, loss, 0.0) * w[None, :], error * error
