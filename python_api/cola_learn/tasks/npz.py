"""The user's own sequences, learnt with the estimators' scaler and defaults."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cola_kernels import migrations
from cola_kernels.spec.checks import check_memory
from cola_learn.data.npz import AXES, Npz, read_npz
from cola_learn.estimators import defaults
from cola_learn.estimators.common import draw_seed
from cola_learn.estimators.resonator_net import ResonatorNet
from cola_learn.estimators.scaling import Scaler
from cola_learn.estimators.sequences import check_axes, in_windows
from cola_learn.tasks.cells import any_cell
from cola_learn.tasks.task import Problem, Recipe, Source, Task
from cola_learn.training import Sequences

SHOWN_LABELS = 6
LONGEST_CHOSEN_TAIL = 50  # steps; RadLIF's adaptation lasts 30 to 120


class Unscaled(Sequences):
    """For a ResonatorNet, which scales its own inputs and runs on the CPU."""

    def predict(self, net: Any) -> Tensor:
        return torch.from_numpy(net.outputs(self))

    def to(self, device: torch.device | str) -> Self:
        return self


def load_npz(source: Source) -> Problem:
    if source.path is None:
        raise ValueError("this task has no data of its own; name an .npz file with --data")
    notes = dict(migrations.upgrade_npz_notes(source.notes))
    file = read_npz(source.path, notes.get("classes"))
    layer, targets = _targets(file, notes)
    x_train, x_test = file.arrays[::2]
    recipe, frames = source.recipe, x_train.ndim == 5
    if recipe.cell == "conv" and not frames:
        raise ValueError(f'the inputs have shape {x_train.shape}, but the cell "conv" expects frames [N, T, C, Y, X]')
    parts = [_sequences(*each) for each in zip((x_train, x_test), targets, file.lengths, strict=True)]
    channels = parts[0].steps.shape[1]

    if not source.notes:
        if not (frames or file.states_axes):
            check_axes("x_train", parts[0], f"save {AXES}=True in the file, or False if it is right as it is")
        recipe, chosen = _choose(source, parts[0], frames)
        notes |= chosen
    train: Sequences
    test: Sequences
    if recipe.cell == defaults.RESONATORS:
        train, test = (Unscaled(**vars(part)) for part in parts)
    else:
        if len(notes["scaler"]["scale"]) not in (1, channels):
            raise ValueError(f"{source.path} has {channels} inputs to a step, expected {len(notes['scaler']['scale'])}")
        shape = x_train.shape[2:] if recipe.cell == "conv" else (-1,)
        scaler = Scaler.restored(notes["scaler"])
        tailed = (_with_tail(part, recipe.tail, scaler) for part in (parts[0], scaler.without_glitches(parts[1])))
        windowed = (in_windows(part, notes["window"]) for part in tailed)
        train, test = (replace(each, steps=each.steps.unflatten(1, shape), prepare=scaler) for each in windowed)
    return Problem(
        train=train,
        test=test,
        layer=layer | {"input_size": train.steps.shape[1]},
        notes=notes,
        description=_describe(file, recipe, notes["window"]),
        recipe=recipe,
    )


def _sequences(x: np.ndarray, y: np.ndarray, lengths: np.ndarray | None) -> Sequences:
    """Without their padding, and with frames flattened."""
    x = x.reshape(*x.shape[:2], -1)
    return Sequences.of(x if lengths is None else [each[:n] for each, n in zip(x, lengths, strict=True)], y)


def _targets(file: Npz, notes: dict[str, Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The layer's arguments, and y_train and y_test as it learns them. Adds to `notes` how they are coded."""
    y_train, y_test = file.arrays[1::2]
    if file.classes is not None:
        if len(file.classes) > defaults.MOST_CLASSES:
            raise ValueError(
                f"y has {len(file.classes):,} classes, expected at most {defaults.MOST_CLASSES:,}; "
                "save values to be fitted as floats"
            )
        notes["classes"] = file.classes
        return {"output_size": len(file.classes)}, [y_train, y_test]
    deviation = np.where(np.ptp(y_train, axis=0) > 0, y_train.std(0), 1)
    scaling = notes.setdefault("targets", {"mean": y_train.mean(0).tolist(), "deviation": deviation.tolist()})
    if len(scaling["mean"]) != y_train.shape[1]:
        raise ValueError(f"the file has {y_train.shape[1]} targets to a sequence, expected {len(scaling['mean'])}")
    targets = [(y - scaling["mean"]) / scaling["deviation"] for y in (y_train, y_test)]
    return {"output_size": y_train.shape[1], "loss": "mse"}, targets


def _choose(source: Source, data: Sequences, frames: bool) -> tuple[Recipe, dict[str, Any]]:
    """The recipe with what the user left open filled in, and notes: the scaler, and the time steps read at once."""
    recipe, channels = source.recipe, data.steps.shape[1]
    cell = defaults.choose_cell(recipe.cell, source.named - {"cell", "seed"}, data.lengths, channels)
    recipe = replace(recipe, cell=cell)
    if cell == defaults.RESONATORS:
        return recipe, {"window": 1}
    scaler = _fit_scaler(data, cell, frames)
    tail = _choose_tail(recipe, data, scaler) if recipe.tail is None else recipe.tail
    recipe = replace(recipe, tail=tail)
    if cell == "conv":
        return recipe, {"window": 1, "scaler": scaler.settings()}
    window = defaults.choose_window(cell, data.lengths, channels)
    lengths = -(-(data.lengths + tail) // window)
    if "epochs" not in source.named:
        recipe = replace(recipe, epochs=defaults.choose_epochs(cell, lengths, recipe.batch_size))
    if recipe.window is None:
        recipe = replace(recipe, window=defaults.credit_steps(cell, int(lengths.max())))
    tuned_for = Recipe(cell=cell).update_in_use
    if recipe.lr is None and recipe.update_in_use == tuned_for and not defaults.reads_spikes(cell):
        recipe = replace(recipe, lr=defaults.first_rate(cell, recipe.batch_size))
    return recipe, {"window": window, "scaler": scaler.settings()}


def _choose_tail(recipe: Recipe, data: Sequences, scaler: Scaler) -> int:
    """To hold its class through a silence, a net must sum up the whole sequence, and so it over-fits less.

    That takes a cell with a slow state, traces to teach it, and inputs whose rest is silence.
    """
    suits = recipe.cell == "radlif" and recipe.rule == "eprop" and recipe.sequence_loss != "last"
    if suits and data.metric == "accuracy" and not np.any(scaler.centre):
        return min(int(np.median(data.lengths)), LONGEST_CHOSEN_TAIL)
    return 0


def _with_tail(data: Sequences, tail: int | None, scaler: Scaler) -> Sequences:
    """Adds steps to each sequence that the scaler turns into zeros."""
    if not tail:
        return data
    check_memory("the sequences' tails", tail * len(data) * data.steps[0].nbytes, "use a shorter --tail")
    rest = torch.tensor(scaler.centre).to(data.steps.dtype).expand(tail, data.steps.shape[1])
    sequences = (data.steps[start : start + length] for start, length in zip(data.starts, data.lengths, strict=True))
    return Sequences.of([torch.cat([each, rest]) for each in sequences], data.targets)


def _fit_scaler(data: Sequences, cell: str, frames: bool) -> Scaler:
    """A frame's pixels are scaled together."""
    if frames:
        size = data.steps.shape[1]
        data = replace(data, steps=data.steps.reshape(-1, 1), starts=size * data.starts, lengths=size * data.lengths)
    scaler = defaults.new_scaler(cell, data.steps.shape[1])
    scaler.update(data)
    return scaler


def _describe(file: Npz, recipe: Recipe, window: int) -> str:
    x_train, y_train, x_test, _ = file.arrays
    lengths = file.lengths[0]
    steps = x_train.shape[1] if lengths is None else f"{lengths.min()} to {lengths.max()}"
    step = f"frames of {list(x_train.shape[2:])}" if x_train.ndim == 5 else f"{x_train.shape[2]} channels"
    lines = [f"read {len(x_train):,} training and {len(x_test):,} test sequences: {steps} steps, {step}"]
    if file.classes is None:
        hint = "" if (y_train % 1).any() else "; save them as integers if they are classes"
        lines.append(f"the targets are floats, so they are values to fit, {y_train.shape[1]} to a sequence{hint}")
    else:
        shown = ", ".join(map(repr, file.classes[:SHOWN_LABELS])) + ", ..." * (len(file.classes) > SHOWN_LABELS)
        lines.append(f"the targets are {len(file.classes)} classes: {shown}")
        if unseen := len(file.classes) - len(np.unique(y_train)):
            lines[-1] += f"; y_train lacks {unseen} of them"
    if file.other_keys:
        lines.append(f"not learnt from: {', '.join(file.other_keys)}")
    if recipe.cell == defaults.RESONATORS:
        return "\n".join([*lines, "the model is a fixed net of resonators, fitted in closed form on the CPU"])
    tail = f", and then {recipe.tail} silent steps" if recipe.tail else ""
    return "\n".join([*lines, f"the model is a trained {recipe.cell} net that reads {window} steps at a time{tail}"])


def build(problem: Problem, recipe: Recipe, backend: str, device: str) -> Any:
    if recipe.cell != defaults.RESONATORS:
        return any_cell(problem, recipe, backend=backend, device=device)
    net = ResonatorNet(**problem.layer, seed=draw_seed(recipe.seed % 2**32))
    net.backend = backend
    return net


NPZ = Task("npz", "Learn your own sequences, from an .npz file.", load_npz, Recipe(cell="auto", batch_size=32), build)
