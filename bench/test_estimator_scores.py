"""Forecaster's errors beside tuned River and reservoirpy, and SequenceClassifier's accuracy. Nothing here is timed."""

import numpy as np
import pytest

from bench import streams
from bench.harness import Table
from bench.peers import forecasters as peers
from cola_learn import Forecaster, SequenceClassifier
from cola_learn.data.mnist import read_mnist
from tests.support import data_folder

SEEDS = range(5)
VARIANTS = {"Forecaster": {}, "lags=0": {"lags": 0}, "lr=0": {"lr": 0}}
PEERS = {
    "River": (peers.river_outputs, peers.RIVER_GRID),
    "reservoirpy": (peers.reservoir_outputs, peers.RESERVOIR_GRID),
}

ACCURACY = Table("SequenceClassifier: test accuracy, the mean of 3 seeds")


def geometric_mean(scores):
    return np.exp(np.log(scores).mean(0))


@pytest.mark.parametrize("group", [streams.reported, streams.tuning], ids=lambda group: group.__name__)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some of the peers' settings diverge
def test_errors(show, group):
    """Peers are tuned on the very samples that are scored: one setting for the group, and one for each stream."""
    columns = {}
    for name, options in VARIANTS.items():
        columns[name] = np.mean(
            [
                [streams.scores(y, Forecaster(random_state=seed, **options).update(y)) for y in group().values()]
                for seed in SEEDS
            ],
            axis=0,
        )
    scaled = [(y, peers.scaled(y)) for y in group().values()]
    for name, (run, grid) in PEERS.items():
        scores = [[streams.scores(y, data.forecasts(run(data, **each))) for y, data in scaled] for each in grid]
        scores = np.nan_to_num(scores, nan=np.inf)
        columns[name] = scores[np.log(scores).sum(axis=(1, 2)).argmin()]
        columns[f"{name}, per stream"] = scores.min(0)

    table = Table(f"RMSE / MAE as shares of those of repeating the last value: {group.__name__} streams")
    for name, scores in columns.items():
        for stream, (rmse, mae) in zip([*group(), "geometric mean"], [*scores, geometric_mean(scores)], strict=True):
            table.notes.setdefault(stream, {})[name] = f"{rmse:.3f} / {mae:.3f}"
    show(table)


def arrays(folder, name):
    with np.load(data_folder(folder) / name) as file:
        return [file[key] for key in ("x_train", "y_train", "x_test", "y_test")]


SETS = {
    "Row-MNIST": lambda: read_mnist(data_folder("mnist")),
    "HAR (rebuilt)": lambda: arrays("har", "har_windows.npz"),
}


@pytest.mark.parametrize("name", SETS)
def test_accuracy(show, name):
    x, y, *test = SETS[name]()
    for column, options in {"defaults": {}, "mu_max=0": {"mu_max": 0}, "window=1": {"window": 1}}.items():
        scores = [SequenceClassifier(random_state=seed, **options).fit(x, y).score(*test) for seed in range(3)]
        ACCURACY.notes.setdefault(name, {})[column] = f"{np.mean(scores):.1%}"
    show(ACCURACY)
