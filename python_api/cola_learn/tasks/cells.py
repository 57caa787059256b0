"""Tasks for the spiking, event-based and convolutional cells."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor

import cola_kernels as ck
from cola_kernels.migrations import format_1_cifar_layout
from cola_kernels.spec.checks import one_of
from cola_learn.data.event_formats import CIFAR_ORIGINAL
from cola_learn.data.events import EVENT_SETS, read_counts
from cola_learn.data.files import Arrays
from cola_learn.data.mnist import permuted, read_fashion_mnist, read_mnist
from cola_learn.tasks.task import SCALING_SAMPLE, Problem, Recipe, Source, Standardise, Task, online_rnn
from cola_learn.training import Plan, Sequences
from cola_learn.training.loop import Call

IMAGE_ENCODER = (16, 32, 64)  # 28 x 28 pixels become 4 x 4 positions
SPIKING = ("rlif", "radlif")
SPIKE_POWER = 0.1  # the inputs' mean square that the spiking cells' first weights suit


class Stills(Sequences):
    """Images, held as sequences of one step. A ConvRNN looks at each for its own number of steps."""

    def padded(self) -> Tensor:
        return super().padded()[0]

    def calls(self, layer: Any, plan: Plan, skip: int) -> Iterator[Call]:
        return (call._replace(steps=layer.steps) for call in super().calls(layer, plan, skip))


def any_cell(problem: Problem, recipe: Recipe, widths: tuple[int, ...] | None = None, **placement: Any) -> Any:
    """`widths` are a ConvRNN's encoder's."""
    if one_of("cell", recipe.cell, (*ck.cells.NAMES, "conv")) != "conv":
        if recipe.cell in SPIKING and recipe.lr is None and recipe.update_in_use == "normalized":
            # A falling rate may start above the layer's own, the more so the fewer steps a label is learnt from.
            lr = min(0.45, 20 / cast(Sequences, problem.train).lengths.mean()) * min(1, recipe.batch_size / 32) ** 0.5
            recipe = replace(recipe, lr=round(max(0.08, float(lr)), 2))
        if recipe.cell in SPIKING and recipe.lr is None and recipe.update_in_use == "adam":
            recipe = replace(recipe, lr=round(0.04 / recipe.num_layers * min(1, recipe.batch_size / 32) ** 0.5, 4))
        return online_rnn(problem, recipe, **placement)
    if recipe.num_layers != 1:
        raise ValueError(f"num_layers is {recipe.num_layers}, expected 1: a ConvRNN cannot be stacked")
    if recipe.rule_in_use != "cola" or recipe.window or recipe.memory or recipe.sequence_loss:
        raise ValueError("a ConvRNN learns by COLA alone; leave out --rule, --window, --memory and --sequence-loss")
    layer, options = dict(problem.layer), recipe.settings() | placement
    D, K = layer.pop("input_size"), layer.pop("output_size")
    return ck.ConvRNN(D, recipe.hidden_size, K, encoder=widths, **layer, **options)


def fit_scaling(data: Sequences, cell: str) -> Standardise:
    """Spikes and counts get no offset, so that silence stays 0."""
    sample = data[:: 1 + data.steps.numel() // SCALING_SAMPLE]
    steps = np.concatenate(
        [data.steps[start : start + n] for start, n in zip(sample.starts, sample.lengths, strict=True)]
    )
    power = SPIKE_POWER if cell in SPIKING else 1.0
    if steps.min() == 0 and not (steps % 1).any() and not isinstance(data, Stills):
        deviation = float(np.sqrt(np.mean(np.square(steps, dtype=np.float64)) / power))
        return Standardise(0.0, 1.0 if deviation == 0 or 0.9 < deviation < 1.1 else deviation)
    scaling = Standardise.fit(steps[None], per_feature=steps.ndim == 2).notes
    return Standardise(scaling["mean"], (np.array(scaling["deviation"]) / np.sqrt(power)).tolist())


def problem_of(
    arrays: Arrays,
    source: Source,
    layer: dict[str, Any],
    lengths: Any = (None, None),
    kind: type[Sequences] = Sequences,
) -> Problem:
    """Inputs are [N, T, D] or frames [N, T, C, Y, X], which all cells but "conv" take flattened."""
    parts, cell = [], source.recipe.cell
    for x, y, length in zip(arrays[::2], arrays[1::2], lengths, strict=True):
        if cell == "conv" and x.ndim != 5:
            raise ValueError(f'the inputs have shape {x.shape}, but the cell "conv" expects frames [N, T, C, Y, X]')
        data = kind.of(x if cell == "conv" else x.reshape(*x.shape[:2], -1), y)
        parts.append(data if length is None else replace(data, lengths=length))
    prepare = Standardise(**source.notes["inputs"]) if source.notes else fit_scaling(parts[0], cell)
    needless = prepare.notes == {"mean": 0, "deviation": 1}  # spikes then reach the kernel as bytes
    train, test = parts if needless else (replace(part, prepare=prepare) for part in parts)
    return Problem(train, test, layer | {"input_size": train.steps.shape[1]}, notes={"inputs": prepare.notes})


def load_events(name: str, source: Source) -> Problem:
    """A recording ends with its last event: the silence after it says nothing of its class."""
    arrays, edition, persons = read_counts(name, source.path)
    if source.notes.get("edition", edition) != edition:
        raise ValueError(f"these are {edition} files, but the model learnt from {source.notes['edition']} files")
    if source.notes and "edition" not in source.notes and edition == CIFAR_ORIGINAL:
        arrays = arrays._replace(
            x_train=format_1_cifar_layout(arrays.x_train), x_test=format_1_cifar_layout(arrays.x_test)
        )
    lengths = [x.shape[1] - np.flip(x.any((2, 3, 4)), 1).argmax(1) for x in arrays[::2]]
    problem = problem_of(arrays, source, {"output_size": EVENT_SETS[name].classes}, lengths)
    counts = f"read {len(arrays.y_train):,} training and {len(arrays.y_test):,} test recordings"
    return replace(
        problem,
        notes=problem.notes | ({"edition": edition} if edition else {}),
        groups={} if persons is None else {"speaker" if name == "shd" else "user": persons},
        description=f"{counts} from {edition} files" if edition else counts,
    )


def stills(arrays: Arrays, source: Source, permute: bool = False) -> Problem:
    if source.recipe.cell != "conv":
        raise ValueError(f'cell is {source.recipe.cell!r}, expected "conv": this task shows whole images')
    x_train, y_train, x_test, y_test = arrays
    if permute:
        x_train, x_test = permuted(x_train), permuted(x_test)
    arrays = Arrays(x_train[:, None, None], y_train, x_test[:, None, None], y_test)
    return problem_of(arrays, source, {"output_size": int(max(y_train.max(), y_test.max())) + 1}, kind=Stills)


def event_task(name: str, description: str, recipe: Recipe) -> Task:
    return Task(name, description, partial(load_events, name), recipe, any_cell)


TASKS = [
    event_task("n-mnist", "Classify digits seen by an event camera.", Recipe(cell="radlif", batch_size=32)),
    event_task("shd", "Classify spoken digits from cochlear spikes.", Recipe(cell="radlif", batch_size=32)),
    event_task("dvs-gesture", "Classify gestures seen by an event camera.", Recipe(cell="egru", batch_size=32)),
    event_task("dvs-cifar10", "Classify CIFAR-10 seen by an event camera.", Recipe(32, cell="conv", batch_size=32)),
    Task(
        "conv-fashion-mnist",
        "Classify Fashion-MNIST with a ConvRNN.",
        lambda source: stills(read_fashion_mnist(source.path), source),
        Recipe(64, cell="conv", epochs=3, batch_size=32),
        partial(any_cell, widths=IMAGE_ENCODER),
    ),
    Task(
        "conv-permuted-mnist",
        "Classify MNIST digits whose pixels are shuffled, with a ConvRNN.",
        lambda source: stills(read_mnist(source.path), source, permute=True),
        Recipe(64, cell="conv", epochs=2, batch_size=32),
        partial(any_cell, widths=IMAGE_ENCODER),
    ),
]
