"""The experiments on scores, each of which returns its Markdown table."""

import math
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import numpy as np

from bench.paper.lab import Lab
from bench.paper.methods import Trial

Options = dict[str, Any]

# The task, its options, and the number of seeds.
DEFAULTS: list[tuple[str, Options, int]] = [
    ("psmnist", {}, 3),
    ("copy", {}, 3),
    ("delayed-xor", {"length": 200}, 3),
    ("adding", {}, 1),
    ("adding", {"cell": "gru", "length": 1000}, 3),
    ("evidence", {}, 3),
    ("evidence", {"length": 250}, 1),
    ("row-mnist", {}, 1),
    ("row-mnist", {"cell": "gru"}, 3),
    ("row-cifar10", {}, 3),
    ("har", {}, 3),
    ("har", {"cell": "gru"}, 3),
    ("ptb-char", {}, 1),
    ("ptb-char", {"cell": "lstm"}, 3),
    ("wikitext-2", {}, 1),
    ("wikitext-2", {"cell": "lstm"}, 1),
    ("lorenz", {}, 3),
    ("n-mnist", {}, 3),
]

# What all methods share on a task. The rate is searched in runs of a quarter of the epochs.
BUDGETS: dict[str, Options] = {
    "row-mnist": {"hidden_size": 128, "batch_size": 64, "epochs": 1, "sequence_loss": "all"},
    "har": {"hidden_size": 64, "batch_size": 32, "epochs": 3},
    "ptb-char": {"hidden_size": 128, "batch_size": 64, "epochs": 0.2},
    "adding": {"hidden_size": 32, "batch_size": 16, "epochs": 0.5, "length": 200, "sequence_loss": "last"},
    "copy": {"hidden_size": 64, "batch_size": 32, "epochs": 1.5, "length": 60},
}
SEARCH_SHARE = 0.25
# Each rate is where the search starts.
METHODS: dict[str, Options] = {
    "tanh, COLA": {"cell": "tanh", "rule": "cola", "lr": 0.08},
    "tanh, mu = 0": {"cell": "tanh", "rule": "cola", "mu_max": 0, "lr": 0.08},
    "LRU, COLA": {"cell": "lru", "rule": "cola", "lr": 0.16},
    "tanh, bptt": {"cell": "tanh", "rule": "bptt", "window": 8, "lr": 0.004},
    "LSTM, bptt": {"cell": "lstm", "rule": "bptt", "window": 8, "lr": 0.016},
    "GRU, bptt": {"cell": "gru", "rule": "bptt", "window": 8, "lr": 0.016},
    "GRU, eprop": {"cell": "gru", "rule": "eprop", "window": 8, "lr": 0.016},
}

EPROP = {"rule": "eprop", "epochs": 14}
SPIKING: dict[str, Options] = {
    "EGRU, COLA": {"cell": "egru"},
    "RadLIF, COLA": {"cell": "radlif"},
    "RadLIF, mu = 0": {"cell": "radlif", "mu_max": 0},
    "RadLIF, COLA, 2 layers": {"cell": "radlif", "num_layers": 2},
    "RadLIF, bptt": {"cell": "radlif", **EPROP, "rule": "bptt"},
    "RadLIF, eprop": {"cell": "radlif", **EPROP},
    "RadLIF, eprop, no tail": {"cell": "radlif", **EPROP, "tail": 0},
    "RadLIF, eprop, 2 layers": {"cell": "radlif", **EPROP, "num_layers": 2},
}

PLAIN_RATES = (0.01, 0.02, 0.04, 0.08)
# On Row-MNIST: the learner, its options, and the accuracy that Wang, Gao and Chen give.
RIVALS: dict[str, tuple[str, Options, float]] = {
    "COLA, plain step": ("fused", {"rule": "cola", "update": "sgd", "lr": 0.04}, 0.9544),
    "BPTT": ("fused", {"window": 28, "sequence_loss": "last", "lr": 0.004}, 0.9713),
    "TBPTT-10": ("fused", {"window": 10, "lr": 0.004}, 0.9734),
    "TBPTT-1": ("fused", {"window": 1, "lr": 0.002}, 0.9343),
    "FPTT": ("FPTT", {"lr": 0.001}, 0.9481),
    "SnAp-1": ("SnAp-1", {"lr": 0.001}, 0.9403),
    "UORO": ("UORO", {"lr": 0.00025}, 0.3060),
}


def markdown(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def figure(value: float) -> str:
    """Two or three digits."""
    return f"{value:.0f}" if value >= 9.95 else f"{value:#.2g}"


def spread(scores: list[float], metric: str) -> str:
    if any(map(math.isnan, scores)):
        return "diverged"
    scale, digits, unit = {"accuracy": (100, 2, "%"), "nats": (1, 3, " nats"), "mse": (1, 5, " MSE")}[metric]
    deviation = f" ± {scale * np.std(scores, ddof=1):.{digits}f}" if len(scores) > 1 else ""
    return f"{scale * fmean(scores):.{digits}f}{deviation}{unit}"


def named(task: str, options: Options) -> str:
    given = (f" --{name} {options[name]}" for name in ("cell", "length") if name in options)
    return f"`{task}{''.join(given)}`"


def defaults(lab: Lab) -> str:
    rows = []
    for task, options, seeds in DEFAULTS:
        if lab.has(task):
            trial = Trial.of(task, **options)
            recipe, score = trial.recipe, spread(lab.scores(trial, seeds), lab.metric(trial))
            net = f"{recipe.cell} {recipe.hidden_size}, {recipe.rule_in_use}"
            rows.append([named(task, options), net, f"{recipe.epochs:g}", score, figure(lab.scaled_seconds(trial))])
    return markdown(["task", "net and rule", "epochs", "test score", "seconds"], rows)


def rules(lab: Lab) -> str:
    """Every method on every task, with its own rate."""
    tasks, rows = list(filter(lab.has, BUDGETS)), []
    for name, options in METHODS.items():
        trials = [Trial.of(task, **BUDGETS[task] | options).but(weight_decay=0.0) for task in tasks]
        tuned = [lab.tuned(trial, SEARCH_SHARE * trial.recipe.epochs) for trial in trials]
        scores = [spread([lab.score(trial)], lab.metric(trial)) for trial in tuned]
        rows.append([name, *scores, figure(lab.scaled_seconds(trials[0]))])
    return markdown(["", *(named(task, BUDGETS[task]) for task in tasks), "seconds"], rows)


def spiking(lab: Lab) -> str:
    rows = []
    for name, options in SPIKING.items():
        trial = Trial.of("npz", **options)
        seeds = 3 if name in ("RadLIF, COLA", "RadLIF, eprop", "RadLIF, eprop, 2 layers") else 1
        scores = (lab.scores(trial, seeds, split) for split in ("test", "speaker"))
        rows.append([name, *(spread(each, "accuracy") for each in scores), figure(lab.scaled_seconds(trial))])
    return markdown(["", "same speakers", "new speaker", "seconds"], rows)


def control(lab: Lab) -> str:
    """COLA beside mu = 0 under the paper's plain step."""
    rows = []
    for name, options in (("COLA", {}), ("mu = 0", {"mu_max": 0})):
        trials = (Trial.of("row-mnist", update="sgd", epochs=4, lr=lr, **options) for lr in PLAIN_RATES)
        rows.append([name, *(spread([lab.score(trial, "validation")], "accuracy") for trial in trials)])
    return markdown(["lr", *map(str, PLAIN_RATES)], rows)


def rivals(lab: Lab) -> str:
    rows, shared = [], {"cell": "tanh", "rule": "bptt", "sequence_loss": "all", "batch_size": 64, "epochs": 0.3}
    for name, (learner, options, published) in RIVALS.items():
        trial = lab.tuned(Trial.of("row-mnist", learner, **shared | options), 0.06)
        scores = (spread([score], "accuracy") for score in (lab.score(trial), published))
        rows.append([name, *scores, figure(lab.scaled_seconds(trial))])
    return markdown(["", "after 0.3 epochs", "the paper", "seconds"], rows)
