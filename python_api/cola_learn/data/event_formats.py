"""The file formats of four event data sets, decoded by tonic. Each reader yields its recordings in any order."""

import csv
import io
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from cola_learn.data.files import File, walk

CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
LAST_TRAINING_USER = 23  # of DVS-Gesture


class Recording(NamedTuple):
    file: str  # for messages
    order: tuple[Any, ...]  # its place in the set, whatever folder or archive it came from
    train: bool
    label: int
    t: np.ndarray  # microseconds
    p: np.ndarray  # polarity
    y: np.ndarray
    x: np.ndarray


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


def _aedat(file: File, version: int) -> tuple[np.ndarray, np.ndarray]:
    """Times and addresses."""
    tonic = require("tonic.io")
    with _decoding(file, f"an AEDAT {version} file"), _on_disk(file) as path:
        if not file.content.startswith(b"#!AER-DAT%d" % version):
            raise ValueError(f"it starts {file.content[:16]!r}")
        found, start, _ = tonic.read_aedat_header_from_file(path)
        if not _is_whole(file.content, start, version):
            raise ValueError("it ends inside an event or a packet")
        events = tonic.get_aer_events_from_file(path, found, start)
    return events["timeStamp"].astype(np.int64), events["address"].astype(np.int64)


def _is_whole(content: bytes, start: int, version: int) -> bool:
    if version == 2:
        return (len(content) - start) % 8 == 0
    while start < len(content):
        start += 28 + 8 * struct.unpack_from("<I", content, start + 16)[0]
    return start == len(content)


def n_mnist(source: Path) -> Iterator[Recording]:
    """Train/5/00001.bin: five bytes an event."""
    tonic, layout = require("tonic.io"), np.dtype([(name, np.int32) for name in "xytp"])
    for (split, label, number), file in walk(source, r"(train|test)/(\d)/(\d+)\.bin"):
        with _decoding(file, "an N-MNIST recording"):
            if not file.content or len(file.content) % 5:
                raise ValueError(f"it has {len(file.content)} bytes, expected 5 for each event")
            events = tonic.read_mnist_file(io.BytesIO(file.content), layout, is_stream=True)
        yield Recording(
            file.name, (int(number), label), split == "train", int(label), *(events[name] for name in "tpyx")
        )


def shd(source: Path) -> Iterator[Recording]:
    """shd_train.h5 and shd_test.h5: spike times in seconds, and the channel of each."""
    h5py = require("h5py")
    for (split,), file in walk(source, r"shd_(train|test)\.h5"):
        with _decoding(file, "an SHD file"), h5py.File(io.BytesIO(file.content)) as held:
            samples = list(zip(held["labels"][:], held["spikes/times"][:], held["spikes/units"][:], strict=True))
        for index, (label, seconds, units) in enumerate(samples):
            t, zeros = np.rint(seconds.astype(np.float64) * 1e6), np.zeros(len(units), int)
            yield Recording(f"{file.name}[{index}]", (index,), split == "train", int(label), t, zeros, zeros, units)


def dvs_gesture(source: Path) -> Iterator[Recording]:
    """Tonic's user01_led/0.npy, one to a gesture, or else IBM's user01_led.aedat with user01_led_labels.csv."""
    cut = False
    for (user, light, number), file in walk(source, r"user(\d+)_(\w+)/(\d+)\.npy"):
        with _decoding(file, "an array of events [x, y, p, ms]"):
            x, y, p, ms = np.load(io.BytesIO(file.content), allow_pickle=False).T
        cut, train = True, int(user) <= LAST_TRAINING_USER
        yield Recording(file.name, (user, light, int(number)), train, int(number), np.rint(ms * 1000.0), p, y, x)
    if cut:
        return
    tables = dict(walk(source, r"user(\d+)_(\w+)_labels\.csv"))
    for trial, file in walk(source, r"user(\d+)_(\w+)\.aedat"):
        if trial not in tables:
            raise FileNotFoundError(f"{file.name} has no {PurePosixPath(file.name).stem}_labels.csv beside it")
        t, address = _aedat(file, 3)
        for label, start, end in _gestures(tables[trial]):
            inside = (t >= start) & (t < end)
            if not inside.any():
                raise ValueError(f"{file.name} has no events from {start} to {end} us, where its labels put a gesture")
            p, y, x = (address[inside] >> shift & mask for shift, mask in ((1, 1), (2, 0x7FFF), (17, 0x7FFF)))
            yield Recording(
                file.name, (*trial, label, start), int(trial[0]) <= LAST_TRAINING_USER, label, t[inside], p, y, x
            )


def _gestures(file: File) -> list[tuple[int, int, int]]:
    """Each gesture's class, from 0, and its start and end."""
    columns = "class", "startTime_usec", "endTime_usec"
    with _decoding(file, f"a UTF-8 table of whole numbers under the header {','.join(columns)}"):
        rows = csv.DictReader(file.content.decode("utf-8-sig").splitlines(), skipinitialspace=True)
        if not set(columns) <= set(rows.fieldnames or ()):
            raise ValueError(f"its first line is {','.join(rows.fieldnames or ())!r}")
        table = [[int(row[name]) for name in columns] for row in rows if any(row.values())]
        if not table:
            raise ValueError("it has no rows")
    return [(label - 1, start, end) for label, start, end in table]


def dvs_cifar10(source: Path) -> Iterator[Recording]:
    """cifar10_airplane_0.aedat, or tonic's .aedat4. The set has no official split: every tenth is for testing."""
    for (name, number), file in walk(source, rf"cifar10_({'|'.join(CIFAR_CLASSES)})_(\d+)\.aedat4?"):
        if re.search(r"\.aedat4(\.gz)?$", file.name, re.IGNORECASE):
            require("aedat")
            with _decoding(file, "an AEDAT 4 file"), _on_disk(file) as path:
                events = require("tonic.io").read_aedat4(path)
            t, x, y, p = (events[field] for field in events.dtype.names)
        else:
            t, address = _aedat(file, 2)
            p, y, x = address & 1, address >> 8 & 0x7F, address >> 1 & 0x7F
        label = CIFAR_CLASSES.index(name)
        yield Recording(file.name, (int(number), label), int(number) % 10 != 9, label, t, p, y, x)
