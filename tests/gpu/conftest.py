import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from unittest import mock

import pytest

from tests.gpu.interpreter import sanitized
from tests.gpu.offline import forcing
from tests.support import TRITON

PATHS = ["single", "split", "tiled"]


@pytest.fixture
def force():
    """force(path, **tiles) holds for the rest of the test."""
    with ExitStack() as stack:
        yield lambda path, **tiles: stack.enter_context(forcing(path, **tiles))


@pytest.fixture(params=PATHS)
def path(request, force):
    """Each way to run. The split path needs more than 16 units."""
    force(request.param)
    return request.param


@pytest.fixture
def watch():
    """In the interpreter, fails the test on a race or an access out of bounds."""
    with sanitized() if TRITON.interpreted else nullcontext():
        yield


@pytest.fixture(scope="session")
def compiler():
    """compiler(function, ...) calls it in a process that does not interpret."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES=""):
            pool.submit(int).result()
        yield lambda *arguments, **options: pool.submit(*arguments, **options).result()
