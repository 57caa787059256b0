"""A run's settings, and how the command's options combine with a task's tuned ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from cola_kernels import cells
from cola_learn.training import Plan


@dataclass(frozen=True)
class Recipe:
    """All that decides a run's result besides its data. None leaves a setting to the layer."""

    hidden_size: int = 128
    num_layers: int = 1
    cell: str = "tanh"
    rule: str | None = None
    window: int | None = None
    memory: float | None = None  # the cell's longest time scale; None suits it to the sequences' length
    sequence_loss: str | None = None
    epochs: float = 10
    batch_size: int = 64
    lr: float | None = None
    gain: float | None = None
    mu_max: float | None = None
    readout_lr_ratio: float | None = None
    readout_decay: float | None = None
    weight_decay: float = 0.0  # a fixed data set seldom needs it
    update: str | None = None
    seed: int = 0
    length: int | None = None  # of the sequences, in a task that makes its own
    tail: int | None = None  # silent steps after each of the user's own sequences; None suits it to the net and data

    def plan(self) -> Plan:
        return Plan(self.epochs, self.batch_size, self.seed)

    def settings(self) -> dict[str, Any]:
        """The layer's arguments that are set."""
        names: tuple[str, ...] = "rule", "window", "sequence_loss", "lr", "gain", "mu_max", "update", "weight_decay"
        names += "readout_lr_ratio", "readout_decay"
        settings = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.rule == Recipe(cell=self.cell).rule_in_use:
            del settings["rule"]  # a layer with only one rule takes no such argument
        return settings

    @property
    def rule_in_use(self) -> str:
        entry = cells.NAMES.get(self.cell)
        return self.rule or ("bptt" if entry and entry.under_cola == "unsupported" else "cola")

    @property
    def update_in_use(self) -> str:
        return self.update or ("normalized" if self.rule_in_use == "cola" else "adam")


def choose(recipes: Sequence[Recipe], named: dict[str, Any]) -> Recipe:
    """The first of a task's tuned `recipes` that suits the options `named`, with those options put in."""
    cell, rule = named.get("cell"), named.get("rule")
    if rule is None and ("mu_max" in named or named.get("update") in ("normalized", "sgd")):
        rule = "cola" if cell is None else Recipe(cell=cell).rule_in_use
    wanted_rule = rule or (cell and Recipe(cell=cell).rule_in_use)

    def fit(recipe: Recipe) -> tuple[bool, bool, bool]:
        same_cell, same_rule = recipe.cell == cell, recipe.rule_in_use == wanted_rule
        return (
            same_cell,
            same_rule,
            wanted_rule is not None and (recipe.rule_in_use == "cola") == (wanted_rule == "cola"),
        )

    usual = max(recipes, key=fit)
    recipe = replace(usual, **named)
    if cell not in (None, usual.cell):
        recipe = replace(_without_tuning(recipe, named, "gain", "memory", "readout_decay"), rule=rule)
    elif rule:
        recipe = replace(recipe, rule=rule)
    if (recipe.rule_in_use == "cola") != (usual.rule_in_use == "cola"):
        recipe = _without_tuning(recipe, named, "window", "update", "weight_decay")
    if "lr" in named or usual.lr is None:
        return recipe
    # A tuned rate suits only its own cell and update, and is too noisy for a smaller batch.
    if (recipe.cell, recipe.update_in_use) != (usual.cell, usual.update_in_use):
        return replace(recipe, lr=None)
    return replace(recipe, lr=usual.lr * min(1, recipe.batch_size / usual.batch_size) ** 0.5)


def _without_tuning(recipe: Recipe, named: dict[str, Any], *names: str) -> Recipe:
    return replace(recipe, **{name: named.get(name, getattr(Recipe, name)) for name in names})
