"""What a task is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import cola_kernels as ck
from cola_learn.training import Dataset, Plan, Sequences

VALIDATION_SHARE = 0.1
SCALING_SAMPLE = 2**22  # values


@dataclass(frozen=True)
class Recipe:
    """All that decides a run's result besides its data. None leaves a setting to the layer."""

    hidden_size: int = 128
    num_layers: int = 1
    cell: str = "tanh"
    epochs: float = 10
    batch_size: int = 64
    lr: float | None = None
    gain: float | None = None
    mu_max: float | None = None
    readout_lr_ratio: float | None = None
    update: str = "normalized"
    seed: int = 0

    def plan(self) -> Plan:
        return Plan(self.epochs, self.batch_size, self.seed)

    def settings(self) -> dict[str, Any]:
        """The arguments that every online layer takes. A fixed data set needs no weight decay."""
        names = "lr", "gain", "mu_max", "readout_lr_ratio", "update"
        return {name: getattr(self, name) for name in names} | {"weight_decay": 0.0}


@dataclass(frozen=True)
class Problem:
    """A task's data, loaded."""

    train: Dataset
    test: Dataset
    layer: dict[str, Any]  # the layer's arguments that the data decide, such as input_size and output_size
    valid: Dataset | None = None  # where the data set has an official one
    notes: dict[str, Any] = field(default_factory=dict)  # how inputs are coded; saved with the model
    rest: Dataset | None = None  # `train` without `valid`, where that is a part of it

    def parts(self, validate: bool) -> tuple[Dataset, Dataset]:
        """What to train on and what to score."""
        if not validate:
            return self.train, self.test
        return self.train.split(VALIDATION_SHARE) if self.valid is None else (self.rest or self.train, self.valid)


class Source(NamedTuple):
    """What a task loads its data from."""

    path: Path | None  # --data
    recipe: Recipe
    notes: dict[str, Any]  # when a saved model is scored, the Problem's notes from its training; otherwise empty


def online_rnn(problem: Problem, recipe: Recipe, **placement: Any) -> Any:
    sizes: dict[str, Any] = {"hidden_size": recipe.hidden_size, "num_layers": recipe.num_layers}
    return ck.OnlineRNN(**problem.layer, **sizes, cell=recipe.cell, **recipe.settings(), **placement)


@dataclass(frozen=True)
class Task:
    name: str
    help: str
    load: Callable[[Source], Problem]
    recipe: Recipe  # the command's defaults
    build: Callable[..., Any] = online_rnn  # (problem, recipe, backend=, device=) -> the layer

    def new_net(self, problem: Problem, recipe: Recipe, backend: str = "auto", device: str = "cpu") -> Any:
        torch.manual_seed(recipe.seed)
        return self.build(problem, recipe, backend=backend, device=device)


class Standardise:
    """A `prepare` function that gives inputs zero mean and unit variance. `notes` rebuilds it."""

    def __init__(self, mean: Any, deviation: Any) -> None:
        self.notes = {"mean": mean, "deviation": deviation}
        self.mean, self.scale = torch.tensor(mean), 1 / torch.tensor(deviation)

    @classmethod
    def fit(cls, inputs: np.ndarray, per_feature: bool) -> "Standardise":
        """From evenly spaced sequences of [N, T, D]."""
        sample, axes = inputs[:: 1 + inputs.size // SCALING_SAMPLE], (0, 1) if per_feature else None
        deviation = sample.std(axes, np.float64)
        return cls(sample.mean(axes, np.float64).tolist(), np.where(deviation > 0, deviation, 1).tolist())

    def __call__(self, inputs: Tensor) -> Tensor:
        return inputs.float().sub_(self.mean.to(inputs.device)).mul_(self.scale.to(inputs.device))


def classification(arrays: tuple[np.ndarray, ...], source: Source, per_feature: bool = False) -> Problem:
    """From x_train, y_train, x_test and y_test, with inputs [N, T, D] that are to be standardised."""
    x_train, y_train, x_test, y_test = arrays
    prepare = Standardise(**source.notes) if source.notes else Standardise.fit(x_train, per_feature)
    layer = {"input_size": x_train.shape[-1], "output_size": int(max(y_train.max(), y_test.max())) + 1}
    train, test = Sequences.of(x_train, y_train, prepare), Sequences.of(x_test, y_test, prepare)
    return Problem(train, test, layer, notes=prepare.notes)
