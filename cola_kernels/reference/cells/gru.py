"""nn.GRU's step. The constant is b_hn."""

import numpy as np

from cola_kernels.cells import GRU
from cola_kernels.reference.cells import Gradient, Step, sigmoid


def step(cell: GRU, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    h_prev, m = before[0], recurrent[2] + p[0]
    r, z = sigmoid(x[:2] + recurrent[:2])
    n = np.tanh(x[2] + r * m)
    h = z * h_prev + (1 - z) * n

    def backward(after: np.ndarray) -> Gradient:
        by_z = after[0] * (h_prev - n) * z * (1 - z)
        by_n = after[0] * (1 - z) * (1 - n**2)
        by_r = by_n * m * r * (1 - r)
        return Gradient(np.array([by_r, by_z, by_n]), np.array([by_r, by_z, r * by_n]), z * after, (r * by_n)[None])

    return Step(h[None], np.ones_like(h), backward)
