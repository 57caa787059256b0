"""nn.LSTM's step. The planes are h and c."""

import numpy as np

from cola_kernels.cells import LSTM
from cola_kernels.reference.cells import Gradient, Step, sigmoid


def step(cell: LSTM, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    i, f, g, o = sigmoid(x[0]), sigmoid(x[1]), np.tanh(x[2]), sigmoid(x[3])
    c_prev = before[1]
    c = f * c_prev + i * g
    h = o * np.tanh(c)

    def backward(after: np.ndarray) -> Gradient:
        by_c = after[1] + after[0] * o * (1 - np.tanh(c) ** 2)
        by_i = by_c * g * i * (1 - i)
        by_f = by_c * c_prev * f * (1 - f)
        by_g = by_c * i * (1 - g**2)
        by_o = after[0] * np.tanh(c) * o * (1 - o)
        by_x = np.array([by_i, by_f, by_g, by_o])
        return Gradient(by_x, by_x, np.array([np.zeros_like(h), by_c * f]), by_x[:0])

    return Step(np.array([h, c]), np.ones_like(h), backward)
