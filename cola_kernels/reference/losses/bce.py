"""The outputs are the logits of independent labels, and the targets their probabilities."""

import numpy as np

from cola_kernels.reference.cells import sigmoid


def compare(o: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.logaddexp(0, o) - y * o, sigmoid(o) - y
