"""Forecaster's errors beside a direct ridge, the seasonal naive forecast, River and reservoirpy. Nothing is timed."""

import numpy as np
import pytest

from bench import streams
from bench.harness import Table
from bench.peers import forecasters as peers
from cola_learn import Forecaster

HORIZONS = np.array([1, 24, 48])
VARIANTS = {"Forecaster": {}, "lags=0": {"lags": 0}, "lr=0": {"lr": 0}}
PEERS = {
    "River": (peers.river_outputs, peers.RIVER_GRID),
    "reservoirpy": (peers.reservoir_outputs, peers.RESERVOIR_GRID),
}


def geometric_mean(scores):
    return np.exp(np.log(scores).mean(0))


def joined(values, form=".3f"):
    return " / ".join(format(value, form) for value in values)


def rolling(y, start, **options):
    """The forecasts, lows and highs from each origin after `start`, each [origins, horizons]."""
    model, rows = Forecaster(random_state=0, **options).fit(y[:start]), []
    for value in y[start : -HORIZONS[-1]]:
        rows.append([model.predict(HORIZONS[-1]), *model.predict_interval(HORIZONS[-1])])
        model.update(value)
    return np.swapaxes(rows, 0, 1)[..., HORIZONS - 1]


@pytest.mark.parametrize("group", [streams.tuning, streams.held_out], ids=lambda group: group.__name__)
def test_many_steps(show, group):
    """Every step in the last 30% of a stream is an origin."""
    table = Table(
        f"MAE as a share of the peer's, and coverage of 90% intervals, at 1 / 24 / 48 steps: {group.__name__}"
    )
    to_ridge = []
    for name, (y, lags, season) in group().items():
        start = int(0.7 * len(y))
        targets = np.arange(start, len(y) - HORIZONS[-1])[:, None] + HORIZONS - 1
        forecasts, low, high = rolling(y, start)
        truth, error = y[targets], np.abs(forecasts - y[targets]).mean(0)
        ridge = peers.direct_ridge(y, start, lags, HORIZONS[-1])[: len(truth), HORIZONS - 1]
        to_ridge.append(error / np.abs(ridge - truth).mean(0))
        covered = ((low <= truth) & (truth <= high)).mean(0)
        table.notes[name] = {"ridge": joined(to_ridge[-1]), "coverage": joined(covered, ".1%")}
        if season:
            naive = y[targets - season * -(-HORIZONS // season)]
            table.notes[name]["seasonal naive"] = joined(error / np.abs(naive - truth).mean(0))
    table.notes["geometric mean"] = {"ridge": joined(geometric_mean(to_ridge))}
    show(table)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some of the peers' settings diverge
def test_one_step(show):
    """Ours are means of 5 seeds. Peers are tuned on the very samples that are scored: for all streams, and for each."""
    group, columns = streams.one_step(), {}
    for name, options in VARIANTS.items():
        models = [Forecaster(random_state=seed, **options) for seed in range(5)]
        runs = [[streams.scores(y, model.fit(y[:0]).update(y)) for y in group.values()] for model in models]
        columns[name] = np.mean(runs, axis=0)
    scaled = [(y, peers.scaled(y)) for y in group.values()]
    for name, (run, grid) in PEERS.items():
        scores = [[streams.scores(y, data.forecasts(run(data, **each))) for y, data in scaled] for each in grid]
        scores = np.nan_to_num(scores, nan=np.inf)
        columns[name] = scores[np.log(scores).sum(axis=(1, 2)).argmin()]
        columns[f"{name}, per stream"] = scores.min(0)

    table = Table("RMSE / MAE one step ahead, as shares of those of repeating the last value")
    nonlinear = np.isin(list(group), streams.NONLINEAR)
    for name, scores in columns.items():
        rows = dict(zip(group, scores, strict=True))
        rows |= {"geometric mean": geometric_mean(scores), "of the nonlinear ones": geometric_mean(scores[nonlinear])}
        for stream, row in rows.items():
            table.notes.setdefault(stream, {})[name] = joined(row)
    show(table)
