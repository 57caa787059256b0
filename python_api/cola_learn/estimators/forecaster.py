"""Forecasts a stream one step ahead while learning from it."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

import cola_kernels as ck
from cola_kernels.cpu.runtime import extension
from cola_kernels.spec.checks import check_size
from cola_learn.estimators.common import check_range, column_names, in_order, numbers, seeded

MOST_LAGS = 1000
BLOCK_VALUES = 2**13  # steps times channels in one call: hides Python's share, and stays in the cache


class Forecaster(BaseEstimator):
    """An OnlineRNN that predicts each channel's next change, in units of that channel's running scale.

    A net needs a few thousand steps to learn, so each forecast blends it with three autoregressions and with no
    change, by their recent errors. NaN is a gap. Memory does not grow with the stream.

    hidden_size: the net's units.
    lags: how many past changes the longest autoregression reads; make it at least a season. 0 turns all off.
    lr: the net's first rate. It falls as 1 / sqrt(1 + t / 300) to an eighth of that.
    """

    _y_names: list[Any] | None
    _x_names: list[Any] | None

    def __init__(self, hidden_size: int = 64, *, lags: int = 54, lr: float = 0.08, random_state: Any = None) -> None:
        self.hidden_size = hidden_size
        self.lags = lags
        self.lr = lr
        self.random_state = random_state

    def fit(self, y: Any, X: Any = None) -> Self:
        """Forgets all that was learnt, then learns from this stream."""
        fresh = type(self)(**self.get_params()).partial_fit(y, X)
        self.__dict__.update(vars(fresh))
        return self

    def partial_fit(self, y: Any, X: Any = None) -> Self:
        """Learns from the stream's next steps: y is [T] or [T, D]. One step may be a number or, later on, [D].

        X, [T] or [T, E], holds outside inputs. X[t] arrives with y[t], and so helps to forecast y[t + 1].
        """
        self.update(y, X)
        return self

    def update(self, y: Any, X: Any = None) -> np.ndarray:
        """As `partial_fit`, and returns each step's forecast from before it was seen, in y's shape.

        Until a channel has had its first value, its forecast is 0.
        """
        fitted = hasattr(self, "net_")
        values = numbers("y", in_order("y", y, self._y_names) if fitted else y)
        samples = _columns("y", values, self.n_outputs_ if fitted else None)
        outputs = samples.shape[1]
        if not outputs:
            raise ValueError("y has no channels, expected at least one")
        if X is not None:
            samples = np.concatenate([samples, self._outside(X, len(samples))], axis=1)
        elif fitted and self.n_features_in_:
            raise ValueError(f"X is None, expected {self.n_features_in_} outside inputs as before; NaN is a gap")
        if not fitted:
            self._start(outputs, samples.shape[1] - outputs)
            self._y_names, self._x_names, self._flat = column_names(y), column_names(X), values.ndim < 2

        block = 1 + BLOCK_VALUES // samples.shape[1]
        if len(samples) <= block:
            return self._learn(samples).reshape(values.shape)
        forecasts = np.empty((len(samples), outputs))
        for start in range(0, len(samples), block):
            forecasts[start : start + block] = self._learn(samples[start : start + block])
        return forecasts.reshape(values.shape)

    def predict(self, horizon: int = 1, X: Any = None) -> np.ndarray:
        """The next steps, [horizon] or [horizon, D], each forecast feeding the next. Changes nothing.

        X, [horizon, E], gives the outside inputs of those steps. Without it they keep their last values.
        """
        if not hasattr(self, "net_"):
            raise NotFittedError("this Forecaster has seen no data; call partial_fit, update or fit first")
        horizon, D = check_size("horizon", horizon), self.n_outputs_
        samples = np.full((horizon, D + self.n_features_in_), np.nan)
        if X is not None:
            samples[:, D:] = self._outside(X, horizon)
        channels, state = self._channels.clone(), self._state
        for sample in samples[:, None]:
            # A step's inputs do not depend on its sample, so a trial on a copy yields them.
            inputs, _, _, drafts = extension.forecast_encode(channels.clone(), self._lags, sample, D, False)
            outputs, state = self.net_(inputs, state)
            sample[:, :D] = extension.forecast_blend(channels, self._lags, drafts, outputs)
            extension.forecast_encode(channels, self._lags, sample, D, False)
        return (samples[:, 0] if self._flat else samples[:, :D]).copy()

    def _outside(self, X: Any, steps: int) -> np.ndarray:
        fitted = hasattr(self, "net_")
        values = numbers("X", in_order("X", X, self._x_names) if fitted else X)
        values = values[None] if steps == 1 and values.ndim == 1 else values
        outside = _columns("X", values, self.n_features_in_ if fitted else None)
        if len(outside) != steps:
            raise ValueError(f"X has {len(outside)} rows, expected {steps}: one for each step")
        return outside

    def _start(self, outputs: int, outside: int) -> None:
        if not 0 <= self.lags <= MOST_LAGS or self.lags != int(self.lags):
            raise ValueError(f"lags is {self.lags}, expected a whole number from 0 to {MOST_LAGS}")
        channels, lags = outputs + outside, int(self.lags)
        with seeded(self.random_state), torch.device("cpu"):
            sizes = channels * extension.forecast_features, self.hidden_size, outputs
            net = ck.OnlineRNN(*sizes, loss="mse", lr=self.lr, gain=0.5, dtype=torch.float32)
            # Stronger inputs and scattered biases give the units different curves from the first step.
            net.weights().xh.mul_(2)
            net.weights().bias.normal_(0, 0.7)
            self._channels = torch.zeros(channels, extension.forecast_state_size(lags), dtype=torch.float64)
        self._state: torch.Tensor | None = None
        self.net_, self.n_outputs_, self.n_features_in_, self._lags = net, outputs, outside, lags

    def _learn(self, samples: np.ndarray) -> np.ndarray:
        inputs, targets, rates, drafts = extension.forecast_encode(
            self._channels, self._lags, samples, self.n_outputs_, True
        )
        lr = self.lr * (rates.item() if len(rates) == 1 else rates.astype(float))
        outputs, _, self._state = self.net_.learn(inputs, targets, self._state, lr=lr)
        return extension.forecast_blend(self._channels, self._lags, drafts, outputs)


def _columns(name: str, values: np.ndarray, width: int | None) -> np.ndarray:
    """[T, width], checked."""
    table = values if values.ndim > 1 else values.reshape(-1, values.size if values.size == width != 0 else 1)
    if table.ndim > 2 or width not in (None, table.shape[1]):
        expected = "[T] or [T, D]" if width is None else f"[T, {width}] as before"
        raise ValueError(f"{name} has shape {list(values.shape)}, expected {expected}")
    check_range(name, values)
    return table
