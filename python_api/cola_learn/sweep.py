"""Trains one net for each gain and each kind of W_hh, as one Ensemble, and diagnoses them before and after."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import cola_kernels as ck
from cola_learn import training
from cola_learn.tasks import Problem, Recipe, Task

KINDS = ("iid", "low-rank")
SAMPLE_ROWS, STREAM_STEPS = 64, 128


def make_low_rank_(net: ck.OnlineRNN, rank: int) -> None:
    """W_hh = gain Q Q^T for `rank` random orthonormal directions Q, so its spectral radius is the gain too."""
    if rank > net.hidden_size:
        raise ValueError(f"the rank is {rank}, expected at most the hidden size, {net.hidden_size}")
    for layer in range(net.num_layers):
        directions = torch.linalg.qr(torch.randn(net.hidden_size, rank)).Q
        weight = net.gain * directions @ directions.T
        net.weights(layer).hh.copy_(weight if net.cell == "tanh" else weight.fill_diagonal_(0))


def sample_of(data: Any) -> dict[str, Any]:
    """Arguments for `ck.diagnose`: evenly spaced sequences, or stretches of a stream."""
    rows = np.unique(np.arange(SAMPLE_ROWS) * len(data) // SAMPLE_ROWS)
    if isinstance(data, training.Stream):
        steps = min(STREAM_STEPS, len(data))
        inputs, targets = data.window(np.minimum(rows, len(data) - steps), steps)
        return {"inputs": inputs, "targets": targets}
    return data[rows].batch()


def sweep(
    task: Task,
    problem: Problem,
    recipe: Recipe,
    gains: list[float],
    rank: int,
    device: str,
    show: Callable[[float, str], None],
) -> list[dict[str, Any]]:
    """One row for each net, with its score on validation data. The nets share all other starting weights."""
    data, held_out = (part.to(device) for part in problem.parts(validate=True))
    members = [(kind, gain) for kind in KINDS for gain in gains]
    nets = []
    for kind, gain in members:
        nets.append(task.new_net(problem, replace(recipe, gain=gain), device=device))
        if not isinstance(nets[-1], ck.OnlineRNN):
            raise ValueError(f"{task.name} trains a {type(nets[-1]).__name__}, expected a task with an OnlineRNN")
        if kind == "low-rank":
            make_low_rank_(nets[-1], rank)
    ensemble, sample = ck.Ensemble(nets), sample_of(held_out)

    def diagnoses() -> list[dict[str, float | None]]:
        found = (ck.diagnose(net, **sample)._asdict() for net in nets)
        return [{name: value if np.isfinite(value) else None for name, value in each.items()} for each in found]

    before = diagnoses()
    for progress in training.train(ensemble, data, recipe.plan()):
        show(progress.done, f"mean loss {progress.loss:.4f}")
    return [
        {"kind": kind, "gain": gain, "score": score, "before": start, "after": end}
        for (kind, gain), score, start, end in zip(members, held_out.score(ensemble), before, diagnoses(), strict=True)
    ]
