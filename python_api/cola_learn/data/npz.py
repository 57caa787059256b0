"""Sequences in a NumPy .npz file."""

import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from cola_kernels.spec.losses import LIMIT
from cola_learn.data.files import Arrays, unpacking

KEYS = ("x_train", "y_train", "x_test", "y_test")
LENGTHS = ("length_train", "length_test")


class Npz(NamedTuple):
    arrays: Arrays  # x is [N, T, D] or frames [N, T, C, Y, X]; y is class ids [N], or real values [N, K]
    classes: list[Any] | None  # the label of each class id; None for real values
    lengths: tuple[np.ndarray | None, np.ndarray | None]  # of the training and the test sequences


def read_npz(path: Path, classes: list[Any] | None = None) -> Npz:
    """Whole numbers, text and one-hot rows are class labels. `classes` fixes their order; by default it is sorted."""
    held = _load(path)
    try:
        inputs, labels, lengths = zip(*(_split(held, split) for split in ("train", "test")), strict=True)
        if inputs[0].shape[2:] != inputs[1].shape[2:]:
            raise ValueError(
                f"x_test has steps of shape {inputs[1].shape[2:]}, expected {inputs[0].shape[2:]} like x_train"
            )
        if labels[0].shape[1:] != labels[1].shape[1:]:
            raise ValueError(f"y_test has shape {labels[1].shape}, which does not go with y_train's {labels[0].shape}")
        y, classes = _targets(np.concatenate(labels), classes)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    count = len(labels[0])
    return Npz(Arrays(inputs[0], y[:count], inputs[1], y[count:]), classes, lengths)


def _load(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}, expected an .npz file")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is empty, cut short or not an .npz file; write one with numpy.savez")
    with unpacking(str(path)):
        try:
            with np.load(path, allow_pickle=False) as file:
                names = {name.lower(): name for name in file.files}
                held = {key: np.asarray(file[names[key]]) for key in KEYS + LENGTHS if key in names}
        except (MemoryError, SyntaxError, TokenError) as error:
            raise ValueError(f"{path} is damaged, or too large for the memory: {error}") from None
        except ValueError as error:
            raise ValueError(
                f"cannot read {path}: {error}. Expected plain arrays; pad sequences of unequal length, "
                "and give length_train and length_test"
            ) from None
    if missing := [key for key in KEYS if key not in held]:
        raise ValueError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(names.values()) or 'nothing'}")
    return held


def _split(held: dict[str, np.ndarray], split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    x, y, lengths = held[f"x_{split}"], held[f"y_{split}"], held.get(f"length_{split}")
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 5 or not x.size:
        raise ValueError(f"x_{split} is {x.dtype} {x.shape}, expected numbers [N, T, D] or frames [N, T, C, Y, X]")
    if y.dtype.kind not in "biufUS" or y.ndim not in (1, 2) or len(y) != len(x) or not y.size:
        raise ValueError(f"y_{split} is {y.dtype} {y.shape}, expected one target for each of the {len(x)} sequences")
    if lengths is not None:
        if lengths.shape != (len(x),) or not np.isin(lengths, np.arange(1, x.shape[1] + 1)).all():
            raise ValueError(f"length_{split} is {lengths}, expected {len(x)} whole numbers from 1 to {x.shape[1]}")
        lengths = lengths.astype(int)
    for name, values in ((f"x_{split}", x), (f"y_{split}", y)):
        if values.dtype.kind == "f":
            bad = ~(np.abs(values) <= min(LIMIT, float(np.finfo(values.dtype).max)))
            if values is x and lengths is not None:
                bad[np.arange(x.shape[1]) >= lengths[:, None]] = False
            if bad.any():
                position = [int(i) for i in np.unravel_index(bad.argmax(), bad.shape)]
                raise ValueError(f"{name}{position} is {values[*position]}, expected a finite value within +-{LIMIT:g}")
    return np.expand_dims(x, 2) if x.ndim in (2, 4) else x, y.reshape(len(y), -1), lengths


def _targets(y: np.ndarray, classes: list[Any] | None) -> tuple[np.ndarray, list[Any] | None]:
    if y.dtype.kind in "US":
        if y.shape[1] > 1:
            raise ValueError(f"each sequence has {y.shape[1]} labels, expected one")
        y = y.astype(str)
    elif y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        y = y.argmax(1)
    elif y.dtype.kind == "f" and (y.shape[1] > 1 or (y % 1).any()):
        return y.astype(np.float64), None
    elif y.shape[1] > 1:
        raise ValueError(f"each sequence has {y.shape[1]} labels, expected one; save values to be fitted as floats")
    found, ids = np.unique(y.ravel(), return_inverse=True)
    place = {label: index for index, label in enumerate(classes or found.tolist())}
    if unknown := [label for label in found.tolist() if label not in place]:
        raise ValueError(f"it has the label {unknown[0]!r}, expected one that the model knows: {classes}")
    return np.array([place[label] for label in found.tolist()])[ids], list(place)
