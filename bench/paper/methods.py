"""The methods that the tables compare, behind one interface."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import cola_kernels as ck
from bench.rivals.backward import BPTT
from bench.rivals.forward import FPTT, UORO, SnAp1
from bench.rivals.learner import Batch
from cola_learn import training
from cola_learn.tasks import TASKS, Recipe
from cola_learn.tasks.recipe import choose


class Fused:
    """The fused layer, with the rivals' methods."""

    def __init__(self, net: ck.OnlineRNN) -> None:
        self.net = net

    def learn(self, batch: Batch) -> None:
        self.net.learn(batch.inputs, batch.targets, step_weights=batch.weights, return_outputs=False)

    def fit(self, data: training.Dataset, plan: training.Plan) -> None:
        training.fit(self.net, data, plan)

    def trained(self) -> ck.OnlineRNN:
        return self.net


LEARNERS: dict[str, Callable[[ck.OnlineRNN], Any]] = {
    "fused": Fused,
    "PyTorch": BPTT,
    "FPTT": FPTT,
    "SnAp-1": SnAp1,
    "UORO": UORO,
}


class Trial(NamedTuple):
    """One training run."""

    task: str
    recipe: Recipe
    learner: str = "fused"

    @classmethod
    def of(cls, task: str, learner: str = "fused", **options: Any) -> "Trial":
        """The run that `cola-kernels train` would make with these options."""
        return cls(task, choose(TASKS[task].recipes, options), learner)

    def but(self, **changes: Any) -> "Trial":
        return self._replace(recipe=replace(self.recipe, **changes))

    def __str__(self) -> str:
        settings = (f"{name}={value}" for name, value in asdict(self.recipe).items() if value is not None)
        return f"{self.task}, {self.learner}: {' '.join(settings)}"
