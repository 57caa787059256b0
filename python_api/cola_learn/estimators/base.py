"""What SequenceClassifier and SequenceRegressor share."""

import copy
import threading
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

import cola_kernels as ck
from cola_kernels import migrations
from cola_kernels.spec.checks import check_size
from cola_learn.estimators import defaults
from cola_learn.estimators.common import draw_seed, numbers, on_host, seeded
from cola_learn.estimators.resonator_net import ResonatorNet
from cola_learn.estimators.sequences import Layout, read_sequences
from cola_learn.estimators.trained_net import TrainedNet
from cola_learn.training import Sequences

# The settings of a trained net, and the values that leave them open.
OPEN = {"hidden_size": None, "num_layers": 1, "window": None, "epochs": None, "batch_size": 32}
OPEN |= {"lr": None, "gain": None, "mu_max": None}
FIXED_BY_FIT = ("hidden_size", "num_layers", "cell", "window", "gain", "device")
HIDDEN_SIZE = 128
MOST_WINDOW = 1024  # unless a sequence is longer


class SequenceEstimator(BaseEstimator):
    """Gives each sequence one target. A subclass reads the targets and the outputs."""

    _loss: ClassVar[str]
    _layout: tuple[Any, ...]  # a Layout's fields
    _model: ResonatorNet | TrainedNet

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
        channels_first: bool | None = None,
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
        self.channels_first = channels_first
        self.device = device
        self.random_state = random_state
        self._lock = threading.RLock()  # calls from several threads take turns

    @property
    def net_(self) -> Any:
        """A ResonatorNet or an OnlineRNN."""
        return self._model.net if isinstance(self._model, TrainedNet) else self._model

    @property
    def window_(self) -> int:
        return self._model.window if isinstance(self._model, TrainedNet) else 1

    @property
    def n_updates_(self) -> int:
        """The steps that a trained net has learnt from, each of one batch."""
        return self._model.steps if isinstance(self._model, TrainedNet) else 0

    def _read_targets(self, y: Any, stream: bool, classes: Any) -> tuple[np.ndarray, np.ndarray | float, int]:
        """The targets, their weights, and the number of outputs. Sets the fitted attributes that describe them."""
        raise NotImplementedError

    def _learn(self, X: Any, y: Any, sample_weight: Any, stream: bool, classes: Any = None) -> Self:
        """Works on another estimator, so that a call that raises leaves this one as it was."""
        with self._lock:
            going_on = stream and hasattr(self, "_model")
            other = type(self)(**self.get_params(deep=False))
            if going_on:
                other.__dict__.update(vars(self))
            data, weight, outputs = other._read(X, y, sample_weight, stream, classes)
            if going_on:
                other._follow_settings()
            else:
                other._start(data, outputs, stream)
            other._fit_model(data, weight, stream)
            self.__dict__.update(vars(other), _lock=self._lock)
        return self

    def _read(
        self, X: Any, y: Any, sample_weight: Any, stream: bool, classes: Any
    ) -> tuple[Sequences, np.ndarray, int]:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        check_size("batch_size", self.batch_size)
        data, layout = read_sequences(X, Layout(*getattr(self, "_layout", ())), self.channels_first)
        self._layout, self.n_features_in_ = tuple(layout), layout.channels
        if np.ma.is_masked(y):
            raise ValueError("y has masked values, expected a target for each sequence; leave those sequences out")
        targets, weight, outputs = self._read_targets(on_host(y), stream, classes)
        if len(targets) != len(data):
            raise ValueError(f"X has {len(data)} sequences and y has {len(targets)} targets, expected one for each")
        weight = weight * _read_weights(sample_weight, len(data))
        if not weight.any() and not (stream and hasattr(self, "_model")):
            raise ValueError("every sequence has a weight of zero, expected some to learn from")
        return replace(data, targets=targets)[weight > 0], weight[weight > 0], outputs

    def _named(self) -> list[str]:
        return [name for name, value in OPEN.items() if getattr(self, name) != value]

    def _start(self, data: Sequences, outputs: int, stream: bool) -> None:
        channels = data.steps.shape[1]
        self.cell_ = defaults.choose_cell(self.cell, self._named(), data.lengths, channels, stream)
        self._settings = {name: getattr(self, name) for name in (*FIXED_BY_FIT, "lr", "mu_max")}
        if self.cell_ == defaults.RESONATORS:
            torch.device(self.device)  # checks it
            self._model = ResonatorNet(channels, outputs, self._loss, draw_seed(self.random_state))
            return
        window = defaults.choose_window(self.cell_, data.lengths, channels) if self.window is None else self.window
        window = check_size("window", window, max(MOST_WINDOW, int(data.lengths.max())))
        layers = defaults.layers(self.cell_, self.num_layers, -(-int(data.lengths.max()) // window))
        hidden_size = HIDDEN_SIZE if self.hidden_size is None else self.hidden_size
        with seeded(self.random_state) as seed:
            net = ck.OnlineRNN(
                window * channels,
                hidden_size,
                outputs,
                **layers,
                lr=defaults.first_rate(self.cell_, self.batch_size) if self.lr is None else self.lr,
                gain=self.gain,
                mu_max=self.mu_max,
                loss=self._loss,
                device=self.device,
                dtype=torch.float32,
            )
        self._model = TrainedNet(net, defaults.new_scaler(self.cell_, channels), window, seed)

    def _follow_settings(self) -> None:
        """What `set_params` changed since the last call takes effect, or is refused."""
        changed = {name: now for name, then in self._settings.items() if (now := getattr(self, name)) != then}
        if isinstance(self._model, ResonatorNet):
            refused = {*changed, *self._named()}
        else:
            refused = {name for name, value in changed.items() if name in FIXED_BY_FIT or value is None}
        if refused:
            raise ValueError(
                f"{', '.join(sorted(refused))} changed after the model was built, which partial_fit cannot follow; "
                "call fit, or set the old value again"
            )
        if changed:
            self._model = copy.deepcopy(self._model)
        for name, value in changed.items():
            setattr(self.net_, name, value)
        self._settings = self._settings | changed

    def _fit_model(self, data: Sequences, weight: np.ndarray, stream: bool) -> None:
        model = self._model
        if not len(data):
            return
        if isinstance(model, ResonatorNet):
            (model.fit_more if stream else model.fit_all)(data, weight)
        elif stream:
            model.fit_more(data, weight, self.batch_size)
        else:
            model.fit_all(data, weight, self.epochs, self.batch_size)

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        data, _ = read_sequences(X, Layout(*self._layout), self.channels_first)
        with self._lock:
            return self._model.outputs(data)

    def config(self) -> dict[str, Any]:
        """The constructor's arguments. A RandomState becomes a seed, without being moved on."""
        config = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState):
            config["random_state"] = draw_seed(copy.deepcopy(self.random_state))
        return config

    def state_dict(self) -> dict[str, Any]:
        """All that was fitted, as plain values, arrays and public models."""
        with self._lock:
            state = {name: value for name, value in vars(self).items() if name not in (*self.config(), "_lock")}
            if isinstance(state.get("_model"), TrainedNet):
                state["_model"] = state["_model"].state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state.get("_model"), dict):
            self._model = TrainedNet.restored(state["_model"])

    def __getstate__(self) -> dict[str, Any]:
        return self.get_params(deep=False) | self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._lock = threading.RLock()
        self.load_state_dict(migrations.upgrade_classifier(state))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags


def _read_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    weight = numbers("sample_weight", sample_weight).astype(float)
    if weight.shape not in ((), (count,)):
        raise ValueError(
            f"sample_weight has shape {list(weight.shape)}, expected one weight for each of {count} sequences"
        )
    weight = np.broadcast_to(weight, count)
    if len(bad := np.flatnonzero(~(np.isfinite(weight) & (weight >= 0)))):
        raise ValueError(f"sample_weight[{bad[0]}] is {weight[bad[0]]}, expected a finite number of at least 0")
    return weight
