"""Event data sets, as counts of events in time bins."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cola_kernels.spec.checks import check_size, one_of
from cola_learn.data import event_formats
from cola_learn.data.event_formats import Recording, require
from cola_learn.data.files import Arrays, download

MOST_STEPS = 100_000
NO_EVENTS = (np.empty(0),) * 4
# Figshare answers scripts at its browsers' address with an empty 202, and serves the same files at its API's.
FIGSHARE = r"^https://(figshare\.com/ndownloader|ndownloader\.figshare\.com)/files/"
FIGSHARE_API = "https://api.figshare.com/v2/file/download/"


class EventSet(NamedTuple):
    read: Callable[[Path], Iterator[Recording]]
    files: str  # an example, for messages
    sensor: tuple[int, int, int]  # polarities, rows and columns
    classes: int
    steps: int
    pool: int  # this many neighbouring rows, and as many columns, count as one
    duration: int | None  # microseconds that the steps cover, the last taking any later event; None for its own


EVENT_SETS = {
    "n-mnist": EventSet(event_formats.n_mnist, "Train/5/00001.bin", (2, 34, 34), 10, 30, 2, 300_000),
    "shd": EventSet(event_formats.shd, "shd_train.h5", (1, 1, 700), 20, 100, 5, 1_000_000),
    "dvs-gesture": EventSet(
        event_formats.dvs_gesture, "user01_led/0.npy or user01_led.aedat", (2, 128, 128), 11, 60, 4, None
    ),
    "dvs-cifar10": EventSet(
        event_formats.dvs_cifar10, "cifar10_cat_0.aedat or .aedat4", (2, 128, 128), 10, 20, 4, None
    ),
}


class Counts(NamedTuple):
    arrays: Arrays
    edition: str  # which of a set's published forms was read; empty where there is only one
    persons: np.ndarray | None  # the speaker or user of each training recording


def read_events(name: str, source: Path | None = None, *, steps: int | None = None, pool: int | None = None) -> Arrays:
    """Counts [N, steps, polarities, rows, columns], in the narrowest unsigned type that holds them. No event is lost.

    `name` is a key of EVENT_SETS. `source` is a folder or an archive; with none, the set is downloaded into the cache.
    """
    return read_counts(name, source, steps=steps, pool=pool).arrays


def read_counts(name: str, source: Path | None, *, steps: int | None = None, pool: int | None = None) -> Counts:
    """As `read_events`, with what else is known of the recordings."""
    kind = EVENT_SETS[one_of("name", name, tuple(EVENT_SETS))]
    kind = kind._replace(
        steps=kind.steps if steps is None else check_size("steps", steps, MOST_STEPS),
        pool=kind.pool if pool is None else check_size("pool", pool),
    )
    source = source or _download(name)
    found: list[tuple[Recording, np.ndarray]] = []
    for recording in kind.read(source):
        if found and recording.edition != (first := found[0][0]).edition:
            raise ValueError(
                f"found both {first.edition} files ({first.file}) and {recording.edition} files ({recording.file}), "
                "whose recordings differ; name the folder or archive of the edition that you mean"
            )
        found.append((recording._replace(events=NO_EVENTS), count_events(recording, kind)))
    found.sort(key=lambda entry: entry[0].order)
    arrays = []
    for train in (True, False):
        part = [(counts, recording.label) for recording, counts in found if recording.train == train]
        if not part:
            split = "training" if train else "test"
            raise FileNotFoundError(f"{source} holds no {split} recordings of {name}, expected files like {kind.files}")
        all_counts, labels = zip(*part, strict=True)
        arrays += [np.stack(all_counts), np.array(labels)]
    persons = [recording.person for recording, _ in found if recording.train]
    return Counts(Arrays(*arrays), found[0][0].edition, None if None in persons else np.array(persons))


def count_events(recording: Recording, kind: EventSet) -> np.ndarray:
    if not 0 <= recording.label < kind.classes:
        raise ValueError(f"{recording.file} has class {recording.label}, expected 0 to {kind.classes - 1}")
    P, Y, X = kind.sensor
    shape = kind.steps, P, -(-Y // kind.pool), -(-X // kind.pool)
    count = len(recording.events[0])
    if not count:
        return np.zeros(shape, np.uint8)
    for name, values, size in zip("tpyx", recording.events, (np.inf, P, Y, X), strict=True):
        if len(values) != count or not 0 <= values.min() <= values.max() < size:
            raise ValueError(
                f"{recording.file} is damaged or from another sensor: its {name} runs from {values.min()} to "
                f"{values.max()} over {len(values)} events, expected at least 0 and less than {size}"
            )
    t, p, y, x = (values.astype(np.int64) for values in recording.events)
    if kind.duration is None:
        t -= t.min()
    step = np.minimum(t * kind.steps // (kind.duration or t.max() + 1), kind.steps - 1)
    cells = ((step * P + p) * shape[2] + y // kind.pool) * shape[3] + x // kind.pool
    counts = np.bincount(cells, minlength=np.prod(shape)).reshape(shape)
    return counts.astype(np.min_scalar_type(counts.max()))


def _download(name: str) -> Path:
    """The addresses and checksums are tonic's."""
    sets = require("tonic.datasets")
    if name == "dvs-cifar10":
        files = [(sets.CIFAR10DVS.url, sets.CIFAR10DVS.file_md5, sets.CIFAR10DVS.filename)]
    elif name == "shd":
        known = vars(sets.SHD)
        files = [
            (sets.SHD.base_url + known[f"{s}_zip"], known[f"{s}_md5"], known[f"{s}_zip"]) for s in ("train", "test")
        ]
    else:
        known = vars(sets.NMNIST if name == "n-mnist" else sets.DVSGesture)
        files = [(known[f"{s}_url"], known[f"{s}_md5"], known[f"{s}_filename"]) for s in ("train", "test")]
    addresses = {file: re.sub(FIGSHARE, FIGSHARE_API, url) for url, _, file in files}
    return download(name, addresses, {file: f"md5:{md5}" for _, md5, file in files})
