"""From a user's sequences to the net's inputs."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cola_learn.estimators.common import check_range, column_names, in_order, numbers
from cola_learn.training import Sequences

SAMPLE_VALUES, LEAST_SAMPLE_STEPS = 2**18, 4096
CLIP = 10  # deviations
SPIKING_POWER = 0.1  # the mean square that the spiking cells expect of their inputs


def read_sequences(
    X: Any, names: list[Any] | None = None, channels: int | None = None
) -> tuple[Sequences, list[Any] | None]:
    """X as checked sequences of [T_i, D], and the channels' names if it has any. X is never written."""
    if isinstance(X, list | tuple) or (getattr(X, "ndim", None) == 1 and X.dtype == object):
        X = list(X)
        names = names or (column_names(X[0]) if X else None)
        X = [numbers(f"X[{i}]", in_order(f"X[{i}]", each, names)) for i, each in enumerate(X)]
        for i, each in enumerate(X):
            X[i] = each[:, None] if each.ndim == 1 else each
            channels = _check_shape(f"X[{i}]", X[i].shape, "T", channels)
        data = Sequences.of(X)
        try:
            check_range("X", data.steps.numpy())
        except ValueError:
            for i, each in enumerate(X):
                check_range(f"X[{i}]", each)
    else:
        X = numbers("X", X)
        check_range("X", X)
        X = X[..., None] if X.ndim == 2 else X
        _check_shape("X", X.shape, "NT", channels)
        data = Sequences.of(X)
    has_gaps = data.steps.is_floating_point() and data.steps.amax().isnan()
    return _without_gaps(data) if has_gaps else data, names


def _check_shape(name: str, shape: tuple[int, ...], axes: str, channels: int | None) -> int:
    if len(shape) != len(axes) + 1 or 0 in shape or channels not in (None, shape[-1]):
        expected = ", ".join([*axes, str(channels or "D")])
        raise ValueError(f"{name} has shape {list(shape)}, expected [{expected}], not empty, with the channels last")
    return shape[-1]


def _without_gaps(data: Sequences) -> Sequences:
    """Trailing steps of NaN are padding. A gap takes the value before it; one at a sequence's start stays NaN."""
    steps, index = data.steps.numpy().copy(), np.arange(len(data.steps))
    start = data.starts.repeat(data.lengths)
    last_known = np.maximum.reduceat(np.where(np.isnan(steps).all(1), start, index), data.starts)
    for column in steps.T:
        column[:] = column[np.maximum.accumulate(np.where(np.isnan(column), start, index))]
    return replace(data, steps=torch.from_numpy(steps), lengths=last_known - data.starts + 1)


def in_windows(data: Sequences, window: int) -> Sequences:
    """Joins every `window` steps into one of [window * D]. A sequence's first step is repeated to fill them."""
    if window == 1:
        return data
    counts = -(-data.lengths // window)
    starts, steps = counts.cumsum() - counts, data.steps
    if (data.lengths * len(data) == len(steps)).all():
        rows, lacking = steps.unflatten(0, (len(data), -1)), -data.lengths[0] % window
        steps = torch.cat([rows[:, :1].expand(-1, lacking, -1), rows], dim=1) if lacking else steps
    else:
        shift = data.starts + data.lengths - (starts + counts) * window
        index = np.arange(counts.sum() * window) + shift.repeat(counts * window)
        steps = steps.index_select(0, torch.from_numpy(np.maximum(index, data.starts.repeat(counts * window))))
    return replace(data, steps=steps.reshape(counts.sum(), -1), starts=starts, lengths=counts)


class Scaler:
    """Gives each channel zero mean and unit variance, by running moments that a few glitches cannot move."""

    def __init__(self, channels: int, spiking: bool) -> None:
        self.count, self.mean, self.variance = np.zeros((3, channels))
        self.deviation = SPIKING_POWER**0.5 if spiking else 1.0

    def update(self, steps: np.ndarray) -> None:
        """Takes in more steps, [n, D]."""
        size = max(LEAST_SAMPLE_STEPS, SAMPLE_VALUES // steps.shape[1])
        sample = steps if len(steps) <= size else steps[np.random.default_rng(0).integers(len(steps), size=size)]
        sample = np.sort(np.ascontiguousarray(sample.T, float))  # NaN goes last
        known = (~np.isnan(sample)).sum(1)
        tail = np.minimum(1 + known // 100, known // 3)
        low, high = (sample[np.arange(len(sample)), at] for at in (tail, known - 1 - tail))
        margin = np.where(high > low, 3 * (high - low), np.inf)
        sample = sample.clip((low - margin)[:, None], (high + margin)[:, None])

        # Measured from `low`, a constant channel has a variance of exactly 0.
        mean = np.nan_to_num(low) + np.nansum(sample - low[:, None], 1) / np.maximum(known, 1)
        variance = np.nansum((sample - mean[:, None]) ** 2, 1) / np.maximum(known, 1)
        for channel in np.flatnonzero((variance == 0) & (known > 0)):  # the sample may have missed its rare events
            reach = float(np.fmax.reduce(steps[:, channel])) - float(np.fmin.reduce(steps[:, channel]))
            variance[channel] = (reach / CLIP) ** 2

        count = known * (len(steps) / sample.shape[1])
        share, shift = count / np.maximum(self.count + count, 1), mean - self.mean
        self.variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        self.mean, self.count = self.mean + share * shift, self.count + count

    def __call__(self, inputs: Tensor) -> Tensor:
        """Overwrites `inputs`, [..., window * D]. A channel that has never varied becomes 0."""
        scale = self.deviation / np.sqrt(np.where(self.variance > 0, self.variance, np.inf))
        # A large offset would take all of fp32's digits, so it goes before a wider type is narrowed.
        inputs = inputs.double() if inputs.itemsize > 4 or inputs.dtype == torch.int32 else inputs.float()
        window = inputs.shape[-1] // len(scale)
        mean, scale = (torch.from_numpy(np.tile(each, window)).to(inputs) for each in (self.mean, scale))
        limit = CLIP * self.deviation
        return inputs.sub_(mean).mul_(scale).float().clamp_(-limit, limit).nan_to_num_(0)
