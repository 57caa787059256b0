"""The time to a fixed score, beside PyTorch. Each side takes whichever of the same entries is fastest for it."""

import math
from statistics import fmean
from typing import NamedTuple

from bench.paper.lab import Lab
from bench.paper.methods import Trial
from bench.paper.tables import Options, figure, markdown, spread

SIDES = {"cola-kernels": "fused", "PyTorch": "PyTorch"}


class Race(NamedTuple):
    task: str
    title: str
    goal: float
    margin: float  # seeds differ by less, so a first one that misses by this much saves running the others
    budgets: tuple[float, ...]  # epochs
    entries: list[Options]  # each rate is where the search starts


RACES = [
    Race(
        task="row-mnist",
        title="Row-MNIST",
        goal=0.98,
        margin=0.001,
        budgets=(0.5, 0.64, 0.8, 1, 1.25, 1.6, 2),
        entries=[
            {"cell": "gru", "batch_size": 32, "lr": 0.006},
            {"cell": "gru", "batch_size": 128, "lr": 0.016},
            {"cell": "lstm", "batch_size": 64, "lr": 0.008},
        ],
    ),
    Race(
        task="ptb-char",
        title="Penn Treebank characters",
        goal=1.30,
        margin=0.005,
        budgets=(0.16, 0.2, 0.25, 0.32, 0.4),
        entries=[
            {"cell": "lstm", "window": 8, "batch_size": 64, "lr": 0.03},
            {"cell": "lstm", "window": 16, "batch_size": 64, "lr": 0.03},
        ],
    ),
]


def shortest_run(lab: Lab, race: Race, options: Options) -> Trial | None:
    """The smallest budget whose mean over 3 seeds reaches the goal. Both sides compute the same gradient."""
    tuned = lab.tuned(Trial.of(race.task, **options), race.budgets[0] / 2)
    sign = 1 if lab.metric(tuned) == "accuracy" else -1
    for trial in (tuned.but(epochs=epochs) for epochs in race.budgets):
        is_close = sign * (lab.score(trial) - race.goal) > -race.margin
        if is_close and sign * (fmean(lab.scores(trial, 3)) - race.goal) >= 0:
            return trial
    return None


def winners(lab: Lab, race: Race) -> dict[str, Trial]:
    """Empty until the entries have been timed."""
    runs = list(filter(None, (shortest_run(lab, race, options) for options in race.entries)))
    sides = {side: [run._replace(learner=learner) for run in runs] for side, learner in SIDES.items()}
    seconds = {trial: lab.scaled_seconds(trial) for trials in sides.values() for trial in trials}
    if not runs or any(map(math.isnan, seconds.values())):
        return {}
    return {side: min(trials, key=seconds.__getitem__) for side, trials in sides.items()}


def table(lab: Lab) -> str:
    rows = []
    for race in (race for race in RACES if lab.has(race.task)):
        best = winners(lab, race)
        for side, trial in best.items():
            recipe, seconds = trial.recipe, lab.whole_seconds(trial)
            net = f"{recipe.cell}, batch {recipe.batch_size}, epochs: {recipe.epochs:g}"
            score = spread(lab.scores(trial, 3 if trial.learner == "fused" else 1), lab.metric(trial))
            share = seconds / lab.whole_seconds(best["PyTorch"])
            rows.append([f"`{race.task}`", side, net, score, figure(seconds), f"{share:.2f}"])
    return markdown(["task", "", "its fastest entry", "test score", "seconds", "share"], rows)


def long_sequences(lab: Lab) -> str:
    ours = Trial.of("psmnist")
    theirs = Trial.of("psmnist", "PyTorch", cell="lstm", hidden_size=128, num_layers=1, window=784, epochs=1)
    return (
        f"The whole `psmnist` run takes {figure(lab.scaled_seconds(ours))} s. One epoch of `nn.LSTM` with 128 units "
        f"and BPTT takes {figure(lab.scaled_seconds(theirs))} s."
    )
