"""Every reader, on files with random damage: it reads them, or raises an error that names the file."""

import gzip
import io
import random
import shutil
import zipfile

import numpy as np
import pytest

import cola_kernels as ck
from cola_learn.data import cifar, files, har, mnist, text
from cola_learn.data.events import read_events
from cola_learn.data.npz import KEYS, read_npz
from tests.learn import event_files
from tests.learn.test_readers import python2_batch

SAMPLES = [(True, 3), (False, 1)]


def idx(folder, digits):
    for path in digits.iterdir():
        (folder / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return folder / "t10k-images-idx3-ubyte", lambda: mnist.read_mnist(folder)


def idx_gz(_, digits):
    return digits / "t10k-labels-idx1-ubyte.gz", lambda: mnist.read_mnist(digits)


def archive(kind):
    def make(folder, digits):
        path = folder / shutil.make_archive(folder / "digits", kind, digits)
        return path, lambda: mnist.read_mnist(path)

    return make


def cifar_pickle(folder, _):
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        (folder / name).write_bytes(python2_batch(np.zeros((1, 3072), np.uint8), [3]))
    return folder / "test_batch", lambda: cifar.read_cifar10(folder)


def har_text(folder, _):
    for part in ("train", "test"):
        (folder / f"y_{part}.txt").write_text("1\n")
        for name in har.CHANNELS:
            (folder / f"{name}_{part}.txt").write_text(" 1.5e-001" * har.STEPS + "\n")
    return folder / "body_acc_x_test.txt", lambda: har.read_har(folder)


def book(folder, _):
    (path := folder / "book.txt").write_text("Déjà vu.\n" * 20, encoding="utf-8")
    return path, lambda: text.read_text(files.read_file(path))


def npz(folder, _):
    np.savez_compressed(path := folder / "own.npz", **dict(zip(KEYS, [np.ones((2, 3, 2)), [0, 1]] * 2, strict=True)))
    return path, lambda: read_npz(path)


def checkpoint(folder, _):
    ck.save(ck.OnlineRNN(2, 3, 2), path := folder / "net.safetensors")
    return path, lambda: ck.load(path)


def events(name, write, pattern):
    def make(folder, _):
        pytest.importorskip("tonic", reason="needs the events extra")
        write(folder, SAMPLES)
        return min(folder.rglob(pattern)), lambda: read_events(name, folder)

    return make


READERS = {
    "idx": idx,
    "idx.gz": idx_gz,
    "zip": archive("zip"),
    "tar.gz": archive("gztar"),
    "cifar10": cifar_pickle,
    "har": har_text,
    "text": book,
    "npz": npz,
    "checkpoint": checkpoint,
    "n-mnist": events("n-mnist", event_files.n_mnist, "*.bin"),
    "aedat3": events("dvs-gesture", event_files.ibm_gesture, "*.aedat"),
    "npy": events("dvs-gesture", event_files.tonic_gesture, "*.npy"),
    "aedat2": events("dvs-cifar10", event_files.cifar_aedat2, "*.aedat"),
}


def damaged(content, rng):
    """Mostly near the ends, where the headers and the directories are."""
    at = rng.choice([rng.randrange(len(content)), *(rng.randrange(min(len(content), n)) for n in (16, 400))])
    at = len(content) - 1 - at if rng.random() < 0.3 else at
    patch = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff\xff\xff\x7f", b"\0\0\0\0", b"9"])
    return content[:at] if rng.random() < 0.15 else content[:at] + patch + content[at + len(patch) :]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rounds", [150, pytest.param(3000, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", READERS)
def test_a_damaged_file_is_read_or_named(kind, rounds, tmp_path, digits):
    (folder := tmp_path / "data").mkdir()
    (path, read), rng, messages = READERS[kind](folder, digits), random.Random(0), []
    read()
    content = path.read_bytes()
    for _ in range(rounds):
        path.write_bytes(damaged(content, rng))
        try:
            read()
        except (ValueError, FileNotFoundError) as error:
            messages.append(str(error))
    assert messages
    assert [message for message in messages if path.name not in message] == []


def test_an_array_whose_header_claims_an_absurd_size_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (2**30, 2**20, 3)})
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as file:
        file.writestr("x_train.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"huge\.npz"):
        read_npz(tmp_path / "huge.npz")
