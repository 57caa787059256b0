"""Classifies whole sequences."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from cola_kernels import checkpoint
from cola_learn.estimators.base import SequenceEstimator
from cola_learn.estimators.calibration import softmax
from cola_learn.estimators.common import check_spelling, known_classes, on_host
from cola_learn.estimators.defaults import MOST_CLASSES


@checkpoint.register
class SequenceClassifier(ClassifierMixin, SequenceEstimator):
    """Gives each sequence one label, with calibrated probabilities.

    X is [N, T, D], [N, T], or a list of arrays or data frames [T_i, D]. Each channel is scaled, and NaN is a gap.

    cell: "auto" fits a fixed net of resonators in closed form, or trains an LSTM if there are many short series.
        "resonators" or a cell of OnlineRNN chooses the model. Setting any of the next arguments asks for a trained net.
    hidden_size, num_layers, lr, gain, mu_max: OnlineRNN's. In `fit` the rate falls linearly to 0.
    window: how many time steps a trained net reads at once. None makes the median sequence 16 windows long, as far
        as 128 values to a window allow; a spiking cell reads single steps.
    epochs: passes over the data in `fit`. None takes 100,000 steps of a batch (half if gated), within 1 to 200 passes.
    class_weight: a dict from label to weight, or "balanced". It multiplies `sample_weight`.
    channels_first: True takes [N, D, T]. None refuses data that looks so, and False does not look.
    device: where a trained net runs.
    """

    __module__ = "cola_learn"  # the name in pickles
    _loss = "cross_entropy"

    def __init__(
        self,
        hidden_size: int | None = None,
        *,
        num_layers: int = 1,
        cell: Any = "auto",
        window: int | None = None,
        epochs: float | None = None,
        batch_size: int = 32,
        lr: float | None = None,
        gain: float | None = None,
        mu_max: float | None = None,
        class_weight: dict[Any, float] | str | None = None,
        channels_first: bool | None = None,
        device: str = "cpu",
        random_state: Any = None,
    ) -> None:
        # scikit-learn reads the parameters from this signature, so it cannot be **options.
        given = locals()
        super().__init__(**{name: given[name] for name in SequenceEstimator._get_param_names()})
        self.class_weight = class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Starts afresh. A call that raises leaves the estimator as it was."""
        return self._learn(X, y, sample_weight, stream=False)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learns more sequences, in one pass. The first call needs `classes` if its y lacks some."""
        return self._learn(X, y, sample_weight, stream=True, classes=classes)

    def predict(self, X: Any) -> np.ndarray:
        best = self._outputs(X).argmax(-1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes], in the order of `classes_`."""
        return softmax(self._outputs(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy. Labels that differ from known ones only in case or spaces are refused."""
        predictions, y = self.predict(X), on_host(y)
        check_spelling("y", np.unique(y).tolist(), self.classes_.tolist())
        return float(accuracy_score(y, predictions, sample_weight=on_host(sample_weight)))

    def _read_targets(self, y: Any, stream: bool, classes: Any) -> tuple[np.ndarray, np.ndarray, int]:
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        self.classes_: np.ndarray = known_classes(labels, on_host(classes), getattr(self, "classes_", None))
        if len(self.classes_) > MOST_CLASSES:
            raise ValueError(
                f"y has {len(self.classes_):,} classes, expected at most {MOST_CLASSES:,}; "
                "for quantities, use SequenceRegressor"
            )
        ids = np.searchsorted(self.classes_, labels)
        return ids, self._class_weights(ids, stream)[ids], len(self.classes_)

    def _class_weights(self, ids: np.ndarray, stream: bool) -> np.ndarray:
        labels = self.classes_.tolist()
        if self.class_weight == "balanced" and not stream:
            return len(ids) / (len(labels) * np.bincount(ids))
        given = {} if self.class_weight is None else self.class_weight
        if not isinstance(given, dict):
            expected = "a dict, since partial_fit cannot know the classes' shares" if stream else 'a dict or "balanced"'
            raise ValueError(f"class_weight is {given!r}, expected {expected}")
        weights = np.array([given.get(label, 1) for label in labels], float)
        # A fold of a cross-validation may lack a class, so extra keys are a mistake only where some are missing.
        if given.keys() - set(labels) and set(labels) - given.keys():
            raise ValueError(f"class_weight has the keys {list(given)}, expected labels among {labels}")
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise ValueError(f"class_weight is {given}, expected finite weights of at least 0")
        return weights
