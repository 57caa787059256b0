"""A bank of resonators. The planes are Re c and Im c."""

import numpy as np

from cola_kernels.cells import LRU
from cola_kernels.reference.cells import Gradient, Step


def step(cell: LRU, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    nu, theta = p
    lam = np.exp(-np.exp(nu) + 1j * theta)
    gain = np.sqrt(1 - np.abs(lam) ** 2)
    turned = lam * (before[0] + 1j * before[1])
    c = turned + gain * x[0]

    def backward(after: np.ndarray) -> Gradient:
        by_c = after[0] + 1j * after[1]
        by_c_prev = lam.conj() * by_c
        by_x = gain * after[:1]
        by_nu = np.exp(nu) * (np.abs(lam) ** 2 / gain * x[0] * after[0] - (by_c.conj() * turned).real)
        by_theta = (by_c.conj() * 1j * turned).real
        return Gradient(by_x, by_x, np.array([by_c_prev.real, by_c_prev.imag]), np.array([by_nu, by_theta]))

    return Step(np.array([c.real, c.imag]), np.ones(c.shape), backward)
