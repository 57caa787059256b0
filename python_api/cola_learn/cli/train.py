"""cola-kernels train TASK"""

import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import typer

import cola_kernels as ck
from cola_kernels.ops.backends import pick_backend
from cola_learn import training
from cola_learn.cli import common, ranks
from cola_learn.cli.resume import Bookmark, History
from cola_learn.plots import LearningCurve
from cola_learn.tasks import Problem, Recipe, Source, Task
from cola_learn.tasks.groups import folds
from cola_learn.training import Dataset, Progress

LOSS_POINTS, SCORE_POINTS = 1000, 10  # the most on a learning curve
LAYER_DEFAULTS = ("window", "sequence_loss", "lr", "gain", "mu_max", "readout_lr_ratio", "readout_decay", "update")


class Run(NamedTuple):
    """The options that are not part of the recipe."""

    data: Path | None = None
    named: frozenset[str] = frozenset()  # the fields of the recipe that the user gave
    validate: bool = False
    group: str | None = None
    folds: int = 10
    save: Path | None = None
    plot: Path | None = None
    backend: str = "auto"
    place: ranks.Place = ranks.Place("cpu")


class Trained(NamedTuple):
    net: Any
    progress: Progress
    scored: dict[str, Any]


def run_task(task: Task, recipe: Recipe, run: Run) -> dict[str, Any]:
    """Loads, trains, saves and scores. Returns what `--json` prints."""
    common.check_device(run.place.device)
    common.check_writable(run.save, run.plot, data=run.data)
    curve = LearningCurve(run.plot) if run.plot else None
    recipe.plan()  # checks the budget before the data is read
    problem = task.load(Source(run.data, recipe, {}, run.named))
    recipe = problem.recipe or recipe
    if problem.description and run.place.rank == 0:
        typer.echo(problem.description, err=True)

    if run.group is None:
        runs = [_train(task, problem, recipe, run, problem.parts(run.validate), curve)]
        result = runs[0].scored
    else:
        parts = list(folds(problem, task.data_file(run.data), run.group, run.folds))
        runs = [_train(task, problem, recipe, run._replace(validate=True), fold[1:], None) for fold in parts]
        scores = [each.scored["score"] for each in runs]
        by_fold = [{"groups": fold.groups, "score": score} for fold, score in zip(parts, scores, strict=True)]
        result = runs[0].scored | {"score": fmean(scores), "group": run.group, "folds": by_fold}

    steps = run.place.ranks * sum(each.progress.steps for each in runs)
    seconds = sum(each.progress.seconds for each in runs)
    net, device = runs[0].net, run.place.device
    backend, device = getattr(net, "runs_on", (pick_backend(run.backend, torch.device(device)), device))
    return result | {
        "ranks": run.place.ranks,
        "steps": steps,
        "seconds": seconds,
        "steps_per_second": steps / seconds,
        "backend": backend,
        "device": device,
        **asdict(recipe),
        **{name: getattr(net, name, None) for name in LAYER_DEFAULTS},
        "rule": None if hasattr(net, "fit_all") else recipe.rule_in_use,
    }


def _train(
    task: Task, problem: Problem, recipe: Recipe, run: Run, parts: tuple[Dataset, Dataset], curve: LearningCurve | None
) -> Trained:
    device, rank, rank_count = run.place
    data, held_out = (part.to(device) for part in parts)
    net = task.new_net(problem, recipe, run.backend, device)
    notes = {"task": task.name, "recipe": asdict(recipe), "data": problem.notes, "validate": run.validate}
    if hasattr(net, "fit_all"):  # solved in closed form, so there is nothing to resume
        start = time.perf_counter()
        net.fit_all(data)
        progress, history = Progress(done=1, steps=1, seconds=time.perf_counter() - start), History()
    else:
        bookmark = Bookmark(run.save, notes | {"ranks": rank_count}, parts[0])
        progress, history = bookmark.restore(net, device)
        progress = ranks.from_first_rank(progress, rank_count)
        calls = training.train(net, data, replace(recipe.plan(), rank=rank, ranks=rank_count), progress)
        with bookmark, common.progress_bar(task.name, visible=rank == 0) as show:
            for progress in calls:
                epoch = progress.done * recipe.epochs
                show(progress.done, f"epoch {epoch:.1f}, loss {progress.loss:.4f}")
                if progress.done * LOSS_POINTS > len(history.losses):
                    history.losses.append([epoch, progress.loss])
                if curve and len(history.scores) + 1 <= progress.done * SCORE_POINTS < SCORE_POINTS:
                    history.scores.append([epoch, held_out.score(net)])
                bookmark.update(net, progress, history)
    if run.save:
        ck.save(net, run.save, notes=notes)
        common.bookmark_path(run.save).unlink(missing_ok=True)

    scored = common.scored(task.name, held_out, net, run.validate)
    if curve:
        scores = [*history.scores, [recipe.epochs, scored["score"]]]
        curve.draw(task.name, f"{scored['split']} {scored['metric']}", history.losses, scores)
    return Trained(net, progress, scored)
