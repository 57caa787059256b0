"""The split path's protocol, with its programs really running at the same time."""

from contextlib import contextmanager, nullcontext

import pytest
import triton.language as tl

from cola_kernels.gpu.online import exchange, paths
from tests.gpu import interpreter
from tests.support import TRITON, assert_matches_reference, assert_unchanged, make_data, snapshot

in_the_interpreter = pytest.mark.skipif(not TRITON.interpreted, reason="inspects Triton's interpreter")


@pytest.fixture(autouse=True)
def _whole_launches(monkeypatch):
    """Launches as on a GPU, not half a step at a time."""
    monkeypatch.setattr(paths.ResidentPath, "run_in_halves", paths.ResidentPath.run_in_waves)


def concurrently():
    return interpreter.concurrent_programs() if TRITON.interpreted else nullcontext()


@pytest.mark.parametrize("atomic", [False, True])
def test_programs_that_run_at_once_match_the_reference(force, atomic):
    force("split", atomic=atomic)
    net = TRITON.net(5, 40, 3)
    with concurrently():
        assert_matches_reference(net, make_data(net, 7, 4, resets=True))


@contextmanager
def without_the_last_program(monkeypatch):
    launch = paths.launch
    monkeypatch.setattr(paths, "launch", lambda kernel, programs, *a, **k: launch(kernel, programs - 1, *a, **k))
    if TRITON.interpreted:
        monkeypatch.setattr(paths, "PATIENCE", 50)
    with concurrently():
        yield


def test_a_missing_program_gives_an_error_and_not_a_hang(force, monkeypatch):
    force("split")
    net = TRITON.net(5, 40, 3)
    before = snapshot(net)
    with without_the_last_program(monkeypatch), pytest.raises(RuntimeError, match="gave up waiting"):
        net.learn(**make_data(net, 4, 2))
    assert_unchanged(net, before)


def trace_accesses(monkeypatch):
    """Run in turn, the programs give up at once. The addresses that they touch are those of a real run."""
    monkeypatch.setattr(paths, "PATIENCE", 1)
    net = TRITON.net(5, 20, 3)
    with interpreter.sanitized(), pytest.raises(RuntimeError, match="gave up waiting"):
        net.learn(**make_data(net, 5, 2, resets=True))


@in_the_interpreter
@pytest.mark.parametrize("atomic", [False, True])
def test_no_two_programs_race_between_barriers(force, monkeypatch, atomic):
    force("split", atomic=atomic)
    trace_accesses(monkeypatch)


@in_the_interpreter
def test_two_slots_would_race(force, monkeypatch):
    force("split", atomic=True)
    monkeypatch.setattr(exchange, "SLOTS", tl.constexpr(2))
    with pytest.raises(AssertionError, match="races with"):
        trace_accesses(monkeypatch)
