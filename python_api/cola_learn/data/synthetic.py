"""Made-up data."""

import numpy as np


def adding(count: int, length: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Inputs [count, length, 2]: values from U(0, 1), and a marker in each half. Targets [count, 1]: the marked sum."""
    rng = np.random.default_rng(seed)
    inputs = np.zeros((count, length, 2), np.float32)
    inputs[..., 0] = rng.random((count, length), np.float32)
    marked = np.arange(count)[:, None], rng.integers([0, length // 2], [length // 2, length], (count, 2))
    inputs[(*marked, 1)] = 1
    return inputs, inputs[(*marked, 0)].sum(1, keepdims=True)
