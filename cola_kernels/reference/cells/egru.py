"""The event-based GRU. The planes are the output y and the state c."""

import numpy as np

from cola_kernels.cells import EGRU
from cola_kernels.reference.cells import Gradient, Step, sigmoid


def step(cell: EGRU, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    (threshold,) = p
    c_prev, m = before[1], recurrent[2]
    z, f = sigmoid(x[:2] + recurrent[:2])
    n = np.tanh(x[2] + f * m)
    v = z * c_prev + (1 - z) * n
    speaks = v > threshold

    def backward(after: np.ndarray) -> Gradient:
        """The reset carries no gradient, and the threshold is not learnt."""
        by_v = after[0] + after[1]
        by_z = by_v * (c_prev - n) * z * (1 - z)
        by_n = by_v * (1 - z) * (1 - n**2)
        by_f = by_n * m * f * (1 - f)
        zero = np.zeros_like(v)
        by_before = np.array([zero, by_v * z])
        return Gradient(np.array([by_z, by_f, by_n]), np.array([by_z, by_f, f * by_n]), by_before, zero[None])

    slope = speaks + v * 0.7 * np.maximum(0, 1 - np.abs(v - threshold))
    return Step(np.array([speaks * v, v - speaks * threshold]), slope, backward)
