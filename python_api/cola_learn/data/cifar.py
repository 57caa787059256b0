"""CIFAR-10, in its binary or its Python version."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from cola_learn.data.files import Arrays, File, download, read_files

URL = "https://www.cs.toronto.edu/~kriz/"
CHECKSUMS = {"cifar-10-binary.tar.gz": "md5:c32a1d4ab5d03f1284b67883e8d87530"}
PIXELS = 3 * 32 * 32


def read_cifar10(source: Path | None = None) -> Arrays:
    """Images as uint8 [N, 32, 32, 3]. With no source, the set is downloaded into the cache."""
    source = source or download("cifar-10", URL, CHECKSUMS)
    files = read_files(source, *(f"data_batch_{number}*" for number in range(1, 6)), "test_batch*")
    *train, test = map(_read_batch, files)
    images, labels = zip(*train, strict=True)
    return Arrays(np.concatenate(images), np.concatenate(labels), *test)


def _read_batch(file: File) -> tuple[np.ndarray, np.ndarray]:
    try:
        if file.content.startswith(pickle.PROTO):
            batch = _Unpickler(io.BytesIO(file.content), encoding="bytes").load()
            labels = np.fromiter(batch[b"labels"], np.int64)
            pixels = np.frombuffer(batch[b"data"].content, np.uint8).reshape(len(labels), PIXELS)
        else:
            records = np.frombuffer(file.content, np.uint8).reshape(-1, 1 + PIXELS)
            labels, pixels = records[:, 0].astype(np.int64), records[:, 1:]
        if not 0 <= labels.min() <= labels.max() <= 9:
            raise ValueError(f"its labels run from {labels.min()} to {labels.max()}, expected 0 to 9")
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{file.name} is cut short, damaged or not a CIFAR-10 batch ({error!r})") from None
    return np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), labels


class _Inert:
    """Stands in for every class and function that a pickle names, and keeps an array's bytes."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.content = state[-1]


# The Python unpickler, because the C one allocates whatever size a file claims.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert
