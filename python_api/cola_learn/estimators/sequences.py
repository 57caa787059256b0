"""From a user's sequences to checked ones."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from cola_learn.estimators.common import by_name, check_range, names_of, numbers
from cola_learn.estimators.scaling import Scaler as Scaler  # pickles of release 0.1.0 look for it here
from cola_learn.training import Sequences

MOST_MISSING = 100  # rows that a time index may lack, for each that it has
AXES_SAMPLE = 2**18  # values


class Layout(NamedTuple):
    """What the first data showed, and later data must match. None is not known."""

    channels: int | None = None
    channel_names: list[str] | None = None  # the columns of each frame in a list
    step_names: list[str] | None = None  # the columns of one frame [N, T]


def read_sequences(
    X: Any, layout: Layout | None = None, channels_first: bool | None = None
) -> tuple[Sequences, Layout]:
    """X as sequences of [T_i, D] without gaps. X is never written."""
    layout = layout or Layout()
    if isinstance(X, list | tuple) or (getattr(X, "ndim", None) == 1 and X.dtype == object):
        data, found = _read_list(list(X), layout, bool(channels_first))
    else:
        data, found = _read_array(X, layout, bool(channels_first))
    if layout.channels is None and channels_first is None:
        check_axes("X", data, "set channels_first=True, or False if it is right as it is")
    return without_gaps(data), found if layout.channels is None else layout


def _read_list(X: list[Any], layout: Layout, channels_first: bool) -> tuple[Sequences, Layout]:
    channels, names = layout.channels, layout.channel_names or (names_of(X[0]) if X else None)
    for i, each in enumerate(X):
        name = f"X[{i}]"
        values = numbers(name, each)
        if hasattr(each, "columns") or hasattr(each, "iloc"):  # a frame's rows are steps, whatever the setting
            values = _on_time_grid(name, by_name(name, values, names_of(each), names), getattr(each, "index", None))
        elif channels_first:
            values = values.T
        X[i] = values[:, None] if values.ndim == 1 else values
        channels = _check_shape(name, X[i].shape, "T", channels)
    data = Sequences.of(X)
    try:
        check_range("X", data.steps.numpy())
    except ValueError:
        for i, each in enumerate(X):
            check_range(f"X[{i}]", each)
    return data, Layout(channels, channel_names=names)


def _read_array(X: Any, layout: Layout, channels_first: bool) -> tuple[Sequences, Layout]:
    values, names = numbers("X", X), names_of(X)
    check_range("X", values)
    if names is not None and hasattr(X.columns, "asi8"):
        values, names = _on_time_grid("X", values.T, X.columns).T, None
    elif names and layout.step_names and len(names) == len(layout.step_names):  # the number of steps may vary
        values = by_name("X", values, names, layout.step_names)
    if values.ndim == 2:
        values = values[..., None]
    elif values.ndim == 3 and channels_first:
        values = values.swapaxes(1, 2)
    channels = _check_shape("X", values.shape, "NT", layout.channels)
    return Sequences.of(values), Layout(channels, step_names=names)


def _on_time_grid(name: str, values: np.ndarray, index: Any) -> np.ndarray:
    """Where `index` holds times, they must rise, and rows that are missing at its usual spacing become gaps."""
    if getattr(index, "asi8", None) is None or len(index) < 2:
        return values
    spacing = np.diff(index.asi8)
    if index.hasnans or (spacing <= 0).any():
        at = np.argmax(index.isna()) if index.hasnans else 1 + np.argmax(spacing <= 0)
        raise ValueError(f"{name} has the time {index[at]} at position {at}, expected times that rise; sort them first")
    usual = np.sort(spacing)[(len(spacing) - 1) // 2]
    rows = np.append(0, np.maximum(1, np.rint(spacing / usual)).cumsum())
    if rows[-1] < len(values):
        return values
    if rows[-1] > MOST_MISSING * len(values):
        raise ValueError(
            f"{name} has {len(values)} of the {rows[-1] + 1:,.0f} steps that its times span, expected at least one in "
            f"{MOST_MISSING}; resample it, or drop its times to read the steps as evenly spaced"
        )
    filled = np.full((int(rows[-1]) + 1, *values.shape[1:]), np.nan)
    filled[rows.astype(int)] = values
    return filled


def check_axes(name: str, data: Sequences, cure: str) -> None:
    """Refuses what looks like [N, channels, T]: many more channels than steps, which vary smoothly as time would."""
    T, D = int(data.lengths[0]), data.steps.shape[1]
    if np.ptp(data.lengths) or D < 2 * T or D < 8:
        return
    count = max(1, AXES_SAMPLE // (T * D))
    sample = data.steps.numpy().reshape(-1, T, D)[:count].astype(float)
    # Ranks, so that neither a channel's units nor a glitch decides.
    ranks = sample.argsort(2, kind="stable").argsort(2) - (D - 1) / 2
    ranks -= ranks.mean(0) if len(ranks) > 1 else 0

    def likeness(first: np.ndarray, second: np.ndarray) -> float:
        return abs((first * second).mean()) / max(np.square(ranks).mean(), 1e-30)

    along_channels = likeness(ranks[..., 1:], ranks[..., :-1])
    if T == 1 or along_channels > max(0.25, likeness(ranks[:, 1:], ranks[:, :-1])):
        raise ValueError(
            f"{name} has {T} steps of {D} channels, expected [N, T, D] with the channels last, but it looks like "
            f"{T} channels of {D} steps; {cure}"
        )


def _check_shape(name: str, shape: tuple[int, ...], axes: str, channels: int | None) -> int:
    if len(shape) != len(axes) + 1 or 0 in shape or channels not in (None, shape[-1]):
        expected = ", ".join([*axes, str(channels or "D")])
        raise ValueError(
            f"{name} has shape {list(shape)}, expected [{expected}], not empty, with the channels last; "
            "where they come before the steps, set channels_first=True"
        )
    return shape[-1]


def without_gaps(data: Sequences) -> Sequences:
    """Trailing steps of NaN are padding. A gap takes the value before it; one at a sequence's start stays NaN."""
    if not (data.steps.is_floating_point() and data.steps.amax().isnan()):
        return data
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
