"""The normalised step size. Every argument holds the scored rows alone."""

from dataclasses import dataclass

import numpy as np

from cola_kernels.reference.rule import EPS

DECAY = 0.99
# Below this error power the rate falls with the error. Otherwise a stuck sensor's tiny errors become full steps.
QUIET_POWER = 0.01


@dataclass
class Norms:
    """Running averages, all starting at 0. Dividing one by `mass` removes the bias of that start."""

    mass: float  # the average of 1
    error: float  # of (e / w)^2, over rows and outputs
    readout: float  # of |[r 1]|^2
    pre: np.ndarray  # [layers], of |[h_prev u 1]|^2
    signal: np.ndarray  # [layers, units], of (d / w)^2


def normalized_steps(
    norms: Norms, lr: float, error: np.ndarray, post: np.ndarray, pre: list[np.ndarray], signal: list[np.ndarray]
) -> tuple[float, float, np.ndarray]:
    """Moves the averages, and returns the rate, the readout's step and each unit's step, [layers, units].

    `error` is e / w, `post` is [r 1]; per layer, `pre` is [h_prev u 1] and `signal` is d / w.
    """
    n, K = error.shape
    norms.mass += (1 - DECAY) * (1 - norms.mass)
    norms.error += (1 - DECAY) * (np.mean(error**2) - norms.error)
    norms.readout += (1 - DECAY) * (np.sum(post**2) / n - norms.readout)
    norms.pre += (1 - DECAY) * (np.array([np.sum(z**2) / n for z in pre]) - norms.pre)
    norms.signal += (1 - DECAY) * (np.mean(np.square(signal), axis=1) - norms.signal)

    v_o, v_i = norms.error / norms.mass, norms.signal / norms.mass
    rate = lr * np.sqrt(K * v_o / (K * v_o + QUIET_POWER))
    step_o = rate / (np.sqrt(n) * norms.readout / norms.mass * np.sqrt(v_o + EPS))
    step_i = rate / (np.sqrt(n) * norms.pre[:, None] / norms.mass * np.sqrt(v_i + EPS))
    return rate, step_o, step_i
