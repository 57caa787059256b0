"""The one scaler for sequences. It judges whole sequences, so that what only a few of them hold cannot move it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cola_learn.estimators.common import PlainState
from cola_learn.training import Sequences

KEPT_SEQUENCES = 256
SAMPLE_VALUES, LEAST_STEPS, MOST_STEPS = 2**20, 16, 128  # in all, and for each sequence
TYPICAL = 0.75  # what more than a quarter of the sequences do is structure
MOST_DEVIATIONS = 10  # that a typical sequence's extreme may come to
GLITCH_RANGES, GLITCH_SHARE = 30, 0.05  # how far beyond the range seen a glitch lies, and in how many of the steps
SPIKING_POWER = 0.1  # the mean square that the spiking cells expect of their inputs


class Summaries(NamedTuple):
    """Each is [sequences, D], and NaN where there is no value. `low` and `high` each leave out 2% of the steps."""

    lowest: np.ndarray
    low: np.ndarray
    median: np.ndarray
    high: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


class Scaler(PlainState):
    """Gives each channel zero mean and a mean square of `power`.

    Values up to the knee, twice as far out as a typical sequence goes, are only shifted and multiplied. Beyond it they
    grow as log(log(x)): a glitch of 1e6 comes to 3.5 knees, and a higher peak is still higher.

    With `keep_silence` it subtracts the median, not the mean, so that the 0 between spikes stays 0.
    """

    def __init__(self, channels: int, power: float = 1.0, keep_silence: bool = False) -> None:
        self.power = power
        self.keep_silence = keep_silence
        self.centre = np.zeros(channels)
        self.scale = np.zeros(channels)  # 0 for a channel that has never varied
        self.knee = np.ones(channels)  # in the outputs' units
        self.growth = 1.0  # beyond the knee; 0 clips
        self.range = np.full((2, channels), np.nan)  # the lowest and the highest value seen
        self.seen = 0
        self.summaries = np.zeros((len(Summaries._fields), 0, channels))
        self.tickets = np.zeros(0)  # random; the sequences with the lowest are kept, which is a uniform sample

    def update(self, data: Sequences, settled: bool = False) -> None:
        """Takes in more sequences. If `settled`, a channel that has a centre and a scale keeps them."""
        self._sample(data)
        summaries = Summaries(*self.summaries)
        centre, deviation = _moments(summaries, self.keep_silence)
        low, high = _range(data)
        self.range = np.array([np.fmin(self.range[0], low), np.fmax(self.range[1], high)])
        missed = (deviation == 0) & (self.scale == 0)  # the sample may lack a channel's rare events
        deviation = np.where(missed, np.nan_to_num(self.range[1] - self.range[0]) / MOST_DEVIATIONS, deviation)
        keep = (self.scale > 0) & (settled | (deviation == 0))
        self.centre = np.where(keep, self.centre, centre)
        self.scale = np.where(keep, self.scale, self.power**0.5 / np.where(deviation > 0, deviation, np.inf))
        knee = _knee(summaries, self.centre)[0] * self.scale
        self.knee = np.where(knee > 0, knee, MOST_DEVIATIONS * self.power**0.5)
        self.growth = 1.0

    def settings(self) -> dict[str, Any]:
        """What `restored` needs for a scaler that is only called, as JSON values."""
        names = "centre", "scale", "knee", "growth", "range"
        return {name: np.nan_to_num(getattr(self, name)).tolist() for name in names}

    def without_glitches(self, data: Sequences) -> Sequences:
        """For predicting: a few values of a sequence that lie far beyond all that was learnt from become gaps."""
        low, high = np.asarray(self.range)
        margin = np.where(high > low, GLITCH_RANGES * (high - low), np.inf)
        lowest, highest = _range(data)
        if not ((lowest < low - margin) | (highest > high + margin)).any():
            return data
        steps = data.steps.numpy().astype(float)
        for start, length in zip(data.starts, data.lengths, strict=True):
            sequence = steps[start : start + length]
            far = (sequence < low - margin) | (sequence > high + margin)
            if far.any():
                sequence[far & (far.sum(0) <= 1 + GLITCH_SHARE * length)] = np.nan
                known = np.where(np.isnan(sequence), 0, np.arange(length)[:, None])
                sequence[:] = np.take_along_axis(sequence, np.maximum.accumulate(known), axis=0)
        return replace(data, steps=torch.from_numpy(steps))

    def __call__(self, inputs: Tensor) -> Tensor:
        """Overwrites `inputs`, whose last axis is a whole number of steps. NaN becomes 0."""
        # A large offset would take all of fp32's digits, so it goes before a wider type is narrowed.
        inputs = inputs.double() if inputs.itemsize > 4 or inputs.dtype == torch.int32 else inputs.float()
        steps = inputs.shape[-1] // len(self.scale)
        centre, scale, knee = (
            torch.from_numpy(np.tile(each, steps)).to(inputs) for each in (self.centre, self.scale, self.knee)
        )
        inputs = inputs.sub_(centre).mul_(scale).float().nan_to_num_(0)
        knee = knee.float()
        if (inputs.abs() - knee).amax() <= 0:
            return inputs
        knees_out = inputs.abs().div_(knee).clamp_(1, 1e38)
        return inputs.clamp_(-knee, knee).mul_(knees_out.log_().log1p_().mul_(self.growth).add_(1))

    def _sample(self, data: Sequences) -> None:
        rng = np.random.default_rng(self.seen)
        tickets = np.append(self.tickets, rng.random(len(data)))
        kept = np.sort(np.argsort(tickets)[:KEPT_SEQUENCES])
        old, new = kept[kept < len(self.tickets)], kept[kept >= len(self.tickets)] - len(self.tickets)
        if len(new):
            self.summaries = np.concatenate([self.summaries[:, old], _summarise(data[new], rng)], axis=1)
            self.tickets = tickets[kept]
        self.seen += len(data)


def own_steps(data: Sequences) -> np.ndarray:
    """The steps of the sequences that `data` holds, end to end. `data` may be a part of other sequences."""
    steps = data.steps.numpy()
    if data.lengths.sum() == len(steps) and (np.diff(data.starts) > 0).all():
        return steps
    shift = data.starts - (data.lengths.cumsum() - data.lengths)
    return steps[np.arange(data.lengths.sum()) + shift.repeat(data.lengths)]


def _range(data: Sequences) -> tuple[np.ndarray, np.ndarray]:
    steps = own_steps(data)
    return np.fmin.reduce(steps).astype(float), np.fmax.reduce(steps).astype(float)


def _summarise(data: Sequences, rng: np.random.Generator) -> np.ndarray:
    """Gaps are filled, so a channel's NaN can only come before its values."""
    steps = data.steps.numpy()
    count = np.clip(SAMPLE_VALUES // (len(data) * steps.shape[1]), LEAST_STEPS, MOST_STEPS)
    count = min(count, data.lengths.max())
    shares = (np.arange(count) + rng.random((len(data), count))) / count
    sample = steps[data.starts[:, None] + (shares * data.lengths[:, None]).astype(int)].swapaxes(1, 2).astype(float)
    last = steps[data.starts + data.lengths - 1]
    sample = np.sort(np.where(np.isnan(sample), last[..., None], sample))

    tail = min(1 + count // 50, count // 3)
    low, high = sample[..., tail, None], sample[..., -1 - tail, None]
    # Measured from `low`, a constant channel has a variance of exactly 0. Sparse events are not trimmed away.
    above = np.where(high > low, sample.clip(low, high), sample) - low
    whole = [steps[start : start + length] for start, length in zip(data.starts, data.lengths, strict=True)]
    return np.array(
        Summaries(
            lowest=np.array([np.fmin.reduce(each) for each in whole]),
            low=low[..., 0],
            median=sample[..., count // 2],
            high=high[..., 0],
            highest=np.array([np.fmax.reduce(each) for each in whole]),
            mean=low[..., 0] + above.mean(-1),
            variance=above.var(-1),
        )
    )


def _quantile(values: np.ndarray, share: float, where: Any = True) -> np.ndarray:
    """Down each column, rounded to the value below, without NaN. A column without values gives 0."""
    values = np.sort(np.where(where, values, np.nan), axis=0)
    known = (~np.isnan(values)).sum(0)
    return np.nan_to_num(values[(share * (known - 1)).astype(int), np.arange(values.shape[1])])


def _knee(summaries: Summaries, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The knee, and how far within it a typical sequence reaches, as distances from `origin`."""
    extreme = np.maximum(summaries.highest - origin, origin - summaries.lowest)
    bulk = np.maximum(summaries.high - origin, origin - summaries.low)
    reach, bulk = _quantile(extreme, TYPICAL, extreme > 0), _quantile(bulk, TYPICAL, bulk > 0)
    # Glitches that are in most sequences must not take the knee with them.
    knee = np.where(bulk > 0, np.minimum(2 * reach, MOST_DEVIATIONS * bulk), 2 * reach)
    return knee, np.minimum(reach, knee)


def _moments(summaries: Summaries, about_median: bool) -> tuple[np.ndarray, np.ndarray]:
    """The centre, and the root mean square about it. No sequence counts as further out than the knee."""
    median = _quantile(summaries.median, 0.5)
    knee, reach = _knee(summaries, median)
    known = np.maximum((~np.isnan(summaries.mean)).sum(0), 1)
    means = (summaries.mean - median).clip(-knee, knee)
    shift = 0 if about_median else np.nansum(means, 0) / known
    squares = np.minimum(summaries.variance, knee**2) + (means - shift) ** 2
    return median + shift, np.maximum(np.sqrt(np.nansum(squares, 0) / known), reach / MOST_DEVIATIONS)
