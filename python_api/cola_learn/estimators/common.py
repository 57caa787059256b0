"""What the estimators share: reading arrays as people have them, and seeding a net."""

import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch

# Values are scaled in float64, where the square of a larger one could overflow.
LIMIT = 1e100

_seeding = threading.Lock()


class PlainState:
    """For parts whose attributes are all plain values, arrays or public models, so that no file names the class."""

    def state(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Self:
        part = cls.__new__(cls)
        vars(part).update(state)
        return part


def draw_seed(random_state: Any) -> int:
    """Takes what scikit-learn does: None, a number or a RandomState. The command's tasks must run without it."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int((random_state or np.random).randint(2**31 - 1))
    if not isinstance(random_state, int | np.integer):
        raise ValueError(f"random_state is {random_state!r}, expected None, a whole number or a numpy RandomState")
    return int(np.random.RandomState(random_state).randint(2**31 - 1))


@contextmanager
def seeded(random_state: Any) -> Iterator[int]:
    """Seeds torch's generator for the block alone, and gives the seed."""
    seed = draw_seed(random_state)
    with _seeding, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        torch.default_generator.manual_seed(seed)
        yield seed


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a @ b, on torch's threads, which the kernels share. NumPy's own would then fight them for the cores."""
    with torch.autocast("cpu", enabled=False):
        return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()


def on_host(data: Any) -> Any:
    """A tensor on any device as an array. Anything else stays as it is."""
    if not isinstance(data, torch.Tensor):
        return data
    return (data.float() if data.dtype == torch.bfloat16 else data).numpy(force=True)


def numbers(name: str, data: Any) -> np.ndarray:
    """`data` as an array of real numbers, without a copy where it is one. Whatever marks a gap becomes NaN."""
    if type(data) is np.ndarray and data.dtype.kind in "biuf":
        return data
    data = on_host(data)
    try:
        if hasattr(data, "iloc") and any(map(_is_time, np.ravel(data.dtypes))):
            raise TypeError("it has a column of dates or times, which belongs in the index")
        array = np.asarray(data)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"it holds {array.dtype}")
        if array.dtype.kind == "O":
            array = data.to_numpy(float, na_value=np.nan) if hasattr(data, "iloc") else array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a dense array of real numbers ({error}); drop or encode the rest") from None
    return np.where(np.ma.getmaskarray(data), np.nan, array) if np.ma.isMaskedArray(data) else array


def _is_time(dtype: Any) -> bool:
    return dtype.kind in "Mm" or hasattr(dtype, "freq")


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


def names_of(frame: Any) -> list[str] | None:
    return [str(name) for name in frame.columns] if hasattr(frame, "columns") else None


def by_name(name: str, values: np.ndarray, found: list[str] | None, expected: list[str] | None) -> np.ndarray:
    """`values`, whose columns are called `found`, with the columns in the `expected` order."""
    if found is None or expected is None or found == expected:
        return values
    if sorted(found) != sorted(set(expected)):
        raise ValueError(f"{name} has the columns {found}, expected {expected} as before")
    return values[:, [found.index(column) for column in expected]]


def check_spelling(name: str, labels: list[Any], known: list[Any]) -> None:
    """Refuses a label that is a known one in another case, with other spaces or accents' codes, or of another type."""

    def plain(label: Any) -> str:
        return unicodedata.normalize("NFC", str(label)).strip().casefold().removesuffix(".0")

    spellings = {plain(label): label for label in known}
    for label in set(labels) - set(known):
        if plain(label) in spellings:
            raise ValueError(f"{name} has the label {label!r}, expected {spellings[plain(label)]!r} as in training")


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
