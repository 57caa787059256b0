"""Validation by group: no speaker, say, is on both sides."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from cola_learn.data.files import unpacking
from cola_learn.tasks.task import Problem
from cola_learn.training import Sequences


class Fold(NamedTuple):
    groups: list[str]  # those held out
    train: Sequences
    held_out: Sequences


def folds(problem: Problem, path: Path | None, key: str, most: int) -> Iterator[Fold]:
    """Holds out each group of the training set in turn. More than `most` groups are dealt into that many folds."""
    names, group_of = np.unique(_groups(problem, path, key).astype(str), return_inverse=True)
    if len(names) < 2:
        raise ValueError(f"every training sequence has the {key} {names[0]}, expected at least two groups")
    count, data = min(most, len(names)), cast(Sequences, problem.train)
    for fold in range(count):
        held = group_of % count == fold
        yield Fold(names[fold::count].tolist(), data[np.flatnonzero(~held)], data[np.flatnonzero(held)])


def _groups(problem: Problem, path: Path | None, key: str) -> np.ndarray:
    if key in problem.groups:
        return problem.groups[key]
    if not (isinstance(problem.train, Sequences) and path and path.is_file() and path.suffix.lower() == ".npz"):
        known = f"--group {' or '.join(problem.groups)}" if problem.groups else f"an .npz file with {key}_train"
        raise ValueError(f"this data has no groups named {key!r}, expected {known}")
    with unpacking(str(path)), np.load(path, allow_pickle=False) as file:
        names = {name.lower(): name for name in file.files}
        if (wanted := f"{key}_train".lower()) not in names:
            raise ValueError(f"{path} lacks {key}_train; it holds {', '.join(file.files)}")
        groups = file[names[wanted]].squeeze()
    if groups.shape != (count := len(problem.train),):
        raise ValueError(f"{key}_train has shape {groups.shape}, expected one group for each of {count} sequences")
    if groups.dtype.kind == "f" and np.isnan(groups).any():
        raise ValueError(f"{key}_train[{np.isnan(groups).argmax()}] is nan, expected a group for every sequence")
    return groups
