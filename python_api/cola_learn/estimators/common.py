"""What the estimators share: reading arrays as people have them, and seeding a net."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

# Values are scaled in float64, where the square of a larger one could overflow.
LIMIT = 1e100

_seeding = threading.Lock()


@contextmanager
def seeded(random_state: Any) -> Iterator[int]:
    """Seeds torch's generator for the block alone, and gives the seed."""
    seed = int(check_random_state(random_state).randint(2**31 - 1))
    with _seeding, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        yield seed


def numbers(name: str, data: Any) -> np.ndarray:
    """`data` as an array of real numbers, without a copy where it is one. Whatever marks a gap becomes NaN."""
    if type(data) is np.ndarray and data.dtype.kind in "biuf":
        return data
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu()
        data = data.float() if data.dtype == torch.bfloat16 else data
    try:
        array = np.asarray(data)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"it holds {array.dtype}")
        if array.dtype.kind == "O":
            array = data.to_numpy(float, na_value=np.nan) if hasattr(data, "iloc") else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a dense array of real numbers ({error}); drop or encode the rest") from None
    return np.where(np.ma.getmaskarray(data), np.nan, array) if np.ma.isMaskedArray(data) else array


def check_range(name: str, values: np.ndarray) -> None:
    """NaN, which is a gap, passes."""
    if values.dtype.kind != "f" or not values.size:
        return
    ends = (values.item(),) if values.size == 1 else (np.fmin.reduce(values, None), np.fmax.reduce(values, None))
    if float(ends[0]) < -LIMIT or float(ends[-1]) > LIMIT:
        position = np.argwhere(np.abs(values) > np.float64(LIMIT))[0].tolist()
        raise ValueError(
            f"{name}{position} is {values[tuple(position)]}, expected a value within +-{LIMIT:g}, or NaN for a gap; "
            "nothing was changed"
        )


def column_names(data: Any) -> list[Any] | None:
    return list(data.columns) if hasattr(data, "columns") else None


def in_order(name: str, data: Any, expected: list[Any] | None) -> Any:
    """A data frame with its columns in the order of the first one seen."""
    found = None if expected is None else column_names(data)
    if found is None or expected is None or found == expected:
        return data
    if set(found) != set(expected):
        raise ValueError(f"{name} has the columns {found}, expected {expected} as before")
    return data[expected]


def known_classes(labels: np.ndarray, given: Any, earlier: np.ndarray | None) -> np.ndarray:
    """A classifier's sorted classes: those of earlier calls, or else those given, or else those in `labels`."""
    if earlier is not None and given is not None and not np.array_equal(np.unique(given), earlier):
        raise ValueError(f"classes is {given}, expected {earlier} as in the first call")
    present = np.unique(labels)
    classes = earlier if earlier is not None else present if given is None else np.unique(given)
    if len(classes) < 2:
        raise ValueError(f"there is only one class, {classes}, expected at least two; partial_fit takes `classes`")
    if len(new := np.setdiff1d(present, classes)):
        raise ValueError(f"y has the new labels {new}, expected {classes}; give partial_fit all `classes` at first")
    return classes
