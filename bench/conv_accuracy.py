"""Accuracy of ConvRNN on images, beside mu = 0 and tuned BPTT.

    python -m bench.conv_accuracy --data DIR --fashion /usr/share/datasets/fashion-mnist [CASE ...]

COLA and mu = 0 run with the defaults of `cola-kernels train`. BPTT has the same net,
loss, batches, epochs and falling rate, with Adam and the gradient's norm clipped at 1. Its settings are searched on
validation data. Each finished case is written to bench/results/conv_accuracy.json.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.harness import RESULTS, environment
from bench.peers import cells_torch
from cola_learn.tasks import TASKS, Source
from cola_learn.training import Plan, Sequences, fit
from cola_learn.training.sequences import shuffled


class Case(NamedTuple):
    task: str
    data: str | None  # below --data; None for --fashion


CASES = {"fashion-mnist": Case("conv-fashion-mnist", None), "permuted-mnist": Case("conv-permuted-mnist", "mnist")}
FIRST_RATES = {"lr": 0.003, "readout_lr": 0.01}  # where BPTT's search starts
SEARCH_EPOCHS = 0.5


def batches(data: Sequences, plan: Plan) -> Iterator[tuple[Sequences, float]]:
    """Each batch, and the share of the first rate that it gets."""
    total = round(plan.epochs * len(data))
    for number, order in enumerate(shuffled(len(data), total, plan.batch_size, plan.seed)):
        yield data[order], 1 - number * plan.batch_size / total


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

    for name in ("lr", "readout_lr"):
        start = best[name]
        for factor in (3, 1 / 3):
            while improves(**{name: float(f"{best[name] * factor:.1g}")}):
                pass
            if best[name] != start:
                break
    return best, tried


def run(case: Case, path: Path, recorded: dict[str, Any] | None) -> dict[str, Any]:
    """With `recorded`, BPTT's result is taken from there."""
    task = TASKS[case.task]
    recipe = task.recipe
    problem = task.load(Source(path, recipe, {}))

    def cola(**changes: Any) -> float:
        chosen = replace(recipe, **changes)
        net = task.new_net(problem, chosen)
        fit(net, problem.train, chosen.plan())
        return problem.test.score(net)

    def bptt(settings: dict[str, Any], validate: bool, **changes: Any) -> float:
        chosen = replace(recipe, **changes)
        net = task.new_net(problem, chosen)
        return bptt_images(net, *problem.parts(validate), chosen.plan(), settings)

    if recorded:
        bptt_record, bptt_accuracy = recorded["bptt"], recorded["test_accuracy"]["BPTT"]
    else:
        settings, tried = search(lambda settings: bptt(settings, True, epochs=SEARCH_EPOCHS), FIRST_RATES)
        bptt_record = {"settings": settings, "search_epochs": SEARCH_EPOCHS, "validation": tried}
        bptt_accuracy = [bptt(settings, False)]
    accuracy = {"COLA": [cola()], "mu = 0": [cola(mu_max=0)], "BPTT": bptt_accuracy}
    return {
        "test_accuracy": accuracy,
        "net": repr(task.new_net(problem, recipe)),
        "epochs": recipe.epochs,
        "bptt": bptt_record,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="holds mnist/")
    parser.add_argument("--fashion", type=Path, help="Fashion-MNIST's folder; downloaded by default")
    parser.add_argument("--keep-bptt", action="store_true", help="keep BPTT's recorded result, which is the slow part")
    arguments, file = parser.parse_args(), RESULTS / "conv_accuracy.json"
    for name in arguments.cases:
        case = CASES[name]
        record = json.loads(file.read_text(encoding="utf-8")) if file.exists() else {"cases": {}}
        path = arguments.data / case.data if case.data else arguments.fashion
        result = run(case, path, record["cases"][name] if arguments.keep_bptt else None)
        record["cases"][name], record["environment"] = result, environment()
        RESULTS.mkdir(exist_ok=True)
        file.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
        scores = [f"{rule} {values[0]:.2%}" for rule, values in result["test_accuracy"].items()]
        print(name, *scores, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
