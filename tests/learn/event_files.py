"""Writes small recordings in the official formats of the event data sets."""

import struct

import numpy as np
import pytest

from cola_learn.data.event_formats import CIFAR_CLASSES

DURATION = 240_000  # microseconds


def recording(label, seed, size=128, count=300):
    """t, p, y and x. How far the events spread gives the class away."""
    rng = np.random.default_rng([label, seed])
    t = np.sort(np.r_[0, DURATION - 1000, 1000 * rng.integers(DURATION // 1000, size=count - 2)])
    return t, rng.integers(2, size=count), *rng.integers(size // (1 + 3 * (label % 2)), size=(2, count))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def n_mnist(folder, samples):
    for seed, (train, label) in enumerate(samples):
        t, p, y, x = recording(label, seed, 34)
        content = np.array([x, y, p << 7 | t >> 16, t >> 8 & 255, t & 255], np.uint8).T.tobytes()
        put(folder / ("Train" if train else "Test") / str(label) / f"{seed:05}.bin", content)


def shd(folder, samples):
    h5py = pytest.importorskip("h5py")
    for split in ("train", "test"):
        part = [(label, seed) for seed, (train, label) in enumerate(samples) if train == (split == "train")]
        with h5py.File(folder / f"shd_{split}.h5", "w") as file:
            file["labels"] = np.array([label for label, _ in part], np.uint16)
            file["extra/speaker"] = np.array([seed // 2 % 3 for _, seed in part], np.uint16)
            times = file.create_dataset("spikes/times", len(part), h5py.vlen_dtype(np.float32))
            units = file.create_dataset("spikes/units", len(part), h5py.vlen_dtype(np.uint16))
            for index, sample in enumerate(part):
                t, _, _, x = recording(*sample, 700)
                times[index], units[index] = t / 1e6, x


def _trial(seed, train):
    return f"user{1 if train else 24:02}_led{seed:03}"


def ibm_gesture(folder, samples):
    """AEDAT 3.1: packets of polarity events. Only a stretch of each recording is the gesture."""
    for seed, (train, label) in enumerate(samples):
        t, p, y, x = recording(label, seed)
        events = np.array([[1, 5], *zip(x << 17 | y << 2 | p << 1 | 1, t + 10**6, strict=True), [1, 10**7]], "<u4")
        packets = [struct.pack("<2H6I", 1, 1, 8, 4, 0, *[len(p)] * 3) + p.tobytes() for p in np.array_split(events, 3)]
        header = b"#!AER-DAT3.1\r\n#Format: RAW\r\n#Source 1: DVS128\r\n#!END-HEADER\r\n"
        put(folder / f"{_trial(seed, train)}.aedat", header + b"".join(packets))
        table = f"class,startTime_usec,endTime_usec\r\n{label + 1},{10**6},{10**6 + DURATION}\r\n"
        put(folder / f"{_trial(seed, train)}_labels.csv", table.encode())


def tonic_gesture(folder, samples):
    for seed, (train, label) in enumerate(samples):
        t, p, y, x = recording(label, seed)
        trial = folder / ("ibmGestureTrain" if train else "ibmGestureTest") / _trial(seed, train)
        trial.mkdir(parents=True)
        np.save(trial / f"{label}.npy", np.array([x, y, p, t / 1000]).T)


def _cifar_path(folder, seed, train, label, suffix):
    name = CIFAR_CLASSES[label]
    (folder / name).mkdir(exist_ok=True)
    return folder / name / f"cifar10_{name}_{10 * seed + (0 if train else 9)}.{suffix}"


def cifar_aedat2(folder, samples):
    for seed, (train, label) in enumerate(samples):
        t, p, y, x = recording(label, seed)
        address = (127 - x) << 8 | (127 - y) << 1 | (1 - p)  # the inverse of SpikingJelly's reader
        content = b"#!AER-DAT2.0\r\n# Timestamps tick is 1 us\r\n" + np.array([address, t], ">u4").T.tobytes()
        put(_cifar_path(folder, seed, train, label, "aedat"), content)


def cifar_aedat4(folder, samples):
    faery = pytest.importorskip("faery")
    for seed, (train, label) in enumerate(samples):
        t, p, y, x = recording(label, seed)
        events = np.array(list(zip(t, x, y, p, strict=True)), faery.EVENTS_DTYPE)
        faery.events_stream_from_array(events, (128, 128)).to_file(_cifar_path(folder, seed, train, label, "aedat4"))
