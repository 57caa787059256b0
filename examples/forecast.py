"""Forecasts a sensor with a daily cycle, a trend, a gap and a glitch, learning as the samples arrive."""

import numpy as np

from cola_learn import Forecaster

hours = np.arange(24 * 200)
truth = 500 + 0.02 * hours + 30 * np.sin(2 * np.pi * hours / 24) ** 3
readings = truth + np.random.default_rng(0).normal(0, 1, len(hours))
readings[1000:1050] = np.nan
readings[2000] = -9999

model = Forecaster(random_state=0).partial_fit(readings[:-500])  # the history, in one call
forecasts = np.array([model.update(value) for value in readings[-500:]])  # then live; each was made before its value

error = np.abs(forecasts - readings[-500:]).mean()
naive = np.abs(np.diff(readings[-501:])).mean()
print(f"mean error {error:.2f}; repeating the last value gives {naive:.2f}")
low, high = model.predict_interval(24, level=0.9)
print(f"this time tomorrow: {model.predict(24)[-1]:.1f}, and nine times in ten from {low[-1]:.1f} to {high[-1]:.1f}")
