"""A path earns its place by a trial. Wrong kernels are planted in the interpreter, whose tensors pass for a GPU's."""

import random
import warnings
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from triton.runtime import interpreter
from triton.runtime.errors import OutOfResources

import cola_kernels as ck
from cola_kernels.gpu.online import call
from cola_kernels.gpu.scan.scans import TritonScans
from cola_kernels.ops import backends, host
from cola_kernels.ops.paths import choice, trial, verdicts
from cola_kernels.spec.online import TIMED_OUT
from tests.support import TRITON, assert_matches_reference, assert_unchanged, make_data, snapshot

pytestmark = pytest.mark.skipif(not TRITON.interpreted, reason="plants faults in Triton's interpreter")


def new_process():
    verdicts._known.clear()
    choice._by_speed.clear()
    for function in choice._warn_of_failure, host.warn_once, backends.pick_passes:
        function.cache_clear()


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """A fresh machine on which "auto" takes Triton, after trials that are as short as they can be."""
    description = {"gpu": "the interpreter"}
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "machine", lambda device: description)
    monkeypatch.setattr(choice, "needs_trial", lambda device: True)
    monkeypatch.setattr("cola_kernels.nn.calls.try_short", lambda *_: None)
    # Here the host's "copies" are the net's own tensors, and the extension would wait for the call's own claim.
    monkeypatch.setattr("cola_kernels.ops.online.call.claim", lambda *_: nullcontext())
    for module in "cola_kernels.ops.online.call", "cola_kernels.ops.backends":
        monkeypatch.setattr(f"{module}.pick_backend", lambda name, _: "triton" if name == "auto" else name)
    for name, value in {"STEPS": 2, "REPEATED_STEPS": 3, "TIMED_STEPS": 1, "ATTEMPTS": 1}.items():
        monkeypatch.setattr(trial, name, value)
    new_process()
    yield description
    new_process()


def wrong_products(factor):
    dot = interpreter.InterpreterBuilder.create_dot

    def create_dot(*arguments):
        result = dot(*arguments)
        result.data *= factor()
        return result

    return mock.patch.object(interpreter.InterpreterBuilder, "create_dot", create_dot)


def raising(error):
    return mock.patch.object(interpreter.GridExecutor, "__call__", side_effect=error)


FAULTS = {
    "a wrong product": lambda: wrong_products(lambda: 0.95),
    "NaN": lambda: wrong_products(lambda: torch.nan),
    "no writes": lambda: mock.patch.object(interpreter.GridExecutor, "__call__"),
    "an error": lambda: raising(RuntimeError("Failed to find C compiler")),
    "too large": lambda: raising(OutOfResources(2, 1, "shared memory")),
}


@pytest.fixture
def plant(monkeypatch):
    """plant(path=fault, ...) returns the runs so far, each as its path and its number of rows."""

    def plant(**faults):
        runs = []

        def run(path, design, models, batch, results):
            runs.append((path, batch.size(design.tokens)[1]))
            with faults.get(path, nullcontext)():
                return honest(path, design, models, batch, results)

        monkeypatch.setattr(call, "run", run)
        return runs

    honest = call.run
    return plant


ROWS = 2  # of the user's data; a trial has more


def learn(units=20, backend="auto", **options):
    """Returns the warnings."""
    net = ck.OnlineRNN(3, units, 2, backend=backend, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_matches_reference(net, make_data(net, 2, ROWS))
    return [str(warning.message) for warning in said]


def taken(runs):
    return [path for path, rows in runs if rows == ROWS]


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=pytest.mark.full if name in ("NaN", "no writes") else ()) for name in FAULTS]
)
def test_a_faulty_kernel_gives_way_to_the_next_path(plant, fault):
    runs = plant(single=FAULTS[fault])
    said = learn(units=8)
    assert taken(runs) == ["tiled"]
    assert len(said) == (0 if fault == "too large" else 1)


def test_with_no_good_path_auto_takes_host_copies_and_triton_raises(plant):
    runs = plant(single=FAULTS["a wrong product"], tiled=FAULTS["no writes"])
    assert "runs its C++ kernels on copies" in learn(units=8)[-1]
    assert not learn(units=8)
    net = ck.OnlineRNN(3, 8, 2, backend="triton")
    before = snapshot(net)
    with pytest.raises(RuntimeError, match=r"the single path failed: .* is off by"):
        net.learn(**make_data(net, 2, ROWS))
    assert_unchanged(net, before)
    assert not taken(runs)


def test_a_barrier_path_that_does_not_repeat_itself_fails(plant):
    noise = random.Random(0)  # too faint for the comparison with the C++ back end
    runs = plant(single=FAULTS["too large"], split=lambda: wrong_products(lambda: noise.gauss(1, 1e-6)))
    assert "differs between two runs" in learn()[0]
    assert taken(runs) == ["tiled"]


def test_auto_takes_the_split_path_until_its_programs_give_up(plant, monkeypatch):
    runs = plant(single=FAULTS["too large"])
    assert not learn()
    run = call.run
    monkeypatch.setattr(call, "run", lambda path, *rest: [TIMED_OUT] if path == "split" else run(path, *rest))
    assert not learn()
    assert taken(runs) == ["split", "tiled"]


def test_a_verdict_holds_until_the_machine_changes(plant, machine):
    runs = plant(single=FAULTS["a wrong product"])
    learn(units=8)
    new_process()
    runs = plant()
    learn(units=8)
    assert runs == [("tiled", ROWS)]
    new_process()
    machine["driver"] = "newer"
    learn(units=8)
    assert taken(runs) == ["tiled", "single"]


def test_an_error_is_forgotten_with_the_process_but_a_crash_is_not(plant):
    plant(single=FAULTS["an error"])
    learn(units=8)
    new_process()
    plant(single=lambda: raising(torch.AcceleratorError("an illegal memory access was encountered")))
    with pytest.raises(torch.AcceleratorError):
        learn(units=8)
    new_process()
    assert "it crashed" in learn(units=8)[0]


def test_a_trial_draws_none_of_the_users_random_numbers():
    net, x = ck.OnlineRNN(3, 8, 2), torch.zeros(1, ROWS, 3)
    state = torch.get_rng_state()
    net(x)
    assert len(verdicts._known) == 1
    assert torch.get_rng_state().equal(state)


def test_a_capture_needs_an_earlier_trial(monkeypatch):
    monkeypatch.setattr(verdicts.runtime, "capturing", lambda device: True)
    with pytest.raises(RuntimeError, match="make the same call once before"):
        learn(units=8)


def test_cudnn_benchmark_times_the_paths_once_and_keeps_the_fastest(plant, monkeypatch):
    clock = Counter()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(trial, "time", mock.Mock(perf_counter=clock.total))
    runs = plant(single=lambda: nullcontext(clock.update(slow=2)), tiled=lambda: nullcontext(clock.update(fast=1)))
    learn(units=8)
    assert taken(runs) == ["tiled"]
    runs.clear()
    learn(units=8)
    assert runs == [("tiled", ROWS)]


@pytest.mark.filterwarnings("ignore:cola-kernels")
@pytest.mark.parametrize(
    ("method", "paths"),
    [
        ("forward_scan", ["resident"]),
        ("forward_scan", ["resident", "stepped"]),
        ("backward_scan", ["resident", "stepped"]),
    ],
)
def test_faulty_scans_give_way_and_the_gradient_stays_torchs(monkeypatch, method, paths):
    honest = getattr(TritonScans, method)

    def planted(scans, *arguments):
        with FAULTS["a wrong product"]() if scans.path in paths else nullcontext():
            honest(scans, *arguments)

    monkeypatch.setattr(TritonScans, method, planted)
    ours, theirs, x = ck.LSTM(3, 5), torch.nn.LSTM(3, 5), torch.randn(3, ROWS, 3)
    ours.load_state_dict(theirs.state_dict())
    grads = [torch.autograd.grad(layer(x)[0].square().sum(), list(layer.parameters())) for layer in (ours, theirs)]
    torch.testing.assert_close(*grads)
    failed = {path for (_, key, path), verdict in verdicts._known.items() if verdict.fault and key[0] in method}
    assert failed == set(paths)


NETS = {
    "tanh": {},
    "radlif": {"cell": "radlif"},
    "egru": {"cell": "egru", "loss": "bce"},
    "tokens": {"tokens": True, "num_layers": 2, "loss": "mse", "update": "sgd"},
    "traces": {"cell": "lstm", "rule": "eprop", "window": 2, "loss": "gaussian"},
    "spiking traces": {"cell": "radlif", "rule": "eprop", "window": 2},
}


@pytest.mark.parametrize("dtype", [None, pytest.param(torch.bfloat16, marks=pytest.mark.full)], ids=["tf32", "bf16"])
@pytest.mark.parametrize("name", [n if n == "traces" else pytest.param(n, marks=pytest.mark.full) for n in NETS])
def test_right_kernels_pass_at_narrow_precisions(monkeypatch, name, dtype):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(trial, "STEPS", 4)
    net, faults = ck.OnlineRNN(5, 20, 3, **NETS[name]), []
    data = make_data(net, 1, ROWS, lengths=True, resets=True, weights=True, lr=True)

    def judge(job):
        faults.extend(verdicts.judge(job, path, job.on_cpu).fault for path in job.paths)

    with choice.observed(judge), torch.autocast("cpu", dtype, enabled=dtype is not None):
        net.learn(**data)
    assert set(faults) == {None}
