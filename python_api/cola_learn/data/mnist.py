"""MNIST, and other sets in its IDX format such as Fashion-MNIST."""

import math
import struct
from pathlib import Path

import numpy as np

from cola_learn.data.files import Arrays, File, download, read_files

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}
FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
FASHION_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}


def read_mnist(source: Path | None = None) -> Arrays:
    """Images as uint8 [N, rows, columns]. With no source, MNIST is downloaded into the cache."""
    source = source or download("mnist", URL, CHECKSUMS)
    # Some unpackers write "train-images.idx3-ubyte".
    files = read_files(source, *(name.removesuffix(".gz").replace("-idx", "?idx") for name in CHECKSUMS))
    arrays = [read_idx(file, axes) for file, axes in zip(files, (3, 1, 3, 1), strict=True)]
    for i in (0, 2):
        if len(arrays[i]) != len(arrays[i + 1]):
            raise ValueError(
                f"{files[i].name} has {len(arrays[i])} images, but {files[i + 1].name} has {len(arrays[i + 1])} labels"
            )
    if (size := arrays[2].shape[1:]) != arrays[0].shape[1:]:
        raise ValueError(f"{files[2].name} has images of {size}, expected {arrays[0].shape[1:]} like {files[0].name}")
    return Arrays(arrays[0], arrays[1].astype(np.int64), arrays[2], arrays[3].astype(np.int64))


def read_fashion_mnist(source: Path | None = None) -> Arrays:
    return read_mnist(source or download("fashion-mnist", FASHION_URL, FASHION_CHECKSUMS))


def permuted(images: np.ndarray) -> np.ndarray:
    """Each image with its pixels in the same shuffled order."""
    # The legacy generator's stream is frozen, so a saved model always meets the same permutation.
    order = np.random.RandomState(0).permutation(images[0].size)
    return images.reshape(len(images), -1).take(order, axis=1).reshape(images.shape)


def read_idx(file: File, axes: int) -> np.ndarray:
    header = 4 + 4 * axes
    if len(file.content) < header or file.content[:4] != bytes([0, 0, 8, axes]):
        raise ValueError(f"{file.name} is not an IDX file of bytes with {axes} axes: it starts {file.content[:16]!r}")
    shape, held = struct.unpack_from(f">{axes}I", file.content, 4), len(file.content) - header
    if math.prod(shape) != held or not held:
        raise ValueError(f"{file.name} is cut short or damaged: its header says {shape}, but it holds {held:,} values")
    return np.frombuffer(file.content, np.uint8, offset=header).reshape(shape)
