"""The forecaster's steps in C++. `reference.forecast` has the same two functions."""

import numpy as np

from cola_kernels.cpu.runtime import extension
from cola_kernels.spec.forecast import State


def update(state: State, samples: np.ndarray, net_rate: float) -> np.ndarray:
    """Forecasts each row of `samples`, [T, channels], then learns it. Returns the forecasts, [T, outputs]."""
    seen = state.seen
    state.seen += len(samples)  # before the call, since Ctrl-C is raised as it returns
    return extension.forecast_update(state.buffer, state.sizes, seen, samples, net_rate)


def predict(state: State, steps: int, outside: np.ndarray | None, growth: np.ndarray | None) -> np.ndarray:
    """The next steps, [steps, outputs]. Beyond the rehearsed ones it needs `growth`, [outputs, level models, steps]."""
    return extension.forecast_predict(state.buffer, state.sizes, state.seen, steps, outside, growth)
