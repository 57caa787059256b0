"""River and reservoirpy as one-step forecasters, and a direct ridge for many steps.

Each forecast is made before its sample is learnt. The first two get the treatment that helps Forecaster most: they
predict the difference over its running RMS.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from reservoirpy import mat_gen
from reservoirpy.nodes import RLS, Reservoir
from river import linear_model, optim, time_series

RIVER_GRID = [
    {"p": p, "q": q, "lr": lr}
    for (p, q), lr in product([(2, 0), (2, 2), (12, 0), (12, 2), (26, 0), (53, 0)], [0.003, 0.01, 0.03, None])
]
RESERVOIR_GRID = [
    {"sr": sr, "leak": leak, "input_scaling": scaling, "alpha": alpha, "forgetting": forgetting}
    for sr, leak, scaling, (alpha, forgetting) in product(
        [0.6, 0.95], [0.5, 1.0], [0.1, 0.5], [(0.1, 1.0), (1.0, 1.0), (10.0, 1.0), (1.0, 0.998), (10.0, 0.998)]
    )
]


class Scaled(NamedTuple):
    """A stream without its gaps. Row t of all but `targets` is known before sample t."""

    features: np.ndarray  # [T, 2]: the level and the last difference
    targets: np.ndarray  # [T, 1]
    base: np.ndarray
    scale: np.ndarray
    known: np.ndarray  # where these samples lie in the stream

    def forecasts(self, outputs: np.ndarray) -> np.ndarray:
        forecasts = np.full(len(self.known), np.nan)
        forecasts[self.known] = self.base + self.scale * outputs
        return forecasts


def scaled(stream: np.ndarray) -> Scaled:
    y = pd.Series(stream).dropna()
    change, window = y.diff(), y.ewm(alpha=0.002)
    scale = (change**2).ewm(alpha=0.01).mean() ** 0.5
    features = pd.concat([(y - window.mean()) / window.std(), change / scale], axis=1).shift().clip(-5, 5)
    parts = features, (change / scale.shift()).clip(-3, 3).to_frame(), y.shift(), scale.shift()
    return Scaled(*(part.fillna(0).to_numpy() for part in parts), ~np.isnan(stream))


def river_outputs(data: Scaled, p: int, q: int, lr: float | None) -> np.ndarray:
    """SNARIMAX, fitted by SGD or, without `lr`, by River's exact Bayesian regression."""
    regressor = linear_model.LinearRegression(optim.SGD(lr)) if lr else linear_model.BayesianLinearRegression(alpha=10)
    model, outputs = time_series.SNARIMAX(p, 0, q, regressor=regressor), []
    for level, target in zip(data.features[:, 0].tolist(), data.targets[:, 0].tolist(), strict=True):
        x = {"level": level, "one": 1.0}
        outputs.append(model.forecast(1, [x])[0])
        model.learn_one(target, x)
    return np.array(outputs)


class EchoState:
    """100 fixed units, and a readout of them and the inputs that learns by recursive least squares."""

    def __init__(self, sr: float, leak: float, input_scaling: float, **readout: Any) -> None:
        dense = {"input_connectivity": 1.0, "rc_connectivity": 1.0}  # faster than sparse at this size
        bias = mat_gen.uniform(low=-0.5, high=0.5)
        self.reservoir = Reservoir(100, leak, sr, input_scaling, Win=mat_gen.normal, bias=bias, seed=0, **dense)
        self.readout = RLS(output_dim=1, **readout)

    def learn(self, state: np.ndarray, target: np.ndarray) -> float:
        output = self.readout.step(state)[0]  # partial_fit's own result has already seen the target
        self.readout.partial_fit(state[None], target[None])
        return output

    def step(self, features: np.ndarray, target: np.ndarray) -> float:
        return self.learn(np.concatenate([self.reservoir.step(features), features]), target)

    def states(self, data: Scaled) -> np.ndarray:
        return np.hstack([self.reservoir.run(data.features), data.features])


def reservoir_outputs(data: Scaled, **settings: float) -> np.ndarray:
    network = EchoState(**settings)
    return np.array([network.learn(*pair) for pair in zip(network.states(data), data.targets, strict=True)])


def direct_ridge(y: np.ndarray, start: int, lags: int, horizon: int, refit: int = 168) -> np.ndarray:
    """[origins, horizon] from each origin after `start`: one output per step, on mean-centred lags, with penalty 1."""
    windows = np.lib.stride_tricks.sliding_window_view(y - y[0], lags + horizon)
    gram, total, count, forecasts = 0, 0, 0, []
    for origin in range(start, len(y) - horizon, refit):
        new = windows[count : origin - lags - horizon + 1]
        gram, total, count = gram + new.T @ new, total + new.sum(axis=0), count + len(new)
        mean = y[:origin].mean() - y[0]
        centred = gram - mean * (total + total[:, None]) + count * mean**2
        weights = np.linalg.solve(centred[:lags, :lags] + np.eye(lags), centred[:lags, lags:])
        forecasts.append((windows[origin - lags : origin - lags + refit, :lags] - mean) @ weights + mean + y[0])
    return np.concatenate(forecasts)
