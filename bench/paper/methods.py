"""The methods that the tables compare, behind one interface."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cola_kernels as ck
from bench.rivals.backward import BPTT
from bench.rivals.forward import FPTT, UORO, EProp, OneStep, SnAp1
from bench.rivals.learner import Batch
from cola_learn import training
from cola_learn.tasks import TASKS, Recipe


class Cola:
    """The fused layer, with the rivals' methods."""

    def __init__(self, net: ck.OnlineRNN) -> None:
        self.net = net

    def learn(self, batch: Batch) -> None:
        self.net.learn(batch.inputs, batch.targets, step_weights=batch.weights, return_outputs=False)

    def fit(self, data: training.Dataset, plan: training.Plan) -> None:
        training.fit(self.net, data, plan)

    def trained(self) -> ck.OnlineRNN:
        return self.net


class Method(NamedTuple):
    learner: Callable[[ck.OnlineRNN], Any]
    changes: dict[str, Any]  # to the task's recipe; lr is where the search starts
    seeds: int = 1


def rival(learner: Callable[[ck.OnlineRNN], Any], lr: float, seeds: int = 1) -> Method:
    """A task's own gain was chosen for COLA, so a rival starts from the usual one."""
    return Method(learner, {"lr": lr, "gain": None}, seeds)


LAST_STEP = "BPTT, last step"
METHODS = {
    "COLA": Method(Cola, {}, 3),
    "mu = 0": Method(Cola, {"mu_max": 0.0}, 3),
    "plain SGD": Method(Cola, {"update": "sgd", "lr": 0.02}),
    "BPTT": rival(BPTT, 0.004, 3),
    LAST_STEP: rival(partial(BPTT, last_step=True), 0.004, 3),
    "TBPTT-10": rival(partial(BPTT, window=10), 0.002),
    "TBPTT-1": rival(OneStep, 0.001),
    "e-prop": rival(EProp, 0.001),
    "FPTT": rival(FPTT, 0.001),
    "UORO": rival(UORO, 0.001),
    "SnAp-1": rival(SnAp1, 0.001),
}


class Trial(NamedTuple):
    """One training run."""

    task: str
    method: str
    recipe: Recipe

    @classmethod
    def of(cls, task: str, method: str, **changes: Any) -> "Trial":
        recipe = TASKS[task].recipe
        return cls(task, method, replace(recipe, **{"lr": recipe.lr or 0.04} | METHODS[method].changes | changes))

    def but(self, **changes: Any) -> "Trial":
        return self._replace(recipe=replace(self.recipe, **changes))

    def __str__(self) -> str:
        numbers = [f"{name}={value:g}" for name, value in vars(self.recipe).items() if isinstance(value, int | float)]
        return f"{self.task} by {self.method}: {' '.join(numbers)}"
