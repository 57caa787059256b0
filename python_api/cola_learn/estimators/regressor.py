"""Predicts quantities from whole sequences."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from cola_kernels import checkpoint
from cola_learn.estimators.base import SequenceEstimator
from cola_learn.estimators.common import LIMIT, by_name, names_of, numbers, on_host


@checkpoint.register
class SequenceRegressor(RegressorMixin, SequenceEstimator):
    """Gives each sequence one value, or one vector: y is [N] or [N, K], in any units.

    X and the arguments are SequenceClassifier's, without `class_weight`.
    """

    __module__ = "cola_learn"  # the name in pickles
    _loss = "mse"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh. A call that raises leaves the estimator as it was."""
        return self._learn(X, y, sample_weight, stream=False)

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learns more sequences, in one pass."""
        return self._learn(X, y, sample_weight, stream=True)

    def predict(self, X: Any) -> np.ndarray:
        """[N] or [N, K], with the columns of the first y."""
        outputs = self._outputs(X)
        return outputs.reshape(len(outputs), *self._target_shape)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2. A frame's columns are matched by name."""
        y = by_name("y", numbers("y", y), names_of(y), getattr(self, "_target_names", None))
        return super().score(X, y, on_host(sample_weight))

    def _read_targets(self, y: Any, stream: bool, classes: None) -> tuple[np.ndarray, float, int]:
        values = numbers("y", y).astype(float)
        if values.ndim not in (1, 2) or not values.size:
            raise ValueError(f"y has shape {list(values.shape)}, expected [N] or [N, K]: one target for each sequence")
        if len(bad := np.argwhere(~(np.abs(values) <= LIMIT))):
            position = bad[0].tolist()
            raise ValueError(f"y{position} is {values[*position]}, expected a value within +-{LIMIT:g}, not NaN or inf")
        if not hasattr(self, "_target_shape"):
            self._target_shape, self._target_names = values.shape[1:], names_of(y)
        values = by_name("y", values, names_of(y), self._target_names).reshape(len(values), -1)
        if values.shape[1] != np.prod(self._target_shape):
            raise ValueError(f"y has {values.shape[1]} columns, expected {int(np.prod(self._target_shape))} as before")
        return values, 1.0, values.shape[1]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
