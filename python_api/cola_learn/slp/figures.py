"""The paper's analyses, each as one figure that sets a run with SLP beside one without."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from cola_learn.plots import new_figure
from cola_learn.slp.runs import WINDOW, Run

Runs = dict[str, Run]

EMBEDDED = 1000  # held-out samples in a t-SNE plot


def _learning_curves(runs: Runs, panels: Any) -> None:
    running, held_out = panels
    for name, run in runs.items():
        seen, accuracy = run.running_accuracy()
        points = np.unique(np.geomspace(1, len(seen), 400).astype(int)) - 1
        running.plot(seen[points], 100 * (1 - accuracy[points]), label=name)
        held_out.plot(np.arange(len(run.held_out)) + 1, 100 * (1 - np.array(run.held_out)), marker=".")
    running.set(xlabel="training samples", ylabel=f"error on the last {WINDOW:,} (%)", xscale="log")
    held_out.set(xlabel="epoch", ylabel="held-out error (%)")
    running.legend()


def _weights(runs: Runs, panels: Any) -> None:
    incoming, outgoing, both = panels
    sums = {name: run.weight_sums() for name, run in runs.items()}
    labels = "sum of |W| into a hidden neuron", "sum of |W| out of it"
    for side, axes in enumerate((incoming, outgoing)):
        axes.hist([pair[side] for pair in sums.values()], 40, histtype="step", label=list(sums))
        axes.set(xlabel=labels[side], ylabel="neurons")
    for name, pair in sums.items():
        both.scatter(*pair, 4, label=name)
    both.set(xlabel=labels[0], ylabel=labels[1])
    both.legend()


def _confusion(runs: Runs, panels: Any) -> None:
    counts = {name: run.confusion() for name, run in runs.items()}
    errors = {name: matrix - np.diag(matrix.diagonal()) for name, matrix in counts.items()}
    most = max(1, *(matrix.max() for matrix in errors.values()))
    for axes, name in zip(panels, runs, strict=True):
        axes.imshow(errors[name], cmap="Reds", vmax=1.5 * most, aspect="auto")
        for (row, column), count in np.ndenumerate(counts[name]):
            axes.text(column, row, count or "", ha="center", va="center", size=6)
        classes = range(len(counts[name]))
        axes.set(title=name, xlabel="predicted", ylabel="true", xticks=classes, yticks=classes)
        axes.grid(False)


def _tsne(runs: Runs, panels: Any) -> None:
    from sklearn.manifold import TSNE

    samples = next(iter(runs.values())).data.held_out
    rows = np.random.default_rng(0).permutation(len(samples.labels))[:EMBEDDED]
    inputs = samples.inputs[rows]
    layers = {"inputs": inputs} | {f"hidden, {name}": run.net.rates(inputs)[0].numpy() for name, run in runs.items()}
    for axes, (name, activity) in zip(panels, layers.items(), strict=True):
        axes.set(title=name, xticks=[], yticks=[])
        if len(rows) > 3 and np.ptp(activity, 0).any():  # t-SNE is undefined on identical points
            points = TSNE(perplexity=min(30, len(rows) / 3), max_iter=500, random_state=0).fit_transform(activity)
            axes.scatter(*points.T, 4, samples.labels[rows], cmap="tab10" if samples.labels.max() < 10 else "tab20")


def _spikes(runs: Runs, panels: Any) -> None:
    counts = [run.net.rates(run.data.held_out.inputs)[0].numpy() * run.net.options.steps for run in runs.values()]
    by_sample, by_neuron = panels
    by_sample.hist([each.sum(1) for each in counts], 40, histtype="step", label=list(runs))
    by_sample.set(xlabel="hidden spikes for one sample", ylabel="samples")
    by_neuron.hist([each.mean(0) for each in counts], 40, histtype="step")
    by_neuron.set(xlabel="a hidden neuron's spikes per sample", ylabel="neurons")
    by_sample.legend()


def _energy(runs: Runs, panels: Any) -> None:
    measures = [run.measures() for run in runs.values()]
    per_sample, to_learn = panels
    costs = [*(each["picojoules_per_sample"] for each in measures), measures[0]["conventional_picojoules_per_sample"]]
    per_sample.bar_label(per_sample.bar([*runs, "no spikes"], costs), fmt="%.3g")
    per_sample.set(ylabel="estimated pJ per sample")
    costs = [each["picojoules_to_90_percent"] for each in measures]
    bars = to_learn.bar(list(runs), [cost or 0 for cost in costs])
    to_learn.bar_label(bars, ["never reached" if cost is None else f"{cost:.3g}" for cost in costs])
    to_learn.set(ylabel="estimated pJ to reach 90%")


# Each figure's function, and its number of panels for two runs.
FIGURES = {
    "learning-curves": (_learning_curves, 2),
    "weights": (_weights, 3),
    "confusion": (_confusion, 2),
    "t-sne": (_tsne, 3),
    "spikes": (_spikes, 2),
    "energy": (_energy, 2),
}


def prepare(folder: Path) -> None:
    """Raises now whatever would keep the figures from being drawn later."""
    if not (find_spec("sklearn") and find_spec("matplotlib")):
        raise ModuleNotFoundError('the figures need scikit-learn and matplotlib: pip install "cola-kernels[learn]"')
    folder.mkdir(parents=True, exist_ok=True)


def draw(with_slp: Run, without: Run, folder: Path) -> None:
    for name, (plot, count) in FIGURES.items():
        figure, panels = new_figure(path := folder / f"{name}.png", count)
        plot({"SLP": with_slp, "no SLP": without}, panels)
        figure.savefig(path, dpi=130)
