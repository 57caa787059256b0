"""Sequences in a NumPy .npz file."""

import re
import zipfile
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from cola_kernels.spec.losses import LIMIT
from cola_learn.data.files import Arrays, unpacking
from cola_learn.estimators.common import check_spelling

KEYS = ("x_train", "y_train", "x_test", "y_test")
LENGTHS = ("length_train", "length_test")
AXES = "channels_first"

_LENGTH = re.compile(r"(?<![a-z])(seq|train|test)?(lengths?|lens?)(train|test)?(?![a-z])", re.IGNORECASE)


class Npz(NamedTuple):
    arrays: Arrays  # x is [N, T, D] or frames [N, T, C, Y, X]; y is class ids [N], or real values [N, K]
    classes: list[Any] | None  # the label of each class id; None for real values
    lengths: tuple[np.ndarray | None, np.ndarray | None]  # of the training and the test sequences
    states_axes: bool  # whether the file says where its channels are
    other_keys: list[str]


def read_npz(path: Path, classes: list[Any] | None = None) -> Npz:
    """Integers, text and one-hot rows are class labels, and other floats are values.

    `classes` are a model's labels, in its order. Whole floats are then labels too.
    """
    held, other_keys = _load(path)
    try:
        inputs, labels, lengths = zip(*(_split(held, split) for split in ("train", "test")), strict=True)
        if inputs[0].shape[2:] != inputs[1].shape[2:]:
            raise ValueError(
                f"x_test has steps of shape {inputs[1].shape[2:]}, expected {inputs[0].shape[2:]} like x_train"
            )
        if labels[0].shape[1:] != labels[1].shape[1:]:
            raise ValueError(f"y_test has shape {labels[1].shape}, which does not go with y_train's {labels[0].shape}")
        y_train, y_test, classes = _targets(labels[0], labels[1], classes)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    arrays = Arrays(inputs[0], y_train, inputs[1], y_test)
    return Npz(arrays=arrays, classes=classes, lengths=lengths, states_axes=AXES in held, other_keys=other_keys)


def _load(path: Path) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays by their usual keys, and the file's other keys."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}, expected an .npz file")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is empty, cut short or not an .npz file; write one with numpy.savez")
    with unpacking(str(path)):
        try:
            with np.load(path, allow_pickle=False) as file:
                names = {_usual_key(name): name for name in file.files}
                held = {key: np.asarray(file[names[key]]) for key in (*KEYS, *LENGTHS, AXES) if key in names}
        except (MemoryError, SyntaxError, TokenError) as error:
            raise ValueError(f"{path} is damaged, or too large for the memory: {error}") from None
        except ValueError as error:
            raise ValueError(
                f"cannot read {path}: {error}. Expected plain arrays; pad sequences of unequal length, "
                "and give length_train and length_test"
            ) from None
    if missing := [key for key in KEYS if key not in held]:
        raise ValueError(f"{path} lacks {', '.join(missing)}; it holds {', '.join(names.values()) or 'nothing'}")
    others = [name for key, name in names.items() if key not in held]
    if len(present := [key for key in LENGTHS if key in held]) == 1:
        raise ValueError(f"{path} has {names[present[0]]} alone, expected both {' and '.join(LENGTHS)}, or neither")
    if not present and (near := [name for name in others if _LENGTH.search(name)]):
        raise ValueError(f"{path} has {near[0]}, expected the sequences' lengths as {' and '.join(LENGTHS)}")
    return held, others


def _usual_key(name: str) -> str:
    """Case does not matter, and train_lengths or seq_len_train is length_train."""
    split = re.search("train|test", name.lower())
    return f"length_{split[0]}" if split and _LENGTH.search(name) else name.lower()


def _split(held: dict[str, np.ndarray], split: str) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    x, y, lengths = held[f"x_{split}"], held[f"y_{split}"], held.get(f"length_{split}")
    if x.dtype.kind not in "biuf" or not 2 <= x.ndim <= 5 or not x.size:
        raise ValueError(f"x_{split} is {x.dtype} {x.shape}, expected numbers [N, T, D] or frames [N, T, C, Y, X]")
    if x.ndim == 3 and held.get(AXES, np.False_).any():
        x = x.swapaxes(1, 2)
    if y.dtype.kind == "f" and y.ndim > 1 and y.shape[1] == x.shape[1] > 1 and not _is_one_hot(y):
        raise ValueError(
            f"y_{split} has shape {y.shape}, which is a target at each step, expected one for each sequence; "
            "if it is one vector for each, save it as [N, 1, K]"
        )
    y = y[:, 0] if y.ndim == 3 and y.shape[1] == 1 else y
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


def _is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def _targets(
    train: np.ndarray, test: np.ndarray, classes: list[Any] | None
) -> tuple[np.ndarray, np.ndarray, list[Any] | None]:
    """y_train's type decides, unless y_test has fractions."""
    train, test = (y.astype(str) if y.dtype.kind == "S" else y for y in (train, test))
    if (train.dtype.kind == "U") != (test.dtype.kind == "U"):
        raise ValueError(f"y_train is {train.dtype} and y_test is {test.dtype}, expected text in both or in neither")
    if train.dtype.kind != "U":
        if _is_one_hot(train) and _is_one_hot(test):
            train, test = train.argmax(1)[:, None], test.argmax(1)[:, None]
        elif (train.dtype.kind == "f" and classes is None) or (train % 1).any() or (test % 1).any():
            return train.astype(np.float64), test.astype(np.float64), None
    if train.shape[1] > 1:
        raise ValueError(f"each sequence has {train.shape[1]} labels, expected one; save values to be fitted as floats")

    learnt, tested = np.unique(train).tolist(), np.unique(test).tolist()
    check_spelling("y_test", tested, classes or learnt)
    if classes is None and set(learnt).isdisjoint(tested):
        raise ValueError(f"y_test has the labels {tested[:5]}, expected some of y_train's, such as {learnt[:5]}")
    found, ids = np.unique(np.concatenate([train, test]).ravel(), return_inverse=True)
    place = {label: index for index, label in enumerate(classes or found.tolist())}
    if unknown := [label for label in found.tolist() if label not in place]:
        raise ValueError(f"it has the label {unknown[0]!r}, expected one that the model knows: {classes}")
    ids = np.array([place[label] for label in found.tolist()])[ids]
    return ids[: len(train)], ids[len(train) :], list(place)
