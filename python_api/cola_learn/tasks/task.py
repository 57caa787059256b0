"""What a task is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import cola_kernels as ck
from cola_kernels import cells
from cola_kernels.nn.blueprint import LAST_STEP_LR_FACTOR
from cola_kernels.spec.checks import one_of
from cola_learn.tasks.recipe import Recipe
from cola_learn.training import Dataset, Sequences

VALIDATION_SHARE = 0.1
# COLA's first rates. One that falls to 0 may start above the layer's own, which is meant to stay constant.
FALLING_RATES = {"tanh": 0.04, "lru": 0.04, "rlif": 0.08, "radlif": 0.08, "egru": 0.05}
STREAM_MEMORY = 16  # steps
SCALING_SAMPLE = 2**22  # values


@dataclass(frozen=True)
class Problem:
    """A task's data, loaded."""

    train: Dataset
    test: Dataset
    layer: dict[str, Any]  # the layer's arguments that the data decide, such as input_size and output_size
    valid: Dataset | None = None  # where the data set has an official one
    notes: dict[str, Any] = field(default_factory=dict)  # how inputs are coded; saved with the model
    rest: Dataset | None = None  # `train` without `valid`, where that is a part of it
    groups: dict[str, np.ndarray] = field(default_factory=dict)  # such as each training sequence's "speaker"
    description: str = ""  # how the data was read, for the user
    recipe: Recipe | None = None  # replaces the run's, where the data decides some of it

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
    named: frozenset[str] = frozenset()  # the fields of the recipe that the user gave


def online_rnn(problem: Problem, recipe: Recipe, **placement: Any) -> Any:
    """An LRU is linear, so the recipe's layers are dense ones on top of it."""
    cell: Any = one_of("cell", recipe.cell, tuple(cells.NAMES))
    layers, entry = recipe.num_layers, cells.NAMES[cell]
    if hasattr(entry, "memory"):
        cell = replace(entry, memory=_memory(problem, recipe))  # type: ignore[call-arg]
    elif recipe.memory is not None:
        raise ValueError(f"--memory is for the cells gru, lstm and lru, and has no effect on {cell}")
    if recipe.cell == "lru":
        cell, layers = [cell, *[cells.Tanh(recurrent=False)] * layers], layers + 1
    if recipe.sequence_loss and not problem.train.one_target:
        raise ValueError("--sequence-loss is for one target to a sequence, and this task has one at many steps")
    sizes: dict[str, Any] = {"hidden_size": recipe.hidden_size, "num_layers": layers}
    net = ck.OnlineRNN(**problem.layer, **sizes, cell=cell, **recipe.settings(), **placement)
    if net.update == "normalized":
        if recipe.lr is None:
            net.lr = FALLING_RATES[recipe.cell] * (LAST_STEP_LR_FACTOR if net.sequence_loss == "last" else 1)
        if recipe.readout_lr_ratio is None and recipe.cell == "egru":
            net.readout_lr_ratio = 3
    return net


def _memory(problem: Problem, recipe: Recipe) -> float:
    """As long as the sequences, unless the recipe says otherwise."""
    if recipe.memory is not None:
        return recipe.memory
    return max(2, int(problem.train.lengths.max())) if isinstance(problem.train, Sequences) else STREAM_MEMORY


@dataclass(frozen=True)
class Task:
    name: str
    help: str
    load: Callable[[Source], Problem]
    recipe: Recipe  # the command's defaults
    build: Callable[..., Any] = online_rnn  # (problem, recipe, backend=, device=) -> the layer
    others: tuple[Recipe, ...] = ()  # tuned for other cells or rules, which the user may ask for
    better: str = ""  # the option that gives a better score than the defaults
    data_file: Callable[[Path | None], Path | None] = lambda path: path  # the file that --data stands for

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        return self.recipe, *self.others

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
