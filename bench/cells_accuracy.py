"""Accuracy of the spiking, event-based and convolutional cells, beside mu = 0 and tuned BPTT.

    python -m bench.cells_accuracy --data ../shared/data --fashion /usr/share/datasets/fashion-mnist [CASE ...]

COLA and mu = 0 run with the defaults of `cola-kernels train`. BPTT starts from the same weights and has the same
loss, batches, epochs and falling rate, with Adam and the gradient's norm clipped at 1. Its settings are searched on
validation data. Each finished case is written to bench/results/cells_accuracy.json.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

import numpy as np
import torch

import cola_kernels as ck
from bench.harness import RESULTS, environment
from bench.peers import cells_jax, cells_torch
from cola_learn.tasks import TASKS, Source
from cola_learn.training import Plan, Sequences, fit
from cola_learn.training.sequences import shuffled


class Case(NamedTuple):
    task: str
    data: str | None  # below --data; None for --fashion
    cell: str
    seeds: int
    first_rates: tuple[float, float]  # where BPTT's search starts: the layers' rate and the readout's
    search_epochs: float


DIGITS = "fsdd/fsdd_spikes.npz"
CASES = {
    "digits-rlif": Case("npz", DIGITS, "rlif", 3, (0.01, 0.1), 10),
    "digits-radlif": Case("npz", DIGITS, "radlif", 3, (0.03, 0.03), 10),
    "digits-egru": Case("npz", DIGITS, "egru", 3, (0.01, 0.1), 3),
    "n-mnist-radlif": Case("n-mnist", "nmnist/nmnist_small.tar.xz", "radlif", 3, (0.01, 0.03), 10),
    "fashion-mnist": Case("conv-fashion-mnist", None, "conv", 1, (0.003, 0.01), 0.5),
    "permuted-mnist": Case("conv-permuted-mnist", "mnist", "conv", 1, (0.003, 0.01), 0.5),
}


def batches(data: Sequences, plan: Plan) -> Iterator[tuple[Sequences, float]]:
    """Each batch, and the share of the first rate that it gets."""
    total = round(plan.epochs * len(data))
    for number, order in enumerate(shuffled(len(data), total, plan.batch_size, plan.seed)):
        yield data[order], 1 - number * plan.batch_size / total


def bptt_sequences(net: Any, data: Sequences, held_out: Sequences, plan: Plan, settings: dict[str, Any]) -> float:
    (weights, constants), kappa, longest = cells_jax.parameters(net), net.readout_decay, data.lengths.max()
    moments = ({name: 0 * weight for name, weight in weights.items()},) * 2
    for count, (part, share) in enumerate(batches(data, plan), 1):
        x = part.padded().numpy()
        x = np.pad(x, [(0, longest - len(x)), (0, 0), (0, 0)])  # one shape, so one compilation
        batch = x, part.targets, np.arange(longest)[:, None] < part.lengths
        rates = {name: share * settings["readout_lr" if name == "readout" else "lr"] for name in weights}
        step = weights, moments, count, rates, constants, batch, kappa, settings["surrogate"]
        weights, moments = cells_jax.adam_step(*step)
    outputs = torch.tensor(np.asarray(cells_jax.outputs(weights, constants, held_out.padded().numpy(), kappa)))
    return float((net.pool(outputs, held_out.lengths).argmax(1).numpy() == held_out.targets).mean())


def bptt_images(net: Any, data: Sequences, held_out: Sequences, plan: Plan, settings: dict[str, Any]) -> float:
    model = cells_torch.ConvRNN(net)
    layers = [weight for weight in model.parameters() if weight is not model.readout]
    optimiser = torch.optim.Adam([{"params": layers}, {"params": [model.readout]}], foreach=True)
    for part, share in batches(data, plan):
        for group, name in zip(optimiser.param_groups, ("lr", "readout_lr"), strict=True):
            group["lr"] = share * settings[name]
        optimiser.zero_grad()
        cells_torch.loss_at_every_step(model(part.padded()), torch.from_numpy(part.targets)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimiser.step()
    with torch.no_grad():
        classes = torch.cat([net.pool(model(images)).argmax(1) for images in held_out.padded().split(250)])
    return float((classes.numpy() == held_out.targets).mean())


def search(score: Callable[[dict[str, Any]], float], best: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """One setting after another: each rate moves by factors of 3 for as long as that helps."""
    tried = [(best, score(best))]

    def improves(**change: Any) -> bool:
        nonlocal best
        top, settings = max(value for _, value in tried), best | change
        tried.append((settings, score(settings)))
        best = settings if tried[-1][1] > top else best
        return best is settings

    if "surrogate" in best:
        improves(surrogate="boxcar")
    for name in ("lr", "readout_lr"):
        start = best[name]
        for factor in (3, 1 / 3):
            while improves(**{name: float(f"{best[name] * factor:.1g}")}):
                pass
            if best[name] != start:
                break
    return best, tried


def run(case: Case, path: Path) -> dict[str, Any]:
    task = TASKS[case.task]
    recipe = replace(task.recipe, cell=case.cell)
    problem = task.load(Source(path, recipe, {}))

    def cola(**changes: Any) -> float:
        chosen = replace(recipe, **changes)
        net = task.new_net(problem, chosen)
        fit(net, problem.train, chosen.plan())
        return problem.test.score(net)

    def bptt(settings: dict[str, Any], validate: bool, **changes: Any) -> float:
        chosen = replace(recipe, **changes)
        net = task.new_net(problem, chosen)
        train = bptt_images if isinstance(net, ck.ConvRNN) else bptt_sequences
        return train(net, *problem.parts(validate), chosen.plan(), settings)

    first = dict(zip(("lr", "readout_lr"), case.first_rates, strict=True))
    first |= {} if case.cell == "conv" else {"surrogate": "triangle"}
    settings, tried = search(lambda settings: bptt(settings, True, epochs=case.search_epochs), first)
    accuracy = {
        "COLA": [cola(seed=seed) for seed in range(case.seeds)],
        "mu = 0": [cola(seed=seed, mu_max=0) for seed in range(case.seeds)],
        "BPTT": [bptt(settings, False, seed=seed) for seed in range(case.seeds)],
    }
    bptt_record = {"settings": settings, "search_epochs": case.search_epochs, "validation": tried}
    return {
        "test_accuracy": accuracy,
        "net": repr(task.new_net(problem, recipe)),
        "epochs": recipe.epochs,
        "bptt": bptt_record,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="holds fsdd/, nmnist/ and mnist/")
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST's folder; downloaded by default")
    arguments, file = parser.parse_args(), RESULTS / "cells_accuracy.json"
    for name in arguments.cases:
        case = CASES[name]
        result = run(case, arguments.data / case.data if case.data else arguments.fashion)
        record = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {"cases": {}}
        record["cases"][name], record["environment"] = result, environment()
        RESULTS.mkdir(exist_ok=True)
        file.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        scores = [
            f"{rule} {100 * mean(values):.2f}" + (f" +- {100 * stdev(values):.2f}" if values[1:] else "")
            for rule, values in result["test_accuracy"].items()
        ]
        print(name, *scores, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
