"""The model for many series, or for a named cell: an OnlineRNN with its scaling, schedule and calibration."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

import cola_kernels as ck
from cola_learn import training
from cola_learn.estimators import defaults
from cola_learn.estimators.calibration import calibrate
from cola_learn.estimators.common import PlainState
from cola_learn.estimators.scaling import Scaler
from cola_learn.estimators.sequences import in_windows
from cola_learn.training import Sequences

# Some series sit out the first part of training, and then calibrate the net.
HELD_SHARE, LEAST_HELD, MOST_HELD, FIRST_PART = 1 / 8, 4, 1000, 0.85
NO_BIASES = 1e12  # a prior so tight that calibration only sets the slope
LEAST_RATE, RATE_STEPS = 0.25, 5000  # in a stream, the rate falls as 1 / sqrt(1 + steps / RATE_STEPS)
MOST_COPIES = 8  # of the data that stand for its weights; rare weights are rounded more finely with more


class TrainedNet(PlainState):
    def __init__(self, net: ck.OnlineRNN, scaler: Scaler, window: int, seed: int) -> None:
        self.net = net
        self.scaler = scaler
        self.window = window
        self.seed = seed
        self.steps = 0
        self.slope = 1.0
        self.seen = 0
        self.mean_weight = 1.0
        self.target_mean = np.zeros(net.output_size)
        self.target_variance = np.zeros(net.output_size)

    def state(self) -> dict[str, Any]:
        return super().state() | {"scaler": self.scaler.state()}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Self:
        return super().restored(state | {"scaler": Scaler.restored(state["scaler"])})

    def outputs(self, data: Sequences) -> np.ndarray:
        """Calibrated logits, or values."""
        outputs = self._inputs(self.scaler.without_glitches(data)).predict(self.net).double().numpy()
        if self.net.loss == "mse":
            return self.target_mean + np.sqrt(self.target_variance) * outputs
        return self.slope * outputs

    def fit_all(self, data: Sequences, weight: np.ndarray, epochs: float | None, batch_size: int) -> None:
        """The rate falls linearly to 0."""
        data = self._take(data, weight)
        epochs = defaults.choose_epochs(self.net.cell, data.lengths, batch_size) if epochs is None else epochs
        training.Plan(epochs, batch_size)  # checks them
        count, held_count = epochs * len(data), min(MOST_HELD, int(HELD_SHARE * len(data)))
        first_count = FIRST_PART * count // batch_size * batch_size
        if self.net.loss == "mse" or held_count < LEAST_HELD or not first_count:
            self._train(data, weight, count, batch_size, 1, 0)
            return
        held, rest = np.split(np.random.default_rng(self.seed).permutation(len(data)), [held_count])
        rate = 1 - first_count / count
        self._train(data[rest], weight[rest], first_count, batch_size, 1, rate)
        scores = data[held].predict(self.net).double().numpy()
        self.slope = float(calibrate(scores, data.targets[held], weight[held], 1.0, NO_BIASES)[0])
        self._train(data, weight, count - first_count, batch_size, rate, 0)

    def fit_more(self, data: Sequences, weight: np.ndarray, batch_size: int) -> None:
        """One pass. A series is shown more or less often than once, by its weight against the mean of all so far."""
        data = self._take(data, weight)
        steps = self.steps, self.steps + defaults.steps_per_epoch(data.lengths, batch_size)
        first, last = (max(LEAST_RATE, (1 + count / RATE_STEPS) ** -0.5) for count in steps)
        count = weight.sum() / self.mean_weight + np.random.default_rng([self.seed, self.seen]).uniform(1e-6, 1 - 1e-6)
        if count >= 1:
            self._train(data, weight, int(count), batch_size, first, last)

    def _take(self, data: Sequences, weight: np.ndarray) -> Sequences:
        """Adds the data to the scaling of the inputs, the targets and the weights."""
        self.scaler.update(data)
        self.seen += len(data)
        share = len(data) / self.seen
        self.mean_weight += share * float(weight.mean() - self.mean_weight)
        if self.net.loss == "mse":
            shift = data.targets.mean(0) - self.target_mean
            self.target_variance = (1 - share) * (self.target_variance + share * shift**2) + share * data.targets.var(0)
            self.target_mean = self.target_mean + share * shift
            deviation = np.sqrt(np.where(self.target_variance > 0, self.target_variance, 1))
            data = replace(data, targets=(data.targets - self.target_mean) / deviation)
        return self._inputs(data)

    def _inputs(self, data: Sequences) -> Sequences:
        return replace(in_windows(data, self.window), prepare=self.scaler).to(self.net.readout.device)

    def _train(
        self, data: Sequences, weight: np.ndarray, count: float, batch_size: int, first: float, last: float
    ) -> None:
        """Shows `count` series. The rate goes linearly from the share `first` of the net's own to the share `last`."""
        seed, batch_size = self.seed + self.steps, min(batch_size, len(data))
        if np.ptp(weight):  # a normalised update would undo a weight on the loss, so it becomes a number of showings
            draws = MOST_COPIES * len(data)
            marks = (np.arange(draws) + np.random.default_rng(seed).random()) / draws
            data = data[np.searchsorted(weight.cumsum(), marks * weight.sum()).clip(max=len(data) - 1)]
        plan, lr = training.Plan(count / len(data), batch_size, seed, last / first), self.net.lr
        self.net.lr = first * lr
        try:
            self.steps += training.fit(self.net, data, plan).steps
        finally:
            self.net.lr = lr
