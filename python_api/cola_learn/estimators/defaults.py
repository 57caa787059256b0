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
MOST_GATED_STEPS = 64  # windows; in longer series the resonators do better, however many there are
COLA_SETTINGS = frozenset({"lr", "gain", "mu_max", "readout_lr_ratio", "update", "rule"})  # their values suit one cell
MOST_STEPS = 16  # a net learns little from the early windows of a longer sequence
MOST_INPUTS = 128  # wider windows over-fit
FIRST_RATES = {"tanh": 0.04, "lif": 0.08, "egru": 0.05, "gru": 0.008, "lstm": 0.008}
MOST_CLASSES = 4096
UPDATES, LEAST_EPOCHS, MOST_EPOCHS = 100_000, 1, 200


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


def reads_spikes(cell: Any) -> bool:
    return isinstance(cells.NAMES.get(cell, cell), cells.LIF | cells.EGRU)


def choose_window(cell: Any, lengths: np.ndarray, channels: int) -> int:
    """How many time steps the net reads at once."""
    if reads_spikes(cell):
        return 1
    return max(1, min(-(-int(np.median(lengths)) // MOST_STEPS), MOST_INPUTS // channels))


def steps_per_epoch(lengths: np.ndarray, batch_size: int) -> float:
    return float(lengths.sum() / min(batch_size, len(lengths)))


def choose_epochs(lengths: np.ndarray, batch_size: int) -> float:
    """`lengths` count windows."""
    return float(np.clip(UPDATES / steps_per_epoch(lengths, batch_size), LEAST_EPOCHS, MOST_EPOCHS))


def first_rate(cell: Any, batch_size: int) -> float | None:
    """A rate that is to fall may start above the layer's own. None leaves it to the layer."""
    entry = cells.NAMES.get(cell, cell)
    rate = FIRST_RATES.get(getattr(entry, "kernel", ""))
    return rate and rate * min(1, batch_size / 32) ** 0.5


def new_scaler(cell: Any, channels: int) -> Scaler:
    spiking = isinstance(cells.NAMES.get(cell, cell), cells.LIF)
    return Scaler(channels, SPIKING_POWER if spiking else 1.0, keep_silence=reads_spikes(cell))


def layers(cell: Any, count: int, longest: int) -> dict[str, Any]:
    """OnlineRNN's arguments for `count` layers. A cell given by name gets a memory of the `longest` sequence."""
    entry = cells.NAMES.get(cell) if isinstance(cell, str) else None
    if hasattr(entry, "memory"):
        cell = replace(entry, memory=max(2, longest))  # type: ignore[type-var]
    if isinstance(cell, cells.LRU):  # it is linear, so the layers are dense ones on top of it
        return {"cell": [cell, *[cells.Tanh(recurrent=False)] * count], "num_layers": count + 1}
    return {"cell": cell, "num_layers": count}
