"""Lays sequences end to end in the rows of a batch, and weighs their steps."""

from typing import Any

import numpy as np
import torch


class Packing:
    """Sequences in their order, cut into at most `rows` rows of like length."""

    def __init__(self, lengths: np.ndarray, rows: int) -> None:
        begins = lengths.cumsum() - lengths
        row = (2 * begins + lengths) * rows // (2 * lengths.sum())  # where each one's middle falls
        _, first, row = np.unique(row, return_index=True, return_inverse=True)
        self.row_lengths = np.bincount(row, lengths).astype(int)
        self.steps = int(self.row_lengths.max())
        self.begins = begins - begins[first][row]  # within its row
        self.ends = self.begins + lengths
        self.ends[np.append(first[1:], 0) - 1] = self.steps  # a row's last sequence also covers the row's padding

    def stretch(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """For the steps start to stop of each row: which sequence, which of its steps, and the rows' lengths."""
        spans = self.ends.clip(start, stop) - self.begins.clip(start, stop)
        which = np.arange(len(spans)).repeat(spans).reshape(len(self.row_lengths), stop - start)
        t = np.arange(start, stop) - self.begins[which]
        return which, t, None if self.row_lengths.min() >= stop else self.row_lengths.clip(start, stop) - start


def step_weights(layer: Any, lengths: np.ndarray, which: np.ndarray, t: np.ndarray) -> np.ndarray:
    """The weight that `layer.learn` gives step `t` of sequence `which`, for sequences with one target each."""
    if layer.sequence_loss == "last":
        return (t == lengths[which] - 1).astype(float)
    first, second = layer.sequence_weights(2, torch.from_numpy(lengths)).numpy()
    slope = np.where(lengths > 1, second - first, 0)  # the weights are flat, or rise in a straight line
    return first[which] + slope[which] * t
