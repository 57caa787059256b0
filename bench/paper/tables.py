"""The experiments, each of which returns its Markdown table."""

import math
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from bench.paper.lab import Lab
from bench.paper.methods import LAST_STEP, METHODS, Trial

# Epochs, shared by all methods in a table. The rate is searched in runs of a fifth of that.
BUDGETS = {
    "row-mnist": 4,
    "har": 5,
    "ptb-char": 0.5,
    "wikitext-2": 0.1,
    "adding": 2,
    "lorenz": 4,
    "delayed-xor": 1,
    "row-cifar10": 4,
}
RIVAL_BUDGETS = {"row-mnist": 0.3, "adding": 0.25}
SEARCH_SHARE = 0.2
MAIN_METHODS = ("COLA", "mu = 0", "plain SGD", "BPTT", "TBPTT-10", "TBPTT-1")
ALL_METHODS = (*MAIN_METHODS, "e-prop", "FPTT", "UORO", "SnAp-1")

# Wang, Gao and Chen's figures. Their COLA uses the plain update.
PAPER_METHODS = ("BPTT", "TBPTT-1", "TBPTT-10", "e-prop", "FPTT", "UORO", "SnAp-1", "plain SGD")
PAPER = {
    "adding": (0.1426, 0.0863, 0.0991, 0.0813, 0.1356, 0.1444, 0.0860, 0.0059),
    "lorenz": (0.6841, 0.2019, 0.6749, 0.3602, 0.8038, 0.1395, 0.2025, 0.0058),
    "ptb-char": (2.8695, 1.8316, 2.2272, 2.0852, 2.3184, 2.2279, 1.8279, 1.8352),
    "wikitext-2": (3.3620, 2.2833, 2.8780, 2.5851, 3.0499, 2.6225, 2.2793, 2.4174),
    "row-mnist": (0.9713, 0.9343, 0.9734, 0.9565, 0.9481, 0.3060, 0.9403, 0.9544),
    "row-cifar10": (0.4545, 0.3894, 0.4759, 0.3836, 0.4021, 0.2185, 0.3825, 0.4418),
    "har": (0.8877, 0.8416, 0.8799, 0.8314, 0.8367, 0.5594, 0.8420, 0.8690),
}

RACE_ACCURACY = 0.95
RACE_BATCH_SIZES = {"COLA": (32, 64, 128), LAST_STEP: (32, 64, 128), "TBPTT-10": (64,)}
RACE_EPOCHS = (0.5, 0.64, 0.8, 1, 1.25, 1.6, 2, 2.5, 3.2, 4)


def markdown(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *rows))


def figure(value: float) -> str:
    """Two or three digits."""
    return f"{value:.0f}" if value >= 9.95 else f"{value:#.2g}"


def spread(scores: list[float], metric: str) -> str:
    if any(map(math.isnan, scores)):
        return "diverged"
    scale, digits, unit = {"accuracy": (100, 2, "%"), "nats": (1, 3, ""), "mse": (1, 5, "")}[metric]
    deviation = f" ± {scale * np.std(scores, ddof=1):.{digits}f}" if len(scores) > 1 else ""
    return f"{scale * fmean(scores):.{digits}f}{deviation}{unit}"


def defaults(lab: Lab) -> str:
    """The command's defaults, with the control beside them."""
    rows = []
    for task, changes in [*((task, {}) for task in BUDGETS), ("row-mnist", {"hidden_size": 256})]:
        if lab.has(task):
            trial, metric = Trial.of(task, "COLA", **changes), lab.problem(task).train.metric
            control = lab.scores(Trial.of(task, "mu = 0", **changes), 1)
            sizes = (f"{value:g}" for value in (trial.recipe.hidden_size, trial.recipe.epochs))
            time = figure(lab.scaled_seconds(trial))
            rows.append([task, *sizes, metric, spread(lab.scores(trial, 3), metric), spread(control, metric), time])
    return markdown(["task", "H", "epochs", "metric", "COLA, 3 seeds", "mu = 0, seed 0", "seconds"], rows)


def comparison(lab: Lab, budgets: dict[str, float], methods: tuple[str, ...]) -> str:
    rows = []
    for task in filter(lab.has, budgets):
        epochs, metric = budgets[task], lab.problem(task).train.metric
        theirs = dict(zip(PAPER_METHODS, PAPER.get(task, ()), strict=False))
        for method in methods:
            trial = lab.tuned(Trial.of(task, method, epochs=epochs), epochs * SEARCH_SHARE)
            rows.append(
                [
                    f"**{task}**, {metric}, epochs: {epochs:g}" if method == methods[0] else "",
                    trial.method,
                    f"{trial.recipe.lr:g}",
                    spread(lab.scores(trial, METHODS[method].seeds), metric),
                    spread([theirs[method]], metric) if method in theirs else "",
                    figure(lab.scaled_seconds(trial)),
                    figure(lab.megabytes(trial)),
                ]
            )
    return markdown(["task", "method", "lr", "test score", "paper", "seconds", "peak MB"], rows)


def racer(lab: Lab, method: str, batch_size: int) -> Trial:
    return lab.tuned(Trial.of("row-mnist", method, batch_size=batch_size), epochs=1)


def race(lab: Lab) -> str:
    """For each method and batch size, the shortest budget whose mean over 3 seeds reaches the accuracy."""
    rows, best = [], {}
    for method, batch_sizes in RACE_BATCH_SIZES.items():
        for batch_size in batch_sizes:
            for trial in (racer(lab, method, batch_size).but(epochs=epochs) for epochs in RACE_EPOCHS):
                # Seeds differ by less than this margin, so a first one below it saves running the others.
                if lab.score(trial) > RACE_ACCURACY - 0.003 and fmean(lab.scores(trial, 3)) >= RACE_ACCURACY:
                    seconds = lab.whole_seconds(trial)
                    best[method] = min(seconds, best.get(method, math.inf))
                    settings = (f"{value:g}" for value in (batch_size, trial.recipe.lr, trial.recipe.epochs))
                    rows.append([method, *settings, spread(lab.scores(trial, 3), "accuracy"), f"{seconds:.2f}"])
                    break
    ours, full, truncated = (best.get(method, math.nan) for method in RACE_BATCH_SIZES)
    table = markdown(["method", "batch size", "lr", "epochs", "test accuracy", "seconds"], rows)
    return f"{table}\n\nCOLA takes {ours / full:.2f} of BPTT's time, and {ours / truncated:.2f} of TBPTT-10's."
