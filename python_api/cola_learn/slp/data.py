"""Images and event counts as spike probabilities."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cola_kernels.spec.checks import one_of
from cola_learn.data.events import EVENT_SETS, read_events
from cola_learn.data.mnist import read_mnist
from cola_learn.tasks.task import VALIDATION_SHARE

DATASETS = ("mnist", "n-mnist", "dvs-gesture")
_POOLING = {"n-mnist": 1, "dvs-gesture": 4}  # to 34 x 34 and 32 x 32


class Samples(NamedTuple):
    inputs: np.ndarray  # float32 [N, rows * columns], from 0 to 1
    labels: np.ndarray


class Data(NamedTuple):
    train: Samples
    held_out: Samples
    image: tuple[int, int]
    classes: int

    def shifter(self, most: int) -> Callable[[np.ndarray, np.random.Generator], np.ndarray]:
        """An `augment` that moves each training image by up to `most` pixels along each axis, with zeros coming in."""
        padded = np.pad(self.train.inputs.reshape(-1, *self.image), ((0, 0), (most, most), (most, most)))
        windows, count = np.lib.stride_tricks.sliding_window_view(padded, self.image, (1, 2)), len(padded)
        return lambda _, rng: windows[np.arange(count), *rng.integers(2 * most + 1, size=(2, count))].reshape(count, -1)


def load(dataset: str, source: Path | None, validate: bool) -> Data:
    """Events are summed over time and polarity, and divided by the sample's largest count.

    With `validate`, a fixed tenth of the training set is held out in place of the test set.
    """
    events = one_of("dataset", dataset, DATASETS) in EVENT_SETS
    arrays = read_events(dataset, source, steps=1, pool=_POOLING[dataset]) if events else read_mnist(source)
    parts = []
    for images, labels in (arrays[:2], arrays[2:]):
        inputs = (images.sum((1, 2), np.float32) if events else images).reshape(len(images), -1)
        parts.append(
            Samples(inputs / (np.maximum(inputs.max(1, keepdims=True), 1) if events else np.float32(255)), labels)
        )
    if validate:
        order = np.random.default_rng(0).permutation(len(arrays.y_train))
        held, kept = np.split(order, [max(1, round(VALIDATION_SHARE * len(order)))])
        if not len(kept):
            raise ValueError("cannot hold out the only training sample and still train; give more data")
        parts = [Samples(parts[0].inputs[rows], parts[0].labels[rows]) for rows in (kept, held)]
    rows, columns = arrays.x_train.shape[-2:]
    return Data(parts[0], parts[1], (rows, columns), int(max(arrays.y_train.max(), arrays.y_test.max())) + 1)
