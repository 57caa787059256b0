"""Keeps an unfinished run in a file, so that the same command goes on from where it stopped."""

import signal
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Self

import torch
import typer

import cola_kernels as ck
from cola_kernels.checkpoint import read_notes
from cola_learn.cli.common import bookmark_path
from cola_learn.training import Dataset, Progress

SECONDS_BETWEEN_SAVES = 10


@dataclass
class History:
    """Points [epoch, value] for the learning curve."""

    losses: list[list[float]] = field(default_factory=list)
    scores: list[list[float]] = field(default_factory=list)


class Bookmark:
    """`model`.resume holds the run until it ends. Inside `with`, Ctrl-C and SIGTERM wait for the next `update`."""

    def __init__(self, model: Path | None, notes: dict[str, Any], data: Dataset) -> None:
        self.path = model and bookmark_path(model)
        self.notes: dict[str, Any] = notes | {"training data": data.checksum()} if model else notes
        self.saved_at = time.monotonic()
        self.handlers: dict[int, Any] = {}
        self.stopped_by = 0

    def restore(self, net: Any, device: str) -> tuple[Progress, History]:
        """Loads the unfinished run into `net`, if there is one."""
        if not (self.path and self.path.exists() and self.path.stat().st_size):
            return Progress(), History()
        theirs, ours = (notes.get("recipe", {}) | notes for notes in (read_notes(self.path), self.notes))
        differing = [name for name in ours if name != "recipe" and theirs.get(name, ours[name]) != ours[name]]
        if differing:
            raise ValueError(
                f"{self.path} holds an unfinished run that differs in its {', '.join(differing)}; "
                "repeat that run's command to finish it, or delete the file to start afresh"
            )
        net.load_state_dict(ck.load(self.path).state_dict())
        progress = Progress(**theirs["progress"])
        if progress.state is not None:
            progress = progress._replace(state=torch.as_tensor(progress.state, device=device))
        typer.echo(f"resuming from {progress.done:.0%}", err=True)
        return progress, History(**theirs["history"])

    def update(self, net: Any, progress: Progress, history: History) -> None:
        """To be called between two calls of the layer."""
        stopped_by = self.stopped_by
        if self.path and (stopped_by or time.monotonic() - self.saved_at >= SECONDS_BETWEEN_SAVES):
            ck.save(net, self.path, notes=self.notes | {"progress": progress._asdict(), "history": vars(history)})
            self.saved_at = time.monotonic()
        if stopped_by:
            typer.echo(f"stopped at {progress.done:.0%}; run the same command to go on", err=True)
            raise typer.Exit(128 + stopped_by)

    def __enter__(self) -> Self:
        if self.path:
            self.handlers = {number: signal.signal(number, self._stop) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: Any) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self.stopped_by = number
        self.__exit__()  # a second signal stops at once
