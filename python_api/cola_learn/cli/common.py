"""What the subcommands share: options, the progress bar, results and errors.

Results go to standard output and all else to standard error, so `--json` can be piped.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import rich.console
import rich.progress
import torch
import typer

from cola_kernels.checkpoint import read_notes
from cola_learn.training import Dataset

Data = Annotated[
    Path | None, typer.Option(help="The data's folder, archive or file. Without it, a public set is downloaded.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of the first weights and of the data's order.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Save = Annotated[Path | None, typer.Option(help="Write the trained model to this file.")]
Validate = Annotated[bool, typer.Option("--validate", help="Score on validation data, not on the test set.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:1 and so on.")]
Backend = Annotated[str, typer.Option(help="auto, cpp, triton or reference.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turns the errors that a user can put right into one line and exit status 1. Also works as a decorator."""
    try:
        yield
    except (ValueError, OSError, FloatingPointError, ModuleNotFoundError, MemoryError) as error:
        typer.echo(f"error: {str(error) or 'out of memory'}", err=True)
        raise typer.Exit(1) from None
    except RuntimeError as error:
        if not (asked := re.search(r"tried to allocate ([\d.]+ \w+)", str(error), re.IGNORECASE)):
            raise
        typer.echo(f"error: there is no memory left for {asked[1]}; lower the sizes or --batch-size", err=True)
        raise typer.Exit(1) from None


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use --device {device}: {str(error).splitlines()[0]}") from None


def bookmark_path(model: Path) -> Path:
    """Where an unfinished run is kept."""
    return model.with_name(model.name + ".resume")


def check_writable(model: Path | None, picture: Path | None = None, data: Path | None = None) -> None:
    """So that a mistake in a path shows before the training. An output may replace only one of its own kind."""
    outputs = {"model": model, "unfinished run": model and model.name and bookmark_path(model), "picture": picture}
    taken = {data.resolve(): "data"} if data else {}
    for kind, path in outputs.items():
        if not path:
            continue
        if path.exists() and not path.is_file():
            raise IsADirectoryError(f"cannot write {path}: it is a folder or a device, expected a file name")
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
        if not os.access(path.parent, os.W_OK):
            raise PermissionError(f"cannot write {path}: the folder {path.parent} is read-only")
        if (other := taken.setdefault(path.resolve(), kind)) != kind:
            raise ValueError(f"{path} is the {other}, which would be lost; write the {kind} to another file")
        if path.exists() and path.stat().st_size and _held_in(path) != (None if kind == "picture" else kind):
            raise ValueError(
                f"{path} holds no {kind}, and what it does hold would be lost; move it or use another name"
            )


def _held_in(path: Path) -> str | None:
    """Which kind of checkpoint a file is, if any."""
    try:
        return "unfinished run" if "progress" in read_notes(path) else "model"
    except ValueError:
        return None


@contextmanager
def progress_bar(title: str, visible: bool = True) -> Iterator[Callable[[float, str], None]]:
    """Gives a function that takes the share done, from 0 to 1, and a few words to show beside it."""
    columns = rich.progress.Progress.get_default_columns()
    note = rich.progress.TextColumn("{task.fields[note]}", markup=False)
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(*columns, note, console=console, refresh_per_second=4, disable=not visible) as bar:
        row = bar.add_task(title, total=1, note="")
        yield lambda done, words: bar.update(row, completed=done, note=words)


def report(result: dict[str, Any], as_json: bool, *lines: str) -> None:
    typer.echo(json.dumps(result) if as_json else "\n".join(lines))


def scored(task: str, data: Dataset, net: Any, validate: bool) -> dict[str, Any]:
    return {
        "task": task,
        "split": "validation" if validate else "test",
        "metric": data.metric,
        "score": data.score(net),
    }


def score_line(split: str, metric: str, score: float) -> str:
    if metric == "accuracy":
        return f"{split} accuracy: {score:.2%}"
    return f"{split} loss: {score:.4f} nats" if metric == "nats" else f"{split} MSE: {score:.3g}"
