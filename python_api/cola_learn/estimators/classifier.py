"""Classifies whole sequences."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import cola_kernels as ck
from cola_kernels.spec.checks import check_size
from cola_learn import training
from cola_learn.estimators.common import known_classes, seeded
from cola_learn.estimators.sequences import Scaler, in_windows, read_sequences

MOST_STEPS = 16  # COLA learns little from the early steps of a longer sequence
MOST_INPUTS = 128  # wider windows over-fit
UPDATES, LEAST_EPOCHS, MOST_EPOCHS = 100_000, 1, 200


class SequenceClassifier(ClassifierMixin, BaseEstimator):
    """An OnlineRNN that gives each sequence one label.

    X is [N, T, D], [N, T], or a list of arrays or data frames [T_i, D]. Each channel is scaled, and NaN is a gap.

    window: how many time steps the net reads at once. None makes the median sequence 16 windows long, as far
        as 128 values to a window allow; a spiking cell reads single steps.
    epochs: passes over the data in `fit`. None takes about 100,000 updates, within 1 to 200 passes.
    lr: the first rate; in `fit` it falls linearly to 0. None, here and in `gain` and `mu_max`, is the cell's default.
    The other arguments are OnlineRNN's.
    """

    def __init__(
        self,
        hidden_size: int = 128,
        *,
        num_layers: int = 1,
        cell: str = "tanh",
        window: int | None = None,
        epochs: float | None = None,
        batch_size: int = 32,
        lr: float | None = None,
        gain: float | None = None,
        mu_max: float | None = None,
        device: str = "cpu",
        random_state: Any = None,
    ) -> None:
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.cell = cell
        self.window = window
        self.epochs = epochs
        self.batch_size = batch_size
        self.lr = lr
        self.gain = gain
        self.mu_max = mu_max
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Trains a new net. A call that raises leaves the estimator as it was."""
        fresh = type(self)(**self.get_params())
        data = fresh._take(X, y, None)
        epochs = self.epochs
        if epochs is None:
            epochs = float(np.clip(UPDATES / self._updates_per_epoch(data), LEAST_EPOCHS, MOST_EPOCHS))
        fresh._train(data, epochs, first=1, last=0)
        self.__dict__.update(vars(fresh))
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """One pass. Over the calls, the rate falls to a quarter. The first needs `classes` if its y lacks some."""
        data = self._take(X, y, classes)
        updates = self.n_updates_, self.n_updates_ + self._updates_per_epoch(data)
        self._train(data, 1, *(max(0.25, (1 + count / 5000) ** -0.5) for count in updates))
        return self

    def predict(self, X: Any) -> np.ndarray:
        best = self._scores(X).argmax(-1).numpy()
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """[N, classes], in the order of `classes_`."""
        return self._scores(X).softmax(-1).numpy()

    def _scores(self, X: Any) -> torch.Tensor:
        check_is_fitted(self)
        data, _ = read_sequences(X, self._names, self.n_features_in_)
        return self._inputs(data).predict(self.net_).double()

    def _inputs(self, data: training.Sequences) -> training.Sequences:
        return replace(in_windows(data, self.window_), prepare=self._scaler).to(self.net_.stats.device)

    def _take(self, X: Any, y: Any, classes: Any) -> training.Sequences:
        """Checks training data and adds it to the scaling. The first data also decides the net's sizes."""
        check_size("batch_size", self.batch_size)
        fitted = hasattr(self, "net_")
        data, names = read_sequences(X, self._names, self.n_features_in_) if fitted else read_sequences(X)
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        if len(labels) != len(data):
            raise ValueError(f"X has {len(data)} sequences and y has {len(labels)} labels, expected one for each")
        classes = known_classes(labels, classes, self.classes_ if fitted else None)
        if not fitted:
            self._start(data, names, classes)
        self._scaler.update(data.steps.numpy())
        return self._inputs(replace(data, targets=np.searchsorted(classes, labels)))

    def _start(self, data: training.Sequences, names: list[Any] | None, classes: np.ndarray) -> None:
        channels, window = data.steps.shape[1], self.window
        if window is None:
            window = min(-(-int(np.median(data.lengths)) // MOST_STEPS), MOST_INPUTS // channels)
            window = max(1, window) if self.cell == "tanh" else 1
        window = check_size("window", window, 2**20)
        options = {name: getattr(self, name) for name in ("num_layers", "cell", "lr", "gain", "mu_max", "device")}
        with seeded(self.random_state) as seed:
            self.net_ = ck.OnlineRNN(window * channels, self.hidden_size, len(classes), **options, dtype=torch.float32)
        self.classes_, self.n_features_in_, self.window_, self.n_updates_ = classes, channels, window, 0
        self._names, self._seed, self._scaler = names, seed, Scaler(channels, spiking=self.cell != "tanh")

    def _updates_per_epoch(self, data: training.Sequences) -> float:
        return data.lengths.sum() / min(self.batch_size, len(data))

    def _train(self, data: training.Sequences, epochs: float, first: float, last: float) -> None:
        """The rate goes linearly from the share `first` of the net's own to the share `last`."""
        plan, lr = training.Plan(epochs, self.batch_size, self._seed + self.n_updates_, last / first), self.net_.lr
        self.net_.lr = first * lr
        try:
            self.n_updates_ += training.fit(self.net_, data, plan).steps
        finally:
            self.net_.lr = lr

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags
