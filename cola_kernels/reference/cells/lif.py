"""RLIF, and with adaptation RadLIF. The planes are the spike, the potential v and the adaptation w."""

import numpy as np

from cola_kernels.cells import LIF
from cola_kernels.reference.cells import Gradient, Step


def surrogate(name: str, distance: np.ndarray) -> np.ndarray:
    """Stands in for a spike's derivative. Each has a peak of 1, which keeps COLA's denominator positive."""
    shapes = {
        "triangle": np.maximum(0, 1 - distance),
        "boxcar": (distance < 0.5).astype(float),
        "fast_sigmoid": 1 / (1 + 2 * distance) ** 2,
        "arctan": 1 / (1 + (np.pi * distance) ** 2),
    }
    return shapes[name]


def step(cell: LIF, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    lam, beta, a, b = p
    spike, v_prev = before[:2]
    zero = np.zeros_like(spike)
    w_prev = before[2] if cell.adaptive else zero
    w = beta * w_prev + a * v_prev + b * spike
    kept = v_prev * (1 - spike) if cell.reset == "zero" else v_prev - cell.threshold * spike
    v = lam * kept + (1 - lam) * (x[0] - w)

    def backward(after: np.ndarray) -> Gradient:
        """The unit's own last spike carries no gradient."""
        by_v = after[0] + after[1]
        by_x = (1 - lam) * by_v
        by_w = after[2] - by_x if cell.adaptive else zero
        by_v_prev = lam * by_v * (1 - spike if cell.reset == "zero" else 1) + a * by_w
        by_before = np.array([zero, by_v_prev, beta * by_w])[: len(before)]
        by_p = np.array([by_v * (kept - x[0] + w), by_w * w_prev, by_w * v_prev, by_w * spike])
        return Gradient(by_x[None], by_x[None], by_before, by_p)

    slope = surrogate(cell.surrogate, np.abs(v - cell.threshold) / cell.surrogate_width)
    return Step(np.array([v > cell.threshold, v, w])[: len(before)], slope, backward)
