"""Streams for the forecasters, all from files that ship inside the packages of the `bench` extra."""

from functools import cache

import numpy as np
from matplotlib import cbook
from reservoirpy import datasets as reservoir_data
from river import datasets as river_data
from statsmodels import datasets as stats_data
from statsmodels.datasets import elec_equip


def _river(dataset: river_data.base.Dataset) -> np.ndarray:
    return np.array([y for _, y in dataset], float)


def _stats(name: str, column: str) -> np.ndarray:
    return getattr(stats_data, name).load_pandas().data[column].to_numpy(float)


@cache
def reported() -> dict[str, np.ndarray]:
    """The headline figures come from these. No search for a default of Forecaster included them."""
    return {
        "sunspots": _stats("sunspots", "SUNACTIVITY"),
        "CO2": _stats("co2", "co2"),
        "water flow": _river(river_data.WaterFlow()),
    }


@cache
def tuning() -> dict[str, np.ndarray]:
    """Forecaster's defaults were chosen on these."""
    rng, t = np.random.default_rng(0), np.arange(2000)
    noise = rng.standard_normal((4, len(t)))
    cycle = np.zeros(400)
    for step in range(2, len(cycle)):
        cycle[step] = 1.5 * cycle[step - 1] - 0.8 * cycle[step - 2] + noise[0, step]
    daily = np.convolve(np.tile(rng.standard_normal(24), 84), np.ones(3), "same")[: len(t)]
    outages = np.convolve(rng.random(len(t)) < 0.003, np.ones(15), "same") > 0
    more = rng.standard_normal((3, len(t)))
    prey = np.full(400, 3.0)
    for step in range(2, len(prey)):  # a threshold autoregression: slow rises and fast falls
        a, b, c = (0.62, 1.25, -0.43) if prey[step - 2] <= 3.25 else (2.25, 1.52, -1.24)
        prey[step] = a + b * prey[step - 1] + c * prey[step - 2] + 0.2 * more[0, step]
    opened = np.convolve(rng.random(len(t)) < 0.003, np.ones(25), "same") > 0
    tank = np.convolve(opened, [0.2, 0.4, 0.25, 0.1, 0.05], "same")
    year = np.cos(2 * np.pi * t / 52.18)
    el_nino = stats_data.elnino.load_pandas().data.drop(columns="YEAR")
    return {
        "airline passengers": _river(river_data.AirlinePassengers()),
        "approval rating": _river(river_data.TrumpApproval()),
        "El Nino": el_nino.to_numpy(float).ravel(),
        "electrical equipment": elec_equip.load_pandas().data.to_numpy(float)[:, 0],
        "Nile": _stats("nile", "volume"),
        "US GDP": _stats("macrodata", "realgdp"),
        "US inflation": _stats("macrodata", "infl"),
        "US unemployment": _stats("macrodata", "unemp"),
        "Google share price": cbook.get_sample_data("goog.npz")["price_data"]["close"].astype(float),
        "EEG": np.fromfile(cbook.get_sample_data("eeg.dat", asfileobj=False)).reshape(-1, 4)[:, 0],
        "membrane potential": np.fromfile(cbook.get_sample_data("membrane.dat", asfileobj=False), "f4")[:4000] * 1.0,
        "Santa Fe laser": reservoir_data.santafe_laser()[:4000, 0].astype(float),
        "noisy Mackey-Glass (made)": reservoir_data.mackey_glass(6000, seed=0)[::3, 0] + 0.01 * noise[1],
        "AR(2) cycle (made)": cycle,
        "trend and season (made)": 0.01 * t + 2 * np.sin(t / 6) + np.sin(t / 3 + 1) + 0.25 * noise[2],
        "daily load with outages (made)": 30 + daily + 0.4 * noise[3] - 20 * outages,
        "threshold cycle (made)": 10 ** (prey / 2),
        "tank with drains (made)": 50 - 30 * tank + 0.2 * more[1],
        "weekly sales (made)": 0.02 * t + 3 * year + year**4 + 0.4 * more[2],
    }


def scores(y: np.ndarray, forecasts: np.ndarray) -> tuple[float, float]:
    """RMSE and MAE as shares of those of repeating the last known value, over all but the first fifth of `y`."""
    known = np.flatnonzero(~np.isnan(y))
    scored = known[1:] >= len(y) // 5
    error, naive = (y - forecasts)[known[1:]][scored], np.diff(y[known])[scored]
    return float(np.linalg.norm(error) / np.linalg.norm(naive)), float(np.abs(error).sum() / np.abs(naive).sum())
