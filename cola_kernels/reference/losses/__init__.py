"""The losses, one file each, and the weight that each step gets when a sequence has one target.

Each file has `compare(o, y)`, for outputs [rows, K]. With class ids it returns each row's loss and its gradient. With
values it returns the loss of each target and the gradient by each output, and need not look out for missing targets.
"""

from importlib import import_module

import numpy as np

from cola_kernels.spec.design import Design
from cola_kernels.spec.losses import MOST_LABEL_WEIGHT, NO_CLASS, Loss


def compare(loss: Loss, o: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's loss, its gradient by the outputs, and whether the row has a target."""
    equations = import_module(f"{__name__}.{loss.name}")
    if loss.ids:
        return *equations.compare(o, y), y != NO_CLASS
    known = ~np.isnan(y)
    losses, gradient = equations.compare(o, np.where(known, y, 0))
    gradient = np.where(np.tile(known, loss.outputs_per_target), gradient, 0)
    return np.where(known, losses, 0).sum(axis=1), gradient, known.any(axis=1)


def sequence_weight(design: Design, t: int, lengths: np.ndarray) -> np.ndarray:
    """The weight of step t, counted from 0. The ramp rises because later steps have seen more of the sequence."""
    if design.sequence_loss == "last":
        return (t == lengths - 1).astype(float)
    if not design.ramp:
        return np.ones(len(lengths))
    w = 2 * (t + 1) / (lengths + 1)
    return w * MOST_LABEL_WEIGHT / np.maximum(lengths, MOST_LABEL_WEIGHT) if design.loss.scores else w
