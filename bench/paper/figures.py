"""The two plots."""

from pathlib import Path
from typing import Any

from bench.paper.lab import Lab
from bench.paper.methods import LAST_STEP, Trial
from bench.paper.tables import RACE_ACCURACY, racer
from cola_learn.plots import new_figure

CURVE_EPOCHS = (0.2, 0.4, 0.8, 1.25, 2, 4)
LENGTHS = (10, 30, 100, 300, 1000, 3000)


def draw(lab: Lab, path: Path) -> Any:
    """The figure, not yet saved."""
    figure, (left, right) = new_figure(path, 2)
    for method in ("COLA", LAST_STEP):
        trials = [racer(lab, method, 64).but(epochs=epochs) for epochs in CURVE_EPOCHS]
        left.plot([lab.scaled_seconds(t) for t in trials], [100 * lab.score(t) for t in trials], ".-", label=method)
    left.axhline(100 * RACE_ACCURACY, color="grey", linestyle=":")
    left.set(xlabel="training time, s", ylabel="Row-MNIST test accuracy, %", xscale="log")
    for method in ("COLA", LAST_STEP, "TBPTT-10", "SnAp-1"):
        right.plot(LENGTHS, [lab.megabytes(Trial.of("row-mnist", method), T) for T in LENGTHS], ".-", label=method)
    right.set(xlabel="sequence length T", ylabel="peak memory, MB", xscale="log", yscale="log")
    left.legend()
    right.legend()
    return figure
