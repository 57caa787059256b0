"""The outputs are the logits of classes that exclude each other."""

import numpy as np


def compare(o: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    onehot = y[:, None] == np.arange(o.shape[1])
    shifted = o - o.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(log_p * onehot).sum(axis=1), np.exp(log_p) - onehot
