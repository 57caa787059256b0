"""The outputs are the targets' means, then their log variances. The loss leaves out the constant log(2 pi) / 2."""

import numpy as np

from cola_kernels.spec.losses import MOST_LOG_VARIANCE


def compare(o: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A log variance past the clip gets only a gradient that brings it back."""
    mean, given = np.split(o, 2, axis=1)
    log_variance = np.clip(given, -MOST_LOG_VARIANCE, MOST_LOG_VARIANCE)
    by_mean = (mean - y) * np.exp(-log_variance)
    surprise = (mean - y) * by_mean
    by_log_variance = (1 - surprise) / 2
    outwards = (given - log_variance) * by_log_variance < 0
    return (log_variance + surprise) / 2, np.hstack([by_mean, np.where(outwards, 0, by_log_variance)])
