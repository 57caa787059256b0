import gzip
import json
import struct

import numpy as np
import pytest
from typer.testing import CliRunner

from cola_learn.cli import app
from cola_learn.data import mnist


class Command:
    def run(self, *arguments):
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    def result(self, *arguments):
        outcome = self.run(*arguments, "--json")
        assert outcome.exit_code == 0, outcome.output
        return json.loads(outcome.stdout)

    def error(self, *arguments):
        outcome = self.run(*arguments)
        assert (outcome.exit_code, outcome.stdout) == (1, "")
        return outcome.stderr


@pytest.fixture
def command():
    """Runs cola-kernels in this process."""
    return Command()


@pytest.fixture
def digits(tmp_path):
    """A folder of IDX files with 6 x 5 images, whose class is the bright column."""
    rng, folder, arrays = np.random.default_rng(0), tmp_path / "my digits é", []
    folder.mkdir()
    for count in (300, 50):
        labels, images = (
            rng.integers(5, size=count, dtype=np.uint8),
            rng.integers(60, size=(count, 6, 5), dtype=np.uint8),
        )
        images[np.arange(count), :, labels] = 255
        arrays += [images, labels]
    for name, array in zip(mnist.CHECKSUMS, arrays, strict=True):
        header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
        (folder / name).write_bytes(gzip.compress(header + array.tobytes()))
    return folder
