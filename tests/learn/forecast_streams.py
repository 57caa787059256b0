"""Made streams and scores for the forecaster's tests."""

import numpy as np

from cola_learn import Forecaster

NOISE = 0.05


def wave(steps, period=20.0, seed=0):
    return np.sin(2 * np.pi * np.arange(steps) / period) + NOISE * np.random.default_rng(seed).standard_normal(steps)


def messy(steps=3000):
    y = wave(steps) + np.arange(steps) / 100
    y[:3] = y[100:105] = y[400:500] = np.nan
    y[200], y[700:800] = 1e6, 3
    return y


def forecasts(y, X=None, **options):
    return Forecaster(random_state=0, **options).update(y, X)


def skill(y, predicted, last=500):
    """RMSE over that of repeating the last value."""
    return np.sqrt(np.nanmean((y - predicted)[-last:] ** 2) / np.nanmean(np.diff(y, axis=0)[-last:] ** 2))
