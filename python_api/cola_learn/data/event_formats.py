"""The file formats of four event data sets. Each reader yields its recordings in any order."""

import csv
import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from cola_learn.data import aedat
from cola_learn.data.files import File, walk

CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CIFAR_ORIGINAL = "the authors' .aedat"
LAST_TRAINING_USER = 23  # of DVS-Gesture
GESTURE_COLUMNS = ("class", "startTime_usec", "endTime_usec")


class Recording(NamedTuple):
    file: str  # for messages
    order: tuple[Any, ...]  # its place in the set, whatever folder or archive it came from
    train: bool
    label: int
    events: aedat.Events  # t in microseconds, polarity, y and x
    edition: str = ""  # where a set is published in forms that differ
    person: int | None = None  # the speaker or the user


def require(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"event data needs {error.name}: pip install 'cola-kernels[events]'") from None


@contextmanager
def _decoding(file: File, kind: str) -> Iterator[None]:
    """The decoders check little, and fail in many ways."""
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:
        raise ValueError(f"{file.name} is empty, cut short or not {kind} ({error})") from None


@contextmanager
def _on_disk(file: File) -> Iterator[str]:
    """For the decoders that take only a path."""
    with tempfile.NamedTemporaryFile() as copy:
        copy.write(file.content)
        copy.flush()
        yield copy.name


def n_mnist(source: Path) -> Iterator[Recording]:
    """Train/5/00001.bin: five bytes an event."""
    tonic, layout = require("tonic.io"), np.dtype([(name, np.int32) for name in "xytp"])
    for (split, label, number), file in walk(source, r"(train|test)/(\d)/(\d+)\.bin"):
        with _decoding(file, "an N-MNIST recording"):
            if not file.content or len(file.content) % 5:
                raise ValueError(f"it has {len(file.content)} bytes, expected 5 for each event")
            events = tonic.read_mnist_file(io.BytesIO(file.content), layout, is_stream=True)
        events = events["t"], events["p"], events["y"], events["x"]
        yield Recording(file.name, order=(int(number), label), train=split == "train", label=int(label), events=events)


def shd(source: Path) -> Iterator[Recording]:
    """shd_train.h5 and shd_test.h5: spike times in seconds, and the channel of each."""
    h5py = require("h5py")
    for (split,), file in walk(source, r"shd_(train|test)\.h5"):
        with _decoding(file, "an SHD file"), h5py.File(io.BytesIO(file.content)) as held:
            samples = list(zip(held["labels"][:], held["spikes/times"][:], held["spikes/units"][:], strict=True))
            speakers = held["extra/speaker"][:].tolist() if "extra/speaker" in held else [None] * len(samples)
        for index, ((label, seconds, units), speaker) in enumerate(zip(samples, speakers, strict=True)):
            t, zeros = np.rint(seconds.astype(np.float64) * 1e6), np.zeros(len(units), int)
            yield Recording(
                f"{file.name}[{index}]",
                order=(index,),
                train=split == "train",
                label=int(label),
                events=(t, zeros, zeros, units),
                person=speaker,
            )


def dvs_gesture(source: Path) -> Iterator[Recording]:
    """Tonic's user01_led/0.npy, one to a gesture, or IBM's user01_led.aedat with user01_led_labels.csv."""
    for (user, light, number), file in walk(source, r"user(\d+)_(\w+)/(\d+)\.npy"):
        with _decoding(file, "an array of events [x, y, p, ms]"):
            x, y, p, ms = np.load(io.BytesIO(file.content), allow_pickle=False).T
        events = np.rint(ms.astype(np.float64) * 1000), p, y, x
        yield _gesture(file, (user, light, int(number)), events, "tonic's .npy")
    tables = dict(walk(source, r"user(\d+)_(\w+)_labels\.csv"))
    for trial, file in walk(source, r"user(\d+)_(\w+)\.aedat"):
        if trial not in tables:
            raise FileNotFoundError(f"{file.name} has no {PurePosixPath(file.name).stem}_labels.csv beside it")
        with _decoding(file, "an AEDAT 3.1 file"):
            t, p, y, x = aedat.read_packets(file.content)
        for label, start, end in _gesture_table(tables[trial]):
            inside = (t >= start) & (t < end)
            if not inside.any():
                raise ValueError(f"{file.name} has no events from {start} to {end} us, where its labels put a gesture")
            events = t[inside], p[inside], y[inside], x[inside]
            yield _gesture(file, (*trial, label, start), events, "IBM's .aedat")


def _gesture(file: File, order: tuple[Any, ...], events: aedat.Events, edition: str) -> Recording:
    """`order` starts with the user, the lighting and the class."""
    user = int(order[0])
    train = user <= LAST_TRAINING_USER
    return Recording(file.name, order=order, train=train, label=order[2], events=events, edition=edition, person=user)


def _gesture_table(file: File) -> list[tuple[int, int, int]]:
    """Each gesture's class, from 0, and its start and end. Lines above the header are passed over."""
    with _decoding(file, f"a UTF-8 table of whole numbers under the header {','.join(GESTURE_COLUMNS)}"):
        lines = file.content.decode("utf-8-sig").splitlines()
        while lines and GESTURE_COLUMNS[1].lower() not in lines[0].lower():
            del lines[0]
        if not lines:
            raise ValueError(f"no line has {GESTURE_COLUMNS[1]}")
        delimiter = max(",;\t|", key=lines[0].count)
        header, *rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        names = [name.strip().lower() for name in header]
        if not {name.lower() for name in GESTURE_COLUMNS} <= set(names):
            raise ValueError(f"its header is {lines[0]!r}")
        places = [names.index(name.lower()) for name in GESTURE_COLUMNS]
        table = [[_whole(row[place]) for place in places] for row in rows if "".join(row).strip()]
        if not table:
            raise ValueError("it has no rows")
    return [(label - 1, start, end) for label, start, end in table]


def _whole(cell: str) -> int:
    """1240000.0 passes. 1.24E+06 does not, since the spreadsheet that wrote it has dropped digits."""
    if not re.fullmatch(r"\s*\d+(\.\d+([eE]\+?\d\d?)?)?\s*", cell) or (number := Decimal(cell)) % 1:
        raise ValueError(f"it has {cell!r}")
    if int(number.as_tuple().exponent) > 0:
        raise ValueError(f"{cell} has been rounded")
    return int(number)


def dvs_cifar10(source: Path) -> Iterator[Recording]:
    """cifar10_airplane_0.aedat, or tonic's .aedat4. The set has no official split: every tenth is for testing."""
    for (name, number, suffix), file in walk(source, rf"cifar10_({'|'.join(CIFAR_CLASSES)})_(\d+)\.(aedat4?)"):
        if suffix == "aedat4":
            require("aedat")
            with _decoding(file, "an AEDAT 4 file"), _on_disk(file) as path:
                events = require("tonic.io").read_aedat4(path)
            t, x, y, p = (events[field] for field in events.dtype.names)
        else:
            with _decoding(file, "an AEDAT 2 file"):
                t, p, x, y = aedat.read_dvs128(file.content)  # rows and columns change places, as in SpikingJelly
        label = CIFAR_CLASSES.index(name)
        yield Recording(
            file.name,
            order=(int(number), label),
            train=int(number) % 10 != 9,
            label=label,
            events=(t, p, y, x),
            edition="tonic's .aedat4" if suffix == "aedat4" else CIFAR_ORIGINAL,
        )
