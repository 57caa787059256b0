"""The outputs are the logits of independent labels, and the targets their probabilities."""

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import exp, sigmoid


@triton.jit
def compare(o: tl.tensor, y: tl.tensor) -> tl.tuple:
    return tl.maximum(o, 0.0) + tl.log(1 + exp(-tl.abs(o))) - y * o, sigmoid(o) - y
