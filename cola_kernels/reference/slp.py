"""Self-lateral propagation in float64. dW is [pre, post]: a row is one axon and a column one dendritic tree.

The strengths (a, b, c, d) are those of pre-LTP, pre-LTD, post-LTP and post-LTD.
"""

from collections.abc import Sequence

import numpy as np


def _sigma(x: np.ndarray, sigma: str) -> np.ndarray:
    norm = x.max(initial=0) if sigma == "max" else x.sum()
    return x / norm if norm else x


def gain(
    dW: np.ndarray,
    strengths: Sequence[float],
    sigma: str = "max",
    next_update: np.ndarray | None = None,
    next_strength: float = 0.0,
) -> np.ndarray:
    """Eq. 11, and with the next layer's update, Eq. 12."""
    a, b, c, d = strengths
    dW = np.asarray(dW, np.float64)
    P, N = np.maximum(dW, 0), np.maximum(-dW, 0)
    ltp = a * _sigma(P.sum(1), sigma)[:, None] + c * _sigma(P.sum(0), sigma)
    ltd = b * _sigma(N.sum(1), sigma)[:, None] + d * _sigma(N.sum(0), sigma)
    U = dW + P * ltp - N * ltd
    if next_update is not None:
        U += next_strength * dW * _sigma(np.abs(next_update).sum(1, np.float64), sigma)
    return U


def _siblings(length: int, radius: int) -> np.ndarray:
    """[k, l] is 1 where neurons k and l are different and at most `radius` apart."""
    distance = np.abs(np.arange(length)[:, None] - np.arange(length))
    return ((distance > 0) & (distance <= radius)).astype(np.float64)


def spread(
    dW: np.ndarray,
    strengths: Sequence[float],
    radii: Sequence[int],
    mask: np.ndarray | None = None,
    mode: str = "share",
) -> np.ndarray:
    """Each change also reaches the existing synapses near it in its row and in its column."""
    a, b, c, d = strengths
    M = np.ones(np.shape(dW)) if mask is None else np.asarray(mask, np.float64)
    dW = M * dW
    P, N = np.maximum(dW, 0), np.maximum(-dW, 0)
    pre, post = _siblings(dW.shape[1], radii[0]), _siblings(dW.shape[0], radii[1])
    A, B = a * P - b * N, c * P - d * N
    if mode == "share":
        A, B = A / np.maximum(M @ pre, 1), B / np.maximum(post @ M, 1)
    return M * (dW + A @ pre + post @ B)
