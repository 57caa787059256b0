"""Forecasts a stream while learning from it."""

import threading
from collections.abc import Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from cola_kernels import checkpoint, migrations
from cola_kernels.cpu import forecast as kernels
from cola_kernels.spec import forecast as spec
from cola_kernels.spec.checks import check_memory, check_number, check_size
from cola_learn.estimators.common import LIMIT
from cola_learn.estimators.forecasting import intervals, level_models, tables
from cola_learn.estimators.forecasting.clock import Clock

DEFAULT_LR = 0.08
MOST_LR = 100
MOST_LAGS = 1000
MOST_HIDDEN = 2048
MOST_CHANNELS = 4096
MOST_HORIZON = 2**18
MOST_FORECASTS = 2**22  # steps times channels in one call of `predict`
BLOCK_WORK = 2**27  # multiplications in one call of the kernel: few enough for Ctrl-C to be prompt

# The deviations of the net's weights. Its state carries the past, so older changes enter more and more faintly.
RECURRENT_GAIN = 0.8
INPUT_DEVIATIONS = (0.28, 0.28, 0.1, 0.07, 0.05, 0.03, 0.02)
BIAS_DEVIATION = 0.6

_NUMBERS = (float, int, np.float32, np.int64)
# The attributes that a pickle holds as a `state_dict`, or not at all.
_RUNNING = ("_state", "_clock", "_next_refit", "_flat", "_built_with", "_sample", "_lock")


@checkpoint.register
class Forecaster(BaseEstimator):
    """Blends a recurrent net, autoregressions, the season and outside inputs by their errors at each horizon.

    NaN is a gap. Memory does not grow with the stream. docs/forecaster.md has the details.

    hidden_size: the net's units.
    lags: how many past changes the longest one-step autoregression reads. 0 turns off those and the season.
    lr: how fast the net's readout learns.
    """

    __module__ = "cola_learn"  # the name that pickles hold

    columns_: list[Any] | None
    outside_columns_: list[Any] | None
    _state: spec.State | None = None
    _clock: Clock
    _sample: np.ndarray
    _lock: Any

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        model = super().__new__(cls)
        model._lock = threading.Lock()
        return model

    def __init__(
        self, hidden_size: int = 96, *, lags: int = 54, lr: float = DEFAULT_LR, random_state: Any = None
    ) -> None:
        self.hidden_size = hidden_size
        self.lags = lags
        self.lr = lr
        self.random_state = random_state

    def fit(self, y: Any, X: Any = None) -> Self:
        """Forgets all that was learnt, then learns from this stream."""
        fresh = type(self)(**self.get_params(deep=False)).partial_fit(y, X)
        with self._lock:
            self.__dict__.update(vars(fresh) | {"_lock": self._lock})
        return self

    def partial_fit(self, y: Any, X: Any = None) -> Self:
        """Learns from the stream's next steps: y is [T] or [T, D]. One step may be a number or, later on, [D].

        X, [T] or [T, E], holds outside inputs. X[t] arrives with y[t], and so helps to forecast y[t + 1].
        """
        self.update(y, X)
        return self

    def update(self, y: Any, X: Any = None) -> np.ndarray:
        """As `partial_fit`, and returns each step's forecast from before it was seen, in y's shape and column order.

        Until a channel has had its first value, its forecast is 0.
        """
        with self._lock:
            state = self._state
            if (
                state
                and X is None
                and isinstance(y, _NUMBERS)
                and state.sizes.channels == 1
                and not abs(float(y)) > LIMIT
            ):
                # One number at a time is the usual way on a live stream, and reading it would cost more than learning.
                net_rate = self._check_settings()
                self._clock = self._clock.skipped(1)
                self._sample[0, 0] = y
                return self._learn(state, self._sample, net_rate)[0, 0, ...]
            return self._update(y, X)

    def predict(self, horizon: int = 1, X: Any = None) -> np.ndarray:
        """The next steps, [horizon] or [horizon, D] in the order of `columns_`. Changes nothing.

        X, [horizon, E], gives the outside inputs of those steps, if they are known.
        """
        with self._lock:
            return self._shaped(kernels.predict(*self._ahead(horizon, X)))

    def predict_interval(self, horizon: int = 1, X: Any = None, *, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Bounds below and above `predict`'s forecasts, between which the share `level` of the samples should fall."""
        if not 0 < level < 1:
            raise ValueError(f"level is {level}, expected a share between 0 and 1, such as 0.9")
        with self._lock:
            state, steps, outside, growth = self._ahead(horizon, X)
            forecasts = kernels.predict(state, steps, outside, growth)
            widths = intervals.half_widths(state, steps, level, X is None and state.sizes.outside > 0, growth)
            floor = np.where(state.live["channels"]["nonnegative"][: state.sizes.outputs], 0, -np.inf)
            return self._shaped(np.maximum(forecasts - widths, floor)), self._shaped(forecasts + widths)

    def config(self) -> dict[str, Any]:
        """The constructor's arguments. A generator has done its work once the net is drawn, and is left out."""
        seed = self.random_state if isinstance(self.random_state, Integral) else None
        return self.get_params(deep=False) | {"random_state": seed}

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that was learnt, as plain values and arrays."""
        with self._lock:
            if self._state is None:
                return {}
            return {
                **self._state.saved(),
                "next_refit": self._next_refit,
                "clock": self._clock._asdict(),
                "columns": self.columns_,
                "outside_columns": self.outside_columns_,
                "flat": self._flat,
            }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved:
            with self._lock:
                self._begin(spec.State.restored(saved), saved["columns"], saved["outside_columns"], saved["flat"])
                self._next_refit, self._clock = saved["next_refit"], Clock(**saved["clock"])

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name not in _RUNNING}
        return attributes | {"_learnt": self.state_dict()}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        attributes = dict(pickled) if "_learnt" in pickled else migrations.upgrade_forecaster(pickled)
        self._lock = threading.Lock()
        learnt = attributes.pop("_learnt")
        self.__dict__.update(attributes)
        self.load_state_dict(learnt)

    def _update(self, y: Any, X: Any) -> np.ndarray:
        """Nothing changes until every check has passed."""
        state = self._state
        given = tables.read("y", y, self.n_outputs_, self.columns_) if state else tables.read("y", y, None, None)
        samples, times, outside = given.values, given.times, None
        if X is not None:
            outside = self._read_outside(X, len(samples))
            samples = np.concatenate([samples, outside.values], axis=1, dtype=float)
            if times is not None and outside.times is not None and not times.equals(outside.times):
                raise ValueError("y and X have different times, expected the same in each row")
            times = outside.times if times is None else times
        elif state and state.sizes.outside:
            raise ValueError(f"X is None, expected {state.sizes.outside} outside inputs as before; NaN is a gap")
        clock = self._clock if state else Clock()
        steps, clock = (None, clock.skipped(len(samples))) if times is None else clock.place("y", times)

        if state is None:
            state = self._new_state(samples.shape[1], given.values.shape[1])
            flat = len(given.shape) < 2 and given.names is None
            self._begin(state, given.names, outside.names if outside else None, flat)
        net_rate = self._check_settings()
        self._clock = clock
        if len(samples) == 1 and steps is None:
            return given.as_given(self._learn(state, samples, net_rate))

        forecasts = np.empty(given.values.shape)
        for rows, block, places in self._blocks(state, samples, steps):
            forecasts[rows] = self._learn(state, block, net_rate)[places]
        return given.as_given(forecasts)

    def _blocks(
        self, state: spec.State, samples: np.ndarray, steps: np.ndarray | None
    ) -> Iterator[tuple[slice, np.ndarray, Any]]:
        """Yields some rows, the block of steps that holds them, and their places in it. A refit ends a block."""
        sizes = state.sizes
        longest = 1 + BLOCK_WORK // (sizes.channels * (sizes.hidden**2 + sizes.lags**2 + 10_000))
        start, end = 0, len(samples) if steps is None else steps[-1] + 1
        while start < end:
            stop = min(end, start + longest, start + max(1, self._next_refit - state.seen))
            if steps is None:
                yield slice(start, stop), samples[start:stop], slice(None)
            else:
                rows = slice(*np.searchsorted(steps, [start, stop]))
                block = np.full((stop - start, sizes.channels), np.nan)
                block[steps[rows] - start] = samples[rows]
                yield rows, block, steps[rows] - start
            start = stop

    def _learn(self, state: spec.State, samples: np.ndarray, net_rate: float) -> np.ndarray:
        forecasts = kernels.update(state, samples, net_rate)
        if state.seen >= self._next_refit:
            level_models.refit(state)
            self._next_refit = level_models.next_refit(state)
        return forecasts

    def _ahead(self, horizon: int, X: Any) -> tuple[spec.State, int, np.ndarray | None, np.ndarray | None]:
        """The kernel's arguments for a prediction."""
        state = self._state
        if state is None:
            raise NotFittedError("this Forecaster has seen no data; call partial_fit, update or fit first")
        self._check_settings()
        future = None
        steps = check_size("horizon", horizon, min(MOST_HORIZON, MOST_FORECASTS // state.sizes.channels))
        if X is not None:
            outside = self._read_outside(X, steps)
            if outside.times is not None and self._clock.place("X", outside.times)[0][-1] != steps - 1:
                raise ValueError(f"X's times skip some steps, expected the {steps} that follow the last sample")
            future = np.ascontiguousarray(outside.values, float)
        return state, steps, future, level_models.far_growth(state, steps) if steps > spec.REHEARSED else None

    def _shaped(self, forecasts: np.ndarray) -> np.ndarray:
        return forecasts[:, 0] if self._flat else forecasts

    def _read_outside(self, X: Any, steps: int) -> tables.Table:
        width, names = (self.n_features_in_, self.outside_columns_) if self._state else (None, None)
        outside = tables.read("X", X, width, names, one_step=steps == 1)
        if len(outside.values) != steps:
            raise ValueError(f"X has {len(outside.values)} rows, expected {steps}: one for each step")
        return outside

    def _check_settings(self) -> float:
        """Returns the weight of a sample in the net's readout."""
        if (self.hidden_size, self.lags, self.random_state) != self._built_with:
            raise ValueError(
                f"hidden_size, lags and random_state are {self.hidden_size, self.lags, self.random_state}, but were "
                f"{self._built_with} when this Forecaster began; call fit to start afresh, or set them back"
            )
        if not 0 <= self.lr <= MOST_LR:
            check_number("lr", self.lr, 0, MOST_LR)
        return self.lr / DEFAULT_LR

    def _new_state(self, channels: int, outputs: int) -> spec.State:
        if not outputs:
            raise ValueError("y has no channels, expected at least one")
        if channels > MOST_CHANNELS:
            raise ValueError(
                f"y and X have {channels} channels, and the limit is {MOST_CHANNELS}; time runs down the rows, [T, D]"
            )
        if not 0 <= self.lags <= MOST_LAGS or self.lags != int(self.lags):
            raise ValueError(f"lags is {self.lags}, expected a whole number from 0 to {MOST_LAGS}")
        check_number("lr", self.lr, 0, MOST_LR)
        hidden = check_size("hidden_size", self.hidden_size, MOST_HIDDEN)
        sizes = spec.Sizes(channels=channels, outputs=outputs, lags=int(self.lags), hidden=hidden)
        check_memory(f"{channels} channels with hidden_size={hidden} and lags={self.lags}", sizes.bytes(), "lower them")
        state = spec.State(sizes)
        inputs = np.tile(INPUT_DEVIATIONS, channels) / np.sqrt(channels)
        deviations = np.concatenate([np.full(hidden, RECURRENT_GAIN / np.sqrt(hidden)), inputs, [BIAS_DEVIATION]])
        draws = check_random_state(self.random_state).standard_normal((len(deviations), hidden))
        state.parts["net"][:, :hidden] = deviations[:, None] * draws
        return state

    def _begin(self, state: spec.State, columns: Any, outside_columns: Any, flat: bool) -> None:
        self.n_outputs_, self.n_features_in_ = state.sizes.outputs, state.sizes.outside
        self.columns_, self.outside_columns_, self._flat = columns, outside_columns, flat
        self._built_with = state.sizes.hidden, state.sizes.lags, self.random_state
        self._next_refit, self._clock = level_models.next_refit(state), Clock()
        self._state, self._sample = state, np.empty((1, 1))
