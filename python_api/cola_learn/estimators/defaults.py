"""Which model suits the data, and the settings of a trained one. The estimators and `train npz` share these."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from cola_kernels import cells
from cola_learn.estimators.scaling import SPIKING_POWER, Scaler

AUTO, RESONATORS = "auto", "resonators"
GATED = "lstm"
MANY = 10_000  # series
MOST_GATED_STEPS = 32  # windows that a gated net's credit reaches back; longer series are left to the resonators
COLA_SETTINGS = frozenset({"lr", "gain", "mu_max", "readout_lr_ratio", "update", "rule"})  # their values suit one cell
MOST_STEPS = 16  # a net learns little from the early windows of a longer sequence
MOST_INPUTS = 128  # wider windows over-fit
FIRST_RATES = {"tanh": 0.04, "lif": 0.08, "egru": 0.05, "gru": 0.008, "lstm": 0.008}
MOST_CLASSES = 4096
STEPS, GATED_STEPS = 100_000, 50_000  # of one batch each, in a whole fit
LEAST_EPOCHS, MOST_EPOCHS = 1, 200


def choose_cell(cell: Any, named: Collection[str], lengths: np.ndarray, channels: int, stream: bool = False) -> Any:
    """`named` are the settings of a trained net that the user gave. With a `stream`, `lengths` is only its start."""
    if cell == RESONATORS and named:
        raise ValueError(f"{', '.join(sorted(named))} would have no effect on the resonators; name another cell")
    if cell != AUTO:
        return cell
    windows = np.median(lengths) / choose_window(GATED, lengths, channels)
    if len(lengths) >= MANY and windows <= MOST_GATED_STEPS and not stream and COLA_SETTINGS.isdisjoint(named):
        return GATED
    return "tanh" if named else RESONATORS


def _entry(cell: Any) -> Any:
    return cells.NAMES.get(cell, cell) if isinstance(cell, str) else cell


def reads_spikes(cell: Any) -> bool:
    return isinstance(_entry(cell), cells.LIF | cells.EGRU)


def is_gated(cell: Any) -> bool:
    return isinstance(_entry(cell), cells.GRU | cells.LSTM)


def credit_steps(cell: Any, longest: int) -> int | None:
    """OnlineRNN's `window`: a whole sequence, if that is short."""
    return min(longest, MOST_GATED_STEPS) if is_gated(cell) else None


def choose_window(cell: Any, lengths: np.ndarray, channels: int) -> int:
    """How many time steps the net reads at once."""
    if reads_spikes(cell):
        return 1
    return max(1, min(-(-int(np.median(lengths)) // MOST_STEPS), MOST_INPUTS // channels))


def steps_per_epoch(lengths: np.ndarray, batch_size: int) -> float:
    return float(lengths.sum() / min(batch_size, len(lengths)))


def choose_epochs(cell: Any, lengths: np.ndarray, batch_size: int) -> float:
    """`lengths` count windows."""
    steps = GATED_STEPS if is_gated(cell) else STEPS
    return float(np.clip(steps / steps_per_epoch(lengths, batch_size), LEAST_EPOCHS, MOST_EPOCHS))


def first_rate(cell: Any, batch_size: int) -> float | None:
    """A rate that is to fall may start above the layer's own. None leaves it to the layer."""
    rate = FIRST_RATES.get(getattr(_entry(cell), "kernel", ""))
    return rate and rate * min(1, batch_size / 32) ** 0.5


def new_scaler(cell: Any, channels: int) -> Scaler:
    spiking = isinstance(_entry(cell), cells.LIF)
    return Scaler(channels, SPIKING_POWER if spiking else 1.0, keep_silence=reads_spikes(cell))


def layers(cell: Any, count: int, longest: int) -> dict[str, Any]:
    """OnlineRNN's arguments for `count` layers. A cell given by name gets a memory of the `longest` sequence."""
    if isinstance(cell, list | tuple):
        return {"cell": cell, "num_layers": None if count == 1 else count}
    if isinstance(cell, str) and hasattr(_entry(cell), "memory"):
        cell = replace(_entry(cell), memory=max(2, longest))
    if isinstance(cell, cells.LRU):  # it is linear, so the layers are dense ones on top of it
        return {"cell": [cell, *[cells.Tanh(recurrent=False)] * count], "num_layers": count + 1}
    return {"cell": cell, "num_layers": count, "window": credit_steps(cell, longest)}
