"""A scikit-learn classifier on `ck.slp.Network`."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cola_kernels.slp import Network, preset
from cola_learn.estimators.common import known_classes

SAMPLES, LEAST_EPOCHS, MOST_EPOCHS = 300_000, 1, 200
# The STDP engines' outputs aim at a rate near 1 for the right class and 0 for the others; this makes them logits.
_LOGITS_PER_RATE = 10


class SLPClassifier(ClassifierMixin, BaseEstimator):
    """A spiking network that learns with self-lateral propagation. X is [N, features], from 0 to 1.

    hidden_size: one size, or for the gradient engine, one for each hidden layer.
    engine: "spiking", "rate" or "gradient".
    form: "share", "copy", "gain", or None for no SLP. `sides` and `strength` are those of `ck.slp.preset`.
    epochs: passes over the data in `fit`. None takes about 300,000 samples, within 1 to 200 passes.
    options: further arguments of `ck.slp.Network`, such as {"refractory": 1}.
    """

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

    def fit(self, X: Any, y: Any) -> Self:
        """Trains a new net. A call that raises leaves the estimator as it was."""
        fresh = type(self)(**self.get_params())
        X, labels = fresh._take(X, y, None)
        epochs = int(np.clip(SAMPLES // len(X), LEAST_EPOCHS, MOST_EPOCHS)) if self.epochs is None else self.epochs
        fresh.net_.fit(X, labels, epochs)
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(vars(fresh))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """One pass, at half the first learning rates. The first call needs `classes` if its y lacks some."""
        model = self if hasattr(self, "net_") else type(self)(**self.get_params())
        X, labels = model._take(X, y, classes)
        order = np.random.default_rng(int(model.net_.seen)).permutation(len(X))
        model.net_.learn(X, labels, order=order, lr_scale=0.5)
        self.__dict__.update(vars(model))
        return self

    def predict(self, X: Any) -> np.ndarray:
        best = self._scores(X).argmax(1).numpy()
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes], in the order of `classes_`. They rank the classes well, but are not calibrated."""
        scores = self._scores(X).double()
        return (scores if self.net_.options.engine == "gradient" else _LOGITS_PER_RATE * scores).softmax(1).numpy()

    def _scores(self, X: Any) -> torch.Tensor:
        check_is_fitted(self, "net_")
        return self.net_(validate_data(self, X, reset=False, ensure_all_finite=False))  # the net names a bad value

    def _take(self, X: Any, y: Any, classes: Any) -> tuple[np.ndarray, np.ndarray]:
        """Checks training data. The first also decides the net's sizes."""
        fitted = hasattr(self, "net_")
        X, y = validate_data(self, X, y, reset=not fitted, ensure_all_finite=False)
        check_classification_targets(y)
        classes = known_classes(y, classes, self.classes_ if fitted else None)
        if not fitted:
            options = {name: getattr(self, name) for name in ("engine", "form", "fraction", "lr")}
            options["strengths"] = preset(self.sides, self.strength)
            options["seed"] = int(check_random_state(self.random_state).randint(2**31 - 1))
            sizes = [X.shape[1], *np.ravel(self.hidden_size), len(classes)]
            self.net_ = Network(sizes, **options | (self.options or {}))
            self.classes_: np.ndarray = classes
        return X, np.searchsorted(classes, y)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.positive_only = True
        return tags
