"""h = tanh(x)."""

import numpy as np

from cola_kernels.cells import Tanh
from cola_kernels.reference.cells import Gradient, Step


def step(cell: Tanh, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    h = np.tanh(x)

    def backward(delta: np.ndarray) -> Gradient:
        return Gradient(delta, delta, np.zeros_like(before), delta[:0])

    return Step(h, 1 - h[0] ** 2, backward)
