"""Forecaster's speed beside River and reservoirpy."""

import numpy as np
import pytest

from bench import streams
from bench.harness import Table, on_threads
from bench.peers import forecasters as peers
from cola_learn import Forecaster

OURS = "cola-kernels"
SPEED = Table("Forecasting and learning: microseconds per sample, on one core")
CALLS = Table("Forecasting 48 steps: microseconds per call, on one core")
SCALING = Table("Learning random walks in one block: microseconds per sample and channel, on one core")
CASES = {
    "one block: CO2, from new": ("CO2", None),
    "one block: 100,000 of the laser": ("Santa Fe laser", 100_000),
    "one sample a call: CO2, from new": ("CO2", None),
    "one sample a call: CO2 again and again": ("CO2", None),
    "one sample a call: 20,000 of the laser": ("Santa Fe laser", 20_000),
}


@pytest.mark.parametrize("name", [OURS, "reservoirpy", "River"])
@pytest.mark.parametrize("case", CASES)
def test_learning(measure, case, name):
    """The peers' scaling and construction are not timed; ours are, with every refit."""
    stream, steps = CASES[case]
    y = streams.one_step()[stream]
    y, single = np.resize(y, steps or len(y)), "sample" in case
    data, network = peers.scaled(y[:1000]), peers.EchoState(**peers.RESERVOIR_GRID[-1])

    seasoned = Forecaster(random_state=0)

    def ours():
        model = seasoned if "again" in case else Forecaster(random_state=0)
        return [model.update(value) for value in y] if single else model.fit(y)

    def reservoir():
        if single:
            return [network.step(*pair) for pair in zip(data.features, data.targets, strict=True)]
        return [network.learn(*pair) for pair in zip(network.states(data), data.targets, strict=True)]

    call = {OURS: ours, "reservoirpy": reservoir, "River": lambda: peers.river_outputs(data, 12, 2, None)}[name]
    with on_threads(1):
        measure(SPEED, case, name, call, per=len(y) if name == OURS else len(data.targets))


@pytest.mark.parametrize("method", ["predict", "predict_interval"])
def test_predicting(measure, method):
    call = getattr(Forecaster(random_state=0).fit(streams.one_step()["Santa Fe laser"]), method)
    with on_threads(1):
        measure(CALLS, method, OURS, lambda: call(48))


@pytest.mark.parametrize("shape", [(20_000, 1), (200_000, 1), (5000, 7), (5000, 70)], ids=str)
def test_scaling(measure, shape):
    y = np.random.default_rng(0).standard_normal(shape).cumsum(axis=0)
    with on_threads(1):
        measure(SCALING, f"{shape[0]:,} x {shape[1]}", OURS, lambda: Forecaster(random_state=0).fit(y), per=y.size)
