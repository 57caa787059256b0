"""The normalised step size. Every argument holds the scored rows alone.

The running averages are views into a model's arrays. All start at 0, and dividing by `mass`, the average of 1, removes
the bias of that start.
"""

import numpy as np

from cola_kernels.reference.rule import EPS

DECAY = 0.99
# Below this error power the rate falls with the error. Otherwise a stuck sensor's tiny errors become full steps.
QUIET_POWER = 0.01
# The inputs' power counts as at least this share of the present step's. Their average lags behind a sudden surge.
SURGE_SHARE = 0.5


def move(average: np.ndarray, value: np.ndarray | float) -> np.ndarray:
    average += (1 - DECAY) * (value - average)
    return average


class StepSize:
    """Made at each step that has scored rows, from their e / w."""

    def __init__(self, mass: np.ndarray, error_norm: np.ndarray, lr: float, error: np.ndarray) -> None:
        self.n, K = error.shape
        self.mass = move(mass, 1)
        self.v_o = move(error_norm, np.mean(error**2)) / self.mass
        self.rate = lr * np.sqrt(K * self.v_o / (K * self.v_o + QUIET_POWER))

    def readout(self, post_norm: np.ndarray, post: np.ndarray) -> float:
        """`post` is [r 1]."""
        return self._over_power(post_norm, post) / np.sqrt(self.v_o + EPS)

    def units(self, pre_norm: np.ndarray, pre: np.ndarray, signal_norm: np.ndarray, signal: np.ndarray) -> np.ndarray:
        """The step of each summed input. `pre` is z, and `signal` is d / w: [..., rows, units]."""
        v_i = move(signal_norm, np.mean(signal**2, axis=-2)) / self.mass
        return self._over_power(pre_norm, pre) / np.sqrt(v_i + EPS)

    def _over_power(self, norm: np.ndarray, inputs: np.ndarray) -> float:
        present = np.sum(inputs**2) / self.n
        power = np.maximum(move(norm, present) / self.mass, SURGE_SHARE * present)
        return self.rate / (np.sqrt(self.n) * power)
