"""What SLP and the network's options do to MNIST test accuracy and to the paper's other measures.

python -m bench.slp_study MNIST_FOLDER [PART ...]        prints tables, and updates bench/results/slp_study.json
"""

import json
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import RESULTS, environment
from cola_kernels.slp import Network, preset
from cola_learn.slp.data import Data, load
from cola_learn.slp.runs import Run


class Part(NamedTuple):
    seeds: int
    epochs: int
    cases: dict[str, dict[str, Any]]  # Network's arguments, and those of `measure`


SLP = {
    "no SLP": {"form": None},
    "share, post": {"strengths": preset("post")},
    "share, both": {},
    "no SLP, weight decay 3e-5": {"form": None, "weight_decay": 3e-5},
    "no SLP, weight decay 3e-3": {"form": None, "weight_decay": 3e-3},
}
MORE_SLP = {"share, pre": {"strengths": preset("pre")}, "gain, both": {"form": "gain"}}
NEURONS = {
    "synapse 0.6": {"synapse": 0.6},
    "conductance 1": {"conductance": 1},
    "refractory 1": {"refractory": 1},
    "reset to zero": {"reset": "zero"},
    "all four": {"synapse": 0.6, "conductance": 1, "refractory": 1, "reset": "zero"},
    "density 0.1 in W1": {"density": (0.1, 1)},
}
RATE = {f"rate, {form} STDP": {"engine": "rate", "stdp": form} for form in ("post", "symmetric", "pre")}
GRADIENT = {"engine": "gradient"}
PARTS = {
    "one-epoch": Part(5, 1, SLP | MORE_SLP),
    "eight-epochs": Part(5, 8, SLP),
    "options": Part(3, 1, NEURONS | RATE),
    "spiking": Part(3, 30, {"defaults": {}}),
    "gradient": Part(1, 30, {"gradient": GRADIENT, "gradient, shift 1": GRADIENT | {"shift": 1}}),
    "gradient-longer-test": Part(1, 30, {"gradient, tested for 40 steps": GRADIENT | {"test_steps": 40}}),
    "spiking-shifted": Part(1, 40, {"shift 1": {"shift": 1}}),
    "depth": Part(1, 1, {f"gradient, {count + 2} layers": GRADIENT | {"hidden_layers": count} for count in (1, 2, 3)}),
}
COLUMNS = {
    "accuracy": ".2f",
    "hidden_rate": ".3f",
    "incoming_weight_spread": ".3f",
    "outgoing_weight_spread": ".2f",
    "confusion_evenness": ".3f",
    "samples_to_90_percent": ".0f",
    "picojoules_per_sample": ".3g",
}


def measure(
    data: Data, epochs: int, hidden_layers: int = 1, shift: int = 0, test_steps: int | None = None, **options: Any
) -> dict[str, Any]:
    run = Run(Network([784, *[500] * hidden_layers, 10], **options), data).train(epochs, shift)
    correct = run.net(data.held_out.inputs, steps=test_steps).argmax(1).numpy() == data.held_out.labels
    return {"accuracy": 100 * correct.mean(), **run.measures()}


def cell(values: list[float | None], style: str) -> str:
    """The mean, and the standard deviation over seeds."""
    if None in values:
        return "never"
    return f"{statistics.mean(values):{style}}" + (f" ± {statistics.stdev(values):{style}}" if values[1:] else "")


def main(folder: str, *names: str) -> None:
    data, path = load("mnist", Path(folder), False), RESULTS / "slp_study.json"
    record = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    for name in names or PARTS:
        seeds, epochs, cases = PARTS[name]
        print(f"\n{name}: {seeds} seeds, {epochs} epochs\n\n| case | {' | '.join(COLUMNS)} |")
        results = {}
        for case, options in cases.items():
            runs = [measure(data, epochs, seed=seed, **options) for seed in range(seeds)]
            results[case] = {key: [run[key] for run in runs] for key in runs[0]}
            print(f"| {case} | {' | '.join(cell(results[case][key], COLUMNS[key]) for key in COLUMNS)} |", flush=True)
        record |= {"environment": environment(), name: results}
        path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
