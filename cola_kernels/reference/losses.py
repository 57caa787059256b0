"""The losses, and the weight that each step gets when a sequence has one target."""

import numpy as np

NO_CLASS = -100
# A class label's weights sum to at most this, or long sequences are over-fitted one by one.
MOST_LABEL_WEIGHT = 40


def cross_entropy(o: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For outputs [rows, K] and class ids: the loss, its gradient and whether the row has a target."""
    onehot = y[:, None] == np.arange(o.shape[1])
    shifted = o - o.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(log_p * onehot).sum(axis=1), np.exp(log_p) - onehot, y != NO_CLASS


def squared_error(o: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As cross_entropy, for targets [rows, K] in which NaN means no target."""
    known = ~np.isnan(y)
    error = np.where(known, o - y, 0)
    return (error**2).sum(axis=1) / 2, error, known.any(axis=1)


def ramp(t: int, lengths: np.ndarray, classes: bool) -> np.ndarray:
    """The weight of step t, counted from 0. It rises because later steps have seen more of the sequence."""
    w = 2 * (t + 1) / (lengths + 1)
    return w * MOST_LABEL_WEIGHT / np.maximum(lengths, MOST_LABEL_WEIGHT) if classes else w
