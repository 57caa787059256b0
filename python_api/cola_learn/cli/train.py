"""cola-kernels train TASK"""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from typer import Option

import cola_kernels as ck
from cola_kernels.ops.backends import pick_backend
from cola_learn import training
from cola_learn.cli import common, ranks
from cola_learn.cli.resume import Bookmark
from cola_learn.plots import LearningCurve
from cola_learn.tasks import Recipe, Source, Task

LOSS_POINTS, SCORE_POINTS = 1000, 10  # the most on a learning curve


class Run(NamedTuple):
    """The options that are not part of the recipe."""

    data: Path | None = None
    validate: bool = False
    save: Path | None = None
    device: str = "cpu"
    backend: str = "auto"
    plot: Path | None = None
    rank: int = 0
    ranks: int = 1


def run_task(task: Task, recipe: Recipe, run: Run) -> dict[str, Any]:
    """Loads, trains, saves and scores. Returns what `--json` prints."""
    common.check_device(run.device)
    common.check_writable(run.save, run.plot)
    for path in filter(None, (run.save, run.plot)):
        if run.data and path.resolve() == run.data.resolve():
            raise ValueError(f"{path} is the data, which would be lost; write to another file")
    curve = LearningCurve(run.plot) if run.plot else None
    plan = replace(recipe.plan(), rank=run.rank, ranks=run.ranks)
    problem = task.load(Source(run.data, recipe, {}))
    data, held_out = (part.to(run.device) for part in problem.parts(run.validate))
    net = task.new_net(problem, recipe, run.backend, run.device)
    notes = {"task": task.name, "recipe": asdict(recipe), "data": problem.notes, "validate": run.validate}

    bookmark = Bookmark(run.save, notes | {"ranks": run.ranks})
    progress, history = bookmark.restore(net, run.device)
    progress = ranks.from_first_rank(progress, run.ranks)
    calls = training.train(net, data, plan, progress)
    with bookmark, common.progress_bar(task.name, visible=run.rank == 0) as show:
        for progress in calls:
            epoch = progress.done * plan.epochs
            show(progress.done, f"epoch {epoch:.1f}, loss {progress.loss:.4f}")
            if progress.done * LOSS_POINTS > len(history.losses):
                history.losses.append([epoch, progress.loss])
            if curve and len(history.scores) + 1 <= progress.done * SCORE_POINTS < SCORE_POINTS:
                history.scores.append([epoch, held_out.score(net)])
            bookmark.update(net, progress, history)
    if run.save:
        ck.save(net, run.save, notes=notes)
    bookmark.remove()

    result = common.scored(task.name, held_out, net, run.validate)
    if curve:
        scores = [*history.scores, [plan.epochs, result["score"]]]
        curve.draw(task.name, f"{result['split']} {result['metric']}", history.losses, scores)
    return result | {
        "ranks": run.ranks,
        "steps": run.ranks * progress.steps,
        "seconds": progress.seconds,
        "steps_per_second": run.ranks * progress.steps / progress.seconds,
        "backend": pick_backend(run.backend, torch.device(run.device)),
        "device": run.device,
        **asdict(recipe),
        **{name: getattr(net, name, None) for name in ("lr", "gain", "mu_max", "readout_lr_ratio")},
    }


def train_command(task: Task) -> Callable[..., None]:
    """A command whose defaults are the task's."""
    usual = task.recipe

    def command(
        data: common.Data = None,
        hidden_size: Annotated[int, Option("--hidden-size", "--hidden", min=1, max=2**14)] = usual.hidden_size,
        num_layers: Annotated[int, Option("--num-layers", "--layers", min=1)] = usual.num_layers,
        cell: Annotated[
            str, Option(help="tanh, rlif or radlif; for event data and npz, also egru or conv.")
        ] = usual.cell,
        epochs: Annotated[float, Option(help="Passes over the data; may be a fraction.")] = usual.epochs,
        batch_size: Annotated[int, Option(min=1, max=2**16)] = usual.batch_size,
        lr: Annotated[float | None, Option(help="The first learning rate; it falls linearly to 0.")] = None,
        gain: Annotated[float | None, Option(help="The scale of the first recurrent weights.")] = None,
        mu_max: Annotated[float | None, Option(help="The cap on the loop gain; 0 is one-step BPTT.")] = usual.mu_max,
        readout_lr_ratio: Annotated[float | None, Option(help="The readout's rate over lr.")] = usual.readout_lr_ratio,
        update: Annotated[str, Option(help="normalized, or the paper's plain sgd.")] = usual.update,
        seed: common.Seed = usual.seed,
        validate: common.Validate = False,
        save: common.Save = None,
        plot: Annotated[Path | None, Option(help="Draw the learning curve into this .png, .svg or .pdf.")] = None,
        device: common.Device = "cpu",
        backend: common.Backend = "auto",
        as_json: common.Json = False,
    ) -> None:
        if gain is None and cell == usual.cell:
            gain = usual.gain
        # The task's rate suits only its own cell and update, and is too noisy for a smaller batch.
        if lr is None and usual.lr and (cell, update) == (usual.cell, usual.update):
            lr = usual.lr * min(1, batch_size / usual.batch_size) ** 0.5
        recipe = Recipe(
            hidden_size, num_layers, cell, epochs, batch_size, lr, gain, mu_max, readout_lr_ratio, update, seed
        )
        with common.plain_errors(), ranks.joined(device) as place:
            if place.rank:
                save = plot = None
            run = Run(data, validate, save, place.device, backend, plot, place.rank, place.ranks)
            result = run_task(task, recipe, run)
        if place.rank:
            return
        common.report(
            result,
            as_json,
            common.score_line(result["split"], result["metric"], result["score"]),
            f"{result['steps']:,} steps in {result['seconds']:.2f} s: "
            f"{result['steps_per_second']:,.0f} steps per second ({result['backend']} on {device})",
        )

    return command
