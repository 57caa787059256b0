"""The normalised update's centred inputs.

Inputs with a mean m act like a second, much larger bias, which picks up the current target. So the update is that of
a layer that reads z - m and has the bias b + W m. Back in the layer's own weights, it is still one outer product.
"""

import numpy as np

MOST_MOVE = 4  # a snapshot's distance from m is clipped to this, so that an outlier hardly moves it


def centred(z: np.ndarray, m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[z - m, 1] for the step size, and [z - m, 1 - (z - m).m] for the outer product. m covers z's first columns."""
    shifted = z.copy()
    shifted[:, : len(m)] -= m
    for_update = shifted.copy()
    for_update[:, -1] -= shifted[:, : len(m)] @ m
    return shifted, for_update


def move_centre(m: np.ndarray, z: np.ndarray, share: float) -> None:
    """m is averaged as the weights are, from the same snapshots. `z` holds the scored rows."""
    m += share * np.clip(z[:, : len(m)].mean(axis=0) - m, -MOST_MOVE, MOST_MOVE)
