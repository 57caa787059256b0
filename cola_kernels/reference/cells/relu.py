"""h = max(x, 0)."""

import numpy as np

from cola_kernels.cells import ReLU
from cola_kernels.reference.cells import Gradient, Step


def step(cell: ReLU, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    h = np.maximum(x, 0)

    def backward(delta: np.ndarray) -> Gradient:
        return Gradient(delta, delta, np.zeros_like(before), delta[:0])

    return Step(h, (h[0] > 0).astype(float), backward)
