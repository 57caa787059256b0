"""A scikit-learn classifier on `ck.slp.Network`."""

import copy
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cola_kernels import checkpoint, migrations
from cola_kernels.slp import Network, preset
from cola_kernels.slp.matrices import to_numpy
from cola_learn.estimators.common import known_classes

SAMPLES, LEAST_EPOCHS, MOST_EPOCHS = 300_000, 1, 200
# The STDP engines' outputs aim at a rate near 1 for the right class and 0 for the others; this makes them logits.
_LOGITS_PER_RATE = 10
SCALING_SAMPLES = 2000  # the features' ranges are taken from about this many
_FIXED = ("hidden_size", "engine", "density", "dtype")
_BLOCK = 256  # samples that are scaled at a time
CLIPPED = 0.005  # the share of a feature's values that may lie beyond each end of its range


@checkpoint.register
class SLPClassifier(ClassifierMixin, BaseEstimator):
    """A spiking network that learns with self-lateral propagation. X is [N, features], of any scale.

    Each feature's range, `low_` to `high_`, becomes spike rates from 0 to 1. Values beyond it are clipped.

    hidden_size: one size, or for the gradient engine, one for each hidden layer.
    engine: "spiking", "rate" or "gradient".
    form: "share", "copy", "gain", or None for no SLP. `sides` and `strength` are those of `ck.slp.preset`.
    epochs: passes over the data in `fit`. None takes about 300,000 samples, within 1 to 200 passes.
    options: further arguments of `ck.slp.Network`, such as {"refractory": 1}.
    """

    __module__ = "cola_learn"  # the name in a pickle

    def __init__(
        self,
        hidden_size: int | Sequence[int] = 500,
        *,
        engine: str = "spiking",
        form: str | None = "share",
        sides: str = "both",
        strength: float = 0.1,
        fraction: float = 0.2,
        epochs: int | None = None,
        lr: float | Sequence[float] | None = None,
        options: dict[str, Any] | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_size = hidden_size
        self.engine = engine
        self.form = form
        self.sides = sides
        self.strength = strength
        self.fraction = fraction
        self.epochs = epochs
        self.lr = lr
        self.options = options
        self.random_state = random_state
        self._lock = threading.RLock()  # calls from several threads take turns

    def fit(self, X: Any, y: Any) -> Self:
        """Trains a new net. A call that raises leaves the estimator as it was."""
        fresh = type(self)(**self.get_params())
        X, labels = fresh._take(X, y, None)
        epochs = int(np.clip(SAMPLES // len(X), LEAST_EPOCHS, MOST_EPOCHS)) if self.epochs is None else self.epochs
        fresh.net_.fit(X, labels, epochs)
        with self._lock:
            self.__dict__.pop("feature_names_in_", None)
            self.__dict__.update(fresh.state_dict(), _ranges_are_fixed=True)
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """One pass, at half the first learning rates. The first call needs `classes` if its y lacks some."""
        with self._lock:
            other = type(self)(**self.get_params())
            other.load_state_dict(self.state_dict())
            X, labels = other._take(X, y, classes)
            order = np.random.default_rng(int(other.net_.seen)).permutation(len(X))
            other.net_.learn(X, labels, order=order, lr_scale=0.5)
            other._ranges_are_fixed |= int(other.net_.seen) >= SCALING_SAMPLES
            self.__dict__.update(other.state_dict())
        return self

    def predict(self, X: Any) -> np.ndarray:
        with self._lock:
            best = self._scores(X).argmax(1).numpy()
            return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes], in the order of `classes_`. They rank the classes well, but are not calibrated."""
        with self._lock:
            scores = self._scores(X).double()
            return (scores if self.net_.engine == "gradient" else _LOGITS_PER_RATE * scores).softmax(1).numpy()

    def _scores(self, X: Any) -> torch.Tensor:
        check_is_fitted(self, "net_")
        return self.net_(self._rates(validate_data(self, self._table(X), reset=False)))

    def _table(self, X: Any) -> Any:
        """With its columns in the order of the first table, and NaN for masked values."""
        if hasattr(self, "feature_names_in_") and set(getattr(X, "columns", ())) == set(self.feature_names_in_):
            return X[list(self.feature_names_in_)]
        return to_numpy(X) if isinstance(X, np.ma.MaskedArray | torch.Tensor) else X

    def _take(self, X: Any, y: Any, classes: Any) -> tuple[np.ndarray, np.ndarray]:
        """Checks training data, and returns its rates and class ids. The first also decides the net's sizes."""
        fitted = hasattr(self, "net_")
        if np.ma.is_masked(y):
            raise ValueError("y has masked values, expected a label for each sample; leave those samples out")
        X, y = validate_data(self, self._table(X), y, reset=not fitted)
        check_classification_targets(y)
        self.classes_: np.ndarray = known_classes(y, classes, self.classes_ if fitted else None)
        if fitted:
            self._follow_settings()
        else:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            sizes = [X.shape[1], *np.ravel(self.hidden_size), len(self.classes_)]
            options: dict[str, Any] = {"seed": seed} | self._net_options()
            self.net_: Network = Network(sizes, **options)
            self._built_with = self._settings()
            self.low_, self.high_ = _ranges(X)
            self._ranges_are_fixed = False
        if fitted and not self._ranges_are_fixed:
            low, high = _ranges(X)
            self.low_, self.high_ = np.minimum(self.low_, low), np.maximum(self.high_, high)
        return self._rates(X), np.searchsorted(self.classes_, y)

    def _net_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("engine", "form", "fraction", "lr")}
        return options | {"strengths": preset(self.sides, self.strength)} | (self.options or {})

    def _settings(self) -> dict[str, Any]:
        """All that decides the net, as values that can be compared."""
        return {
            name: np.asarray(value).tolist()
            for name, value in (self._net_options() | {"hidden_size": self.hidden_size}).items()
        }

    def _follow_settings(self) -> None:
        """What `set_params` changed since the last call takes effect, or is refused."""
        now = self._settings()
        changed = {
            name: now.get(name) for name in now | self._built_with if now.get(name) != self._built_with.get(name)
        }
        if fixed := [name for name in changed if name in _FIXED]:
            raise ValueError(f"{fixed[0]} changed after the net was built, which partial_fit cannot follow; call fit")
        if changed:
            self.net_ = copy.deepcopy(self.net_)
            for name, value in changed.items():
                setattr(self.net_, name, value)
            self._built_with = now

    def _rates(self, X: np.ndarray) -> np.ndarray:
        """A feature that has never varied gives no spikes."""
        span = self.high_ - self.low_
        scale, rates = 1 / np.where(span > 0, span, np.inf), np.empty(X.shape, np.float32)
        for first in range(0, len(X), _BLOCK):
            rates[first : first + _BLOCK] = ((X[first : first + _BLOCK] - self.low_) * scale).clip(0, 1)
        return rates

    def config(self) -> dict[str, Any]:
        """The constructor's arguments. A RandomState becomes a seed, without being moved on."""
        config = self.get_params()
        if isinstance(self.random_state, np.random.RandomState):
            config["random_state"] = int(copy.deepcopy(self.random_state).randint(2**31 - 1))
        return config

    def state_dict(self) -> dict[str, Any]:
        """All that was fitted."""
        with self._lock:
            left_out = {*self.get_params(deep=False), "_lock"}
            return {name: value for name, value in vars(self).items() if name not in left_out}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __getstate__(self) -> dict[str, Any]:
        return self.get_params(deep=False) | self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())
        migrations.upgrade_slp_classifier(self)


def _ranges(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's low and high end. The values at the low end do not count for the high one, as they may be most."""
    sample = np.sort(X[:: 1 + len(X) // SCALING_SAMPLES], axis=0).astype(np.float64)
    low = sample[int(CLIPPED * len(sample))]
    clipped = (CLIPPED * (sample > low).sum(0)).astype(int)
    return low, sample[len(sample) - 1 - clipped, np.arange(X.shape[1])]
