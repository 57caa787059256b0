"""The options of `cola-kernels train TASK`."""

from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from cola_kernels import cells
from cola_learn.cli import common, ranks
from cola_learn.cli.train import Run, run_task
from cola_learn.tasks import Recipe, Task
from cola_learn.tasks.npz import NPZ
from cola_learn.tasks.recipe import choose

CELL_HELP = f"{', '.join(cells.NAMES)}, or for frames conv. A dense tanh layer goes on top of lru."
GROUP_HELP = "Hold out each group of the training data in turn, such as each speaker, and give the mean score."
TAIL_HELP = "Silent steps after each sequence, through which the net must hold its answer."
MOST_TAIL = 1000


def tuned_options(task: Task) -> str:
    """For the help: the task's recipes, as the options that would give them."""
    lines = []
    for recipe in task.recipes:
        options = {name: value for name, value in asdict(recipe).items() if value not in (None, 0)}
        lines.append(" ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items()))
    return "\n\n".join(["The defaults are the first line that suits your --cell and --rule:", *lines])


def train_command(task: Task) -> Callable[..., None]:
    def command(
        data: common.Data = None,
        hidden_size: Annotated[int | None, Option("--hidden-size", "--hidden", min=1, max=2**14)] = None,
        num_layers: Annotated[int | None, Option("--num-layers", "--layers", min=1, max=255)] = None,
        cell: Annotated[str | None, Option(help=CELL_HELP)] = None,
        rule: Annotated[str | None, Option(help="cola, bptt (truncated at the window) or eprop.")] = None,
        window: Annotated[int | None, Option(min=1, help="Steps between updates.")] = None,
        memory: Annotated[float | None, Option(help="The longest time scale of gru, lstm or lru, in steps.")] = None,
        sequence_loss: Annotated[str | None, Option(help="Score a sequence's target at all steps, or last.")] = None,
        epochs: Annotated[float | None, Option(help="Passes over the data; may be a fraction.")] = None,
        batch_size: Annotated[int | None, Option(min=1, max=2**16)] = None,
        lr: Annotated[float | None, Option(help="The first learning rate; it falls linearly to 0.")] = None,
        gain: Annotated[float | None, Option(help="The scale of the first recurrent weights.")] = None,
        mu_max: Annotated[float | None, Option(help="The cap on COLA's loop gain; 0 is one-step BPTT.")] = None,
        readout_lr_ratio: Annotated[float | None, Option(help="The readout's rate over lr.")] = None,
        readout_decay: Annotated[float | None, Option(help="What a step leaves of the readout's trace.")] = None,
        weight_decay: Annotated[float | None, Option()] = None,
        update: Annotated[str | None, Option(help="normalized, adam, or the paper's plain sgd.")] = None,
        length: Annotated[int | None, Option(help="Steps in a sequence.", hidden=not task.recipe.length)] = None,
        tail: Annotated[int | None, Option(min=0, max=MOST_TAIL, help=TAIL_HELP, hidden=task is not NPZ)] = None,
        seed: common.Seed = 0,
        validate: common.Validate = False,
        group: Annotated[str | None, Option(help=GROUP_HELP)] = None,
        folds: Annotated[int, Option(min=2, help="With --group, the most parts that the groups are dealt into.")] = 10,
        save: common.Save = None,
        plot: Annotated[Path | None, Option(help="Draw the learning curve into this .png, .svg or .pdf.")] = None,
        device: common.Device = "cpu",
        backend: common.Backend = "auto",
        as_json: common.Json = False,
    ) -> None:
        given = dict(locals())
        named = {field.name: given[field.name] for field in fields(Recipe) if given[field.name] is not None}
        with common.plain_errors(), ranks.joined(device) as place:
            if length is not None and not task.recipe.length:
                raise ValueError(f"--length is for tasks that make their own sequences, and {task.name} does not")
            if tail is not None and task is not NPZ:
                raise ValueError(f"--tail is for the task npz, and has no effect on {task.name}")
            if group and (save or plot):
                raise ValueError("--group trains one net for each fold; leave out --save and --plot")
            run = Run(
                data=data,
                named=frozenset(named),
                validate=validate,
                group=group,
                folds=folds,
                save=None if place.rank else save,
                plot=None if place.rank else plot,
                backend=backend,
                place=place,
            )
            result = run_task(task, choose(task.recipes, named), run)
        if place.rank == 0:
            common.report(result, as_json, *_lines(result))
            if task.better and not {"cell", "rule"} & named.keys():
                typer.echo(f"{task.better} usually scores better on this task", err=True)

    return command


def _lines(result: dict[str, Any]) -> list[str]:
    metric = result["metric"]
    lines = [
        common.score_line(f"{result['group']} {', '.join(fold['groups'])} held out,", metric, fold["score"])
        for fold in result.get("folds", ())
    ]
    return [
        *lines,
        common.score_line(("mean " if lines else "") + result["split"], metric, result["score"]),
        f"{result['steps']:,} steps in {result['seconds']:.2f} s: {result['steps_per_second']:,.0f} steps per second "
        f"({result['cell']} by {result['rule'] or 'least squares'}, {result['backend']} on {result['device']})",
    ]
