"""Half the squared error."""

import numpy as np


def compare(o: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (o - y) ** 2 / 2, o - y
