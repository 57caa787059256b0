"""UCI's Human Activity Recognition Using Smartphones."""

from pathlib import Path

import numpy as np

from cola_learn.data.files import Arrays, File, download, read_files

URL = "https://archive.ics.uci.edu/static/public/240/"
CHECKSUMS = {
    "human+activity+recognition+using+smartphones.zip": (
        "sha256:c00b803081a5c797cd5e4b83700a9810b38d53d9d84e01917e090e1fdbc81031"
    )
}
CHANNELS = [f"{signal}_{axis}" for signal in ("body_acc", "body_gyro", "total_acc") for axis in "xyz"]
STEPS = 128


def read_har(source: Path | None = None) -> Arrays:
    """Windows as float32 [N, 128, 9]. With no source, the set is downloaded into the cache."""
    source = source or download("har", URL, CHECKSUMS)
    files = read_files(source, *(f"{name}_{part}.txt" for part in ("train", "test") for name in ("y", *CHANNELS)))
    return Arrays(*_read_part(*files[: len(files) // 2]), *_read_part(*files[len(files) // 2 :]))


def _read_part(labels: File, *signals: File) -> tuple[np.ndarray, np.ndarray]:
    y = _read_table(labels, 1)[:, 0]
    if (wrong := ~np.isin(y, range(1, 7))).any():
        raise ValueError(f"{labels.name} has the label {y[wrong][0]:g}, expected 1 to 6")
    channels = [_read_table(file, STEPS) for file in signals]
    for file, channel in zip(signals, channels, strict=True):
        if len(channel) != len(y):
            raise ValueError(f"{file.name} has {len(channel)} windows, but {labels.name} has {len(y)} labels")
    return np.stack(channels, axis=-1), y.astype(np.int64) - 1


def _read_table(file: File, columns: int) -> np.ndarray:
    try:
        if not (text := file.content.decode("utf-8-sig").strip()):
            raise ValueError("it is empty")
        table = np.loadtxt(text.splitlines(), np.float32, ndmin=2)
        if table.shape[1] != columns or not np.isfinite(table).all():
            raise ValueError(
                f"its lines hold {table.shape[1]} values, {(~np.isfinite(table)).sum()} of them not finite"
            )
    except ValueError as error:
        raise ValueError(f"{file.name} is not UTF-8 text with {columns} numbers to a line: {error}") from None
    return table
