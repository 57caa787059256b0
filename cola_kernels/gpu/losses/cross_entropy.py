"""The outputs are the logits of classes that exclude each other."""

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import exp


@triton.jit
def compare(o: tl.tensor, y: tl.tensor) -> tl.tuple:
    return -y * o, exp(o) - y
