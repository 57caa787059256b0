"""Forecaster's speed beside River and reservoirpy, and where the estimators' time goes."""

import time
from functools import cache

import numpy as np
import pytest

from bench import streams
from bench.harness import Table, on_threads
from bench.peers import forecasters as peers
from cola_kernels.cpu.runtime import extension
from cola_learn import Forecaster, SequenceClassifier

OURS = "cola-kernels"
SPEED = Table("Forecasting: microseconds per sample, on one core")
FIT = Table("Training on defaults: microseconds per update, and the share of the time in compiled code")


@cache
def stream(case):
    return np.resize(streams.tuning()["Santa Fe laser"], 100_000) if "100,000" in case else streams.reported()["CO2"]


@pytest.mark.parametrize("name", [OURS, "reservoirpy", "River"])
@pytest.mark.parametrize("case", ["one block: CO2, from new", "one block of 100,000", "one sample a call"])
def test_forecasting(measure, case, name):
    """The peers' scaling and construction are not timed; ours are, in the blocks."""
    y = stream(case)
    data, network = peers.scaled(y[:1000]), peers.EchoState(**peers.RESERVOIR_GRID[-1])
    single, model = "sample" in case, Forecaster(random_state=0)

    def ours():
        return [model.update(value) for value in y] if single else model.fit(y)

    def reservoir():
        if single:
            return [network.step(*pair) for pair in zip(data.features, data.targets, strict=True)]
        return [network.learn(*pair) for pair in zip(network.states(data), data.targets, strict=True)]

    call = {OURS: ours, "reservoirpy": reservoir, "River": lambda: peers.river_outputs(data, 12, 2, None)}[name]
    with on_threads(1):
        measure(SPEED, case, name, call, per=len(y) if name == OURS else len(data.targets))


def sequences(count, steps, channels, ragged=False, dtype=np.float64):
    rng = np.random.default_rng(0)
    X = (50 * rng.random((count, steps, channels), np.float32)).astype(dtype)
    return [each[: rng.integers(1, steps)] for each in X] if ragged else X, rng.integers(5, size=count)


FITS = {
    "Forecaster, 1,000,000 samples": lambda: (Forecaster(), np.random.default_rng(0).standard_normal(10**6).cumsum()),
    "Forecaster, CO2": lambda: (Forecaster(), streams.reported()["CO2"]),
    "classifier, 40 x 50 x 3": lambda: (SequenceClassifier(), *sequences(40, 50, 3)),
    "classifier, 2,000 ragged x 100 x 6": lambda: (SequenceClassifier(), *sequences(2000, 100, 6, ragged=True)),
    "classifier, 60,000 x 28 x 28 bytes": lambda: (SequenceClassifier(), *sequences(60_000, 28, 28, dtype=np.uint8)),
    "classifier, 1,000,000 x 8 x 2": lambda: (SequenceClassifier(), *sequences(10**6, 8, 2)),
}


@pytest.mark.parametrize("case", FITS)
def test_share_in_the_kernel(show, monkeypatch, case):
    model, *data = FITS[case]()
    spent = {}

    def timed(name, function):
        def call(*arguments):
            start = time.perf_counter()
            result = function(*arguments)
            spent[name] = spent.get(name, 0) + time.perf_counter() - start
            return result

        return call

    model.fit(*(each[:40] for each in data))  # warms up
    for name in ("run_online", "forecast_encode", "forecast_blend"):
        monkeypatch.setattr(extension, name, timed(name, getattr(extension, name)))
    start = time.perf_counter()
    model.fit(*data)
    seconds = time.perf_counter() - start
    FIT.add(case, OURS, 1e6 * seconds / getattr(model, "n_updates_", len(data[0])))
    FIT.notes[case] = {
        "seconds": f"{seconds:.2g}",
        "in the net's kernel": f"{spent['run_online'] / seconds:.0%}",
        "in all kernels": f"{sum(spent.values()) / seconds:.0%}",
    }
    show(FIT)
