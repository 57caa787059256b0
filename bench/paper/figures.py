"""The picture: score against time in each race, and memory against the sequences' length."""

from pathlib import Path
from typing import Any

from bench.paper.lab import Lab
from bench.paper.methods import Trial
from bench.paper.race import RACES, winners
from cola_learn.plots import new_figure

SHARES = (0.25, 0.5, 1, 2)  # of the budget that reaches the goal
LENGTHS = (10, 30, 100, 300, 1000, 3000)


def draw(lab: Lab, path: Path) -> Any:
    """The figure, not yet saved."""
    figure, (*panels, memory) = new_figure(path, len(RACES) + 1)
    for race, panel in zip(RACES, panels, strict=True):
        scale, label = (100, "test accuracy, %") if race.goal < 1 else (1, "test loss, nats")
        for side, best in winners(lab, race).items() if lab.has(race.task) else ():
            trials = [best.but(epochs=share * best.recipe.epochs) for share in SHARES]
            scores = [scale * lab.score(trial._replace(learner="fused")) for trial in trials]
            panel.plot([share * lab.whole_seconds(best) for share in SHARES], scores, "o-", label=side)
        panel.axhline(scale * race.goal, color="grey", linestyle=":")
        panel.set(title=race.title, xlabel="training time, s", ylabel=label, xlim=(0, None))

    traces = Trial.of("row-mnist", rule="eprop", window=8)
    memory.plot(LENGTHS, [lab.megabytes(traces, T) for T in LENGTHS], "o-", label="cola-kernels, e-prop")
    whole = [lab.megabytes(Trial.of("row-mnist", "PyTorch", cell="gru", window=T), T) for T in LENGTHS]
    memory.plot(LENGTHS, whole, "o-", label="PyTorch, BPTT")
    memory.set(
        title="GRU 128, batch 32", xlabel="sequence length", ylabel="peak memory, MB", xscale="log", yscale="log"
    )
    for panel in (*panels, memory):
        panel.legend()
    return figure
