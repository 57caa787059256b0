"""The model for few series: a fixed net of resonators under a ridge readout."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from cola_kernels import checkpoint
from cola_kernels.spec.pooled import PooledNet
from cola_learn.estimators import resonators
from cola_learn.estimators.calibration import calibrate, softmax
from cola_learn.estimators.common import product
from cola_learn.estimators.ridge import Ridge
from cola_learn.estimators.scaling import Scaler, own_steps
from cola_learn.estimators.sequences import Layout, read_sequences
from cola_learn.training import Sequences

ROWS_IN_FIT, ROWS_IN_STREAM = 2048, 1024  # series whose features the readout keeps, before it keeps their sums
# A stream's first series wait until there are enough of them to decide the scaling and the thresholds.
LEAST_WAITING, MOST_WAITING_VALUES = 32, 2**21
USUAL_SLOPE, BIAS_PENALTY = 8.0, 2.0


@checkpoint.register
class ResonatorNet:
    """What the estimators and `cola-kernels train npz` fit to few series. It scales its own inputs, on the CPU."""

    __module__ = "cola_learn"  # the name in pickles

    def __init__(self, input_size: int, output_size: int, loss: str = "cross_entropy", seed: int = 0) -> None:
        self.input_size = input_size
        self.output_size = output_size
        self.loss = loss
        self.seed = seed
        self.backend = "auto"
        self._scaler = Scaler(input_size)
        self._ridge = Ridge(resonators.FEATURES, output_size, loss != "mse", resonators.bank_count(input_size))
        self._net: PooledNet | None = None
        self._waiting: dict[str, np.ndarray] = {}
        self._units = np.ones(output_size)  # of the targets
        self._answer: dict[str, Any] | None = None  # all that `outputs` reads; solved for when it is first needed

    def predict(self, X: Any) -> np.ndarray:
        """[N, output_size]: each class's probability, or the values. X is as SequenceClassifier takes it."""
        outputs = self.outputs(read_sequences(X, Layout(self.input_size))[0])
        return outputs if self.loss == "mse" else softmax(outputs)

    def outputs(self, data: Sequences) -> np.ndarray:
        """Calibrated logits, or values."""
        answer = self._solved()
        scaler, net = Scaler.restored(answer["scaler"]), PooledNet(**answer["net"])
        data = replace(scaler.without_glitches(data), prepare=scaler)
        weights = answer["weights"].astype(float)
        stride = resonators.FEATURES // len(weights)
        outputs, order = np.empty((len(data), self.output_size)), np.argsort(-data.lengths, kind="stable")
        for first in range(0, len(data), resonators.ROWS):
            rows = order[first : first + resonators.ROWS]
            features = self._features(net, data[rows])[:, ::stride]
            if self.loss != "mse":  # a quantity may lie beyond those seen, but a class cannot
                np.maximum(features, answer["range"][0], out=features)
                np.minimum(features, answer["range"][1], out=features)
            # In float64, so that an answer does not depend on which other series are in the call.
            outputs[rows] = product(features.astype(float), weights)
        return (outputs + answer["bias"]) * answer["units"]

    def fit_all(self, data: Sequences, weight: np.ndarray | None = None) -> None:
        """For a new net. The targets are class ids [N] or values [N, K], and each weight is above 0."""
        self._add(data, np.ones(len(data)) if weight is None else weight, ROWS_IN_FIT)
        self._solved()

    def fit_more(self, data: Sequences, weight: np.ndarray) -> None:
        """Adds series, in any order."""
        if self._net is None:
            new = {"steps": own_steps(data), "lengths": data.lengths, "targets": data.targets, "weight": weight}
            waiting = {name: np.concatenate([self._waiting.get(name, each[:0]), each]) for name, each in new.items()}
            count = len(waiting["lengths"])
            if count < LEAST_WAITING or (count <= ROWS_IN_STREAM and waiting["steps"].size <= MOST_WAITING_VALUES):
                self._waiting, self._answer = waiting, None
                return
            data, weight = _unpacked(waiting)
        self._add(data, weight, ROWS_IN_STREAM)
        self._waiting = {}

    def _add(self, data: Sequences, weight: np.ndarray, most_rows: int) -> None:
        """Works on copies, so that Ctrl-C leaves the net as it was."""
        scaler, ridge = Scaler.restored(self._scaler.state()), Ridge.restored(self._ridge.state())
        scaler.update(data, settled=True)
        data, net, units = replace(data, prepare=scaler), self._net, self._units
        rng = np.random.default_rng([self.seed, ridge.seen])
        if net is None:
            net = resonators.draw(self.input_size, float(np.median(data.lengths)), rng)
            if self.loss == "mse":
                units = np.where(np.ptp(data.targets, axis=0) > 0, data.targets.std(0), 1)
        # A channel that had never varied has only given zeros, so its units can be set now without changing the past.
        if np.count_nonzero(scaler.scale) > np.count_nonzero(self._scaler.scale):
            net = resonators.tune(net, data, scaler.scale > 0, rng)
        for first in range(0, len(data), most_rows):
            part = data[first : first + most_rows]
            y = part.targets / units if self.loss == "mse" else part.targets[:, None] == np.arange(self.output_size)
            ridge.add(self._features(net, part), y, weight[first : first + most_rows], most_rows)
        self._scaler, self._ridge, self._net, self._units, self._answer = scaler, ridge, net, units, None

    def _features(self, net: PooledNet, data: Sequences) -> np.ndarray:
        return resonators.features(net, data, self.runs_on[0])

    @property
    def runs_on(self) -> tuple[str, str]:
        """The back end and the device."""
        if self.backend not in ("auto", *resonators.BACKENDS):
            raise ValueError(f"backend is {self.backend!r}, expected cpp or reference for the resonators; name a cell")
        return "cpp" if self.backend == "auto" else self.backend, "cpu"

    def _solved(self) -> dict[str, Any]:
        if self._answer is None and self._net is None:
            if not self._waiting:
                raise ValueError("this ResonatorNet has learnt nothing yet")
            twin = ResonatorNet(**self.config())
            twin.fit_all(*_unpacked(self._waiting))
            self._answer = twin._answer
        elif self._answer is None:
            self._answer = self._solve()
        assert self._answer is not None
        return self._answer

    def _solve(self) -> dict[str, Any]:
        assert self._net is not None
        ridge = self._ridge
        solution = ridge.solve()
        slope, bias = 1.0, solution.bias
        if self.loss != "mse":
            ids = ridge.y[solution.rows].argmax(1)
            counts, totals = ridge.totals
            fair = counts[ids] > 1  # a class's only example cannot be told from the others
            # A class's mean weight multiplies its odds, even where the readout fits every row whatever its weight.
            weight = ridge.weight[solution.rows]
            odds = np.where(counts > 0, totals / np.maximum(counts, 1), weight.min())
            examples = solution.held_out[fair], ids[fair], (weight / odds[ids])[fair]
            slope, shift = calibrate(*examples, USUAL_SLOPE, BIAS_PENALTY)
            bias = slope * bias + shift + np.log(odds)
        weights = np.ascontiguousarray(slope * solution.weights, np.float32)
        return {
            "scaler": self._scaler.settings(),
            "net": self._net._asdict(),
            "range": ridge.range,
            "weights": weights,
            "bias": bias - np.einsum("f,fk->k", solution.mean, weights, dtype=float),
            "units": self._units,
        }

    def config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("input_size", "output_size", "loss", "seed")}

    def state_dict(self) -> dict[str, Any]:
        return {
            "scaler": self._scaler.state(),
            "ridge": self._ridge.state(),
            "net": self._net and self._net._asdict(),
            "waiting": self._waiting,
            "units": self._units,
            "answer": self._solved(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._scaler, self._ridge = Scaler.restored(state["scaler"]), Ridge.restored(state["ridge"])
        self._net = state["net"] and PooledNet(**state["net"])
        self._waiting, self._units, self._answer = state["waiting"], state["units"], state["answer"]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.config().values()), self.state_dict()

    __setstate__ = load_state_dict

    def __repr__(self) -> str:
        return f"ResonatorNet({self.input_size}, {self.output_size}, loss={self.loss!r})"


def _unpacked(waiting: dict[str, np.ndarray]) -> tuple[Sequences, np.ndarray]:
    lengths = waiting["lengths"]
    return Sequences(torch.tensor(waiting["steps"]), lengths.cumsum() - lengths, lengths, waiting["targets"]), waiting[
        "weight"
    ]
