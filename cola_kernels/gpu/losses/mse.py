"""Half the squared error."""

import triton
import triton.language as tl


@triton.jit
def compare(o: tl.tensor, y: tl.tensor) -> tl.tuple:
    return (o - y) * (o - y) * 0.5, o - y
