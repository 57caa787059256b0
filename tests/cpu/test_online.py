"""The C++ loop on each instruction set and number of threads, and inside a live process."""

import copy
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_kernels import cpu
from cola_kernels.spec.losses import LOSSES, Loss
from tests.support import assert_close, assert_matches_reference, assert_unchanged, make_data, oracle_of, snapshot

MASKS = {"lengths": True, "resets": True, "gaps": True, "weights": True, "lr": True}
DOUBLE = {"dtype": torch.float64}


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request):
    if request.param not in cpu.instruction_sets():
        pytest.skip(f"this CPU has no {request.param}")
    return request.param


@pytest.fixture(params=[1, 2, 3], ids="{}-threads".format)
def _each_way(instruction_set, request):
    with cpu.forced(instruction_set, request.param):
        assert cpu.instruction_set() == instruction_set
        yield


@pytest.mark.usefixtures("_each_way")
@pytest.mark.parametrize(
    ("sizes", "shape", "options", "masks"),
    [
        pytest.param((28, 129, 10), (6, 37), {}, {}, id="plain"),
        pytest.param((5, 50, 70), (8, 9), {"loss": "mse"}, MASKS, id="masks"),
        pytest.param((5, 50, 300), (9, 8), {}, {}, id="many-outputs"),
        pytest.param((5, 128, 3), (1, 3), {"weight_decay": 0.5}, {}, id="in-place"),
        pytest.param((40, 64, 3), (1, 2), DOUBLE | {"cell": "rlif", "update": "sgd"}, {}, id="in-place-spiking"),
        pytest.param((20, 70, 4), (20, 2), DOUBLE | {"cell": "egru", "loss": "gaussian"}, MASKS, id="gates"),
        pytest.param(
            (90, 50, 4), (9, 6), DOUBLE | {"cell": "egru", "tokens": True, "loss": "bce"}, {}, id="gate-tokens"
        ),
        pytest.param((6, [102, 53], 4), (9, 6), DOUBLE | {"cell": ["lru", "tanh"]}, MASKS, id="two-outputs"),
        pytest.param((9, 200, 3), (40, 1), {}, {"gaps": True}, id="held-back"),
        pytest.param((9, 150, 3), (25, 9), DOUBLE | {"tokens": True, "weight_decay": 4.0}, MASKS, id="held-back-decay"),
        pytest.param((300, 50, 3), (12, 4), DOUBLE | {"tokens": True, "weight_decay": 4.0}, MASKS, id="unused-tokens"),
        pytest.param((7, 35, 4), (8, 5), DOUBLE | {"num_layers": 3, "update": "sgd"}, MASKS, id="stack"),
        pytest.param((40, 70, 4), (20, 5), DOUBLE | {"cell": "rlif"}, MASKS, id="sparse"),
        pytest.param((3, 37, 4), (20, 2), DOUBLE | {"cell": "radlif", "num_layers": 2}, {}, id="spiking-stack"),
    ],
)
def test_learning_and_inference_match_the_reference(sizes, shape, options, masks):
    net = ck.OnlineRNN(*sizes, **options)
    data = make_data(net, *shape, **masks)
    state = assert_matches_reference(net, data).state
    for inputs in (data["inputs"], data["inputs"][:1]):
        assert_close(net(inputs, state)[0], oracle_of(net)(inputs, state)[0], 1e-5)


@pytest.mark.usefixtures("_each_way")
@pytest.mark.parametrize("cell", ["tanh", "rlif"])
def test_single_steps_between_snapshots_change_the_lead_where_it_is(cell):
    net = ck.OnlineRNN(40, 80, 3, cell=cell, weight_decay=0.5, **DOUBLE)
    state = net.learn(**make_data(net, 300, 2)).state
    for seed in range(7):
        state = assert_matches_reference(net, make_data(net, 1, 2, seed=seed), state).state


@pytest.mark.parametrize(("field", "name"), [("cell", "no cell"), ("loss", "no loss")])
def test_an_unknown_cell_or_loss_is_an_error(field, name, monkeypatch):
    if field == "cell":
        monkeypatch.setattr(ck.cells.Tanh, "kernel", "unknown")
    else:
        monkeypatch.setitem(LOSSES, "unknown", Loss("unknown"))
    net = ck.OnlineRNN(3, 1237, 2, loss="unknown" if field == "loss" else "mse")
    with pytest.raises(ValueError, match=f"{name} unknown"):
        net.learn(torch.ones(2, 1, 3), torch.ones(2, 1, 2))


@pytest.mark.usefixtures("_each_way")
def test_spiking_cells_switch_between_sparse_and_dense_steps():
    net = ck.OnlineRNN(60, 40, 3, cell="rlif", **DOUBLE)
    data = make_data(net, 18, 4)
    data["inputs"][::3] += 0.125
    assert_matches_reference(net, data)


@pytest.mark.usefixtures("_each_way")
def test_the_gradient_of_the_inputs_matches_the_reference():
    net = ck.OnlineRNN(70, 150, 3, num_layers=2)
    data = make_data(net, 6, 5, **MASKS)
    ours, theirs = (torch.tensor(data["inputs"], requires_grad=True) for _ in range(2))
    oracle_of(net).learn(**data | {"inputs": theirs}).loss.backward()
    net.learn(**data | {"inputs": ours}).loss.backward()
    assert_close(ours.grad, theirs.grad, 1e-5)


@pytest.mark.usefixtures("_each_way")
def test_a_fault_that_one_thread_sees_stops_them_all():
    net = ck.OnlineRNN(4, 64, 3)
    data, state, before = make_data(net, 5, 2), net.initial_state(2), snapshot(net)
    state[0, 0, 1, 63] = torch.inf
    with pytest.raises(ValueError, match="state"):
        net.learn(**data, state=state)
    assert_unchanged(net, before)


@pytest.mark.parametrize(("members", "threads"), [(5, 2), (2, 3)])
def test_an_ensemble_is_shared_out_by_models_or_by_units(members, threads):
    ensemble = ck.Ensemble(ck.OnlineRNN(40, 50, 3, tokens=True) for _ in range(members))
    data, alone = make_data(ensemble[0], 9, 3), copy.deepcopy(list(ensemble))
    with cpu.forced(threads=threads):
        ensemble.learn(**data)
    for member, net in zip(ensemble, alone, strict=True):
        net.learn(**data)
        torch.testing.assert_close(snapshot(member), snapshot(net), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tanh_is_accurate_over_its_whole_range(instruction_set, dtype):
    x = torch.logspace(-20, 11, 4000, dtype=dtype)
    x = torch.cat([x, -x, torch.linspace(-10, 10, 4001, dtype=dtype)])
    net = ck.OnlineRNN(1, 1, 1, dtype=dtype)
    net.weight_l0[:, 0], net.readout[0] = torch.tensor([0, 1, 0]), torch.tensor([1, 0])
    with cpu.forced(instruction_set):
        outputs, _ = net(x[None, :, None])
    torch.testing.assert_close(outputs.flatten(), x.tanh(), rtol=4 * torch.finfo(dtype).eps, atol=0)


def learn_copy(net, data):
    net = copy.deepcopy(net)
    net.learn(**data)
    return snapshot(net)


def test_two_python_threads_and_repeated_runs_give_the_same_bits():
    net = ck.OnlineRNN(8, 96, 5)
    data = make_data(net, 200, 16)
    with cpu.forced(threads=2), ThreadPoolExecutor(2) as pool:
        first, *others = pool.map(lambda _: learn_copy(net, data), range(4))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def test_a_forked_child_learns_after_the_parent_has_used_threads():
    net = ck.OnlineRNN(8, 64, 5)
    data = make_data(net, 20, 4)
    with cpu.forced(threads=2):
        net.learn(**data)
        child = multiprocessing.get_context("fork").Process(target=lambda: net.learn(**data), daemon=True)
        child.start()
    child.join(300)
    assert child.exitcode == 0


@pytest.mark.parametrize("members", [0, 3])
def test_ctrl_c_stops_an_endless_call_and_keeps_the_weights(members):
    net = ck.Ensemble(ck.OnlineRNN(2, 64, 3) for _ in range(members)) if members else ck.OnlineRNN(2, 64, 3)
    before, endless = snapshot(net), np.broadcast_to(np.ones((1, 4, 2)), (10**12, 4, 2))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()  # it can only run if the GIL is released
    with cpu.forced(threads=2), pytest.raises(KeyboardInterrupt):
        net.learn(endless, [0, 1, 2, 0], return_outputs=False)
    signal.signal(signal.SIGINT, handler)
    assert_unchanged(net, before)


MEMORY = """
import sys, torch, cola_kernels as ck
assert not {"triton", "safetensors", "scipy"} & set(sys.modules)
net = ck.OnlineRNN(8, 16, 4, batch_first=True)
x, y = torch.ones(2, 10**6, 8, dtype=torch.uint8), torch.ones(2, 10**6, dtype=torch.int16)
lr = torch.full((10**6,), 0.01)
for T in (1000, 10**6):
    net.learn(x[:, :T], y[:, :T], lr=lr[:T], step_weights=lr[:T], lengths=[T, 5], return_outputs=False)
    net.learn(x[:, :T], y[:, 0], return_outputs=False)
    state = None
    for _ in range(T // 20):
        state = net.learn(x[:, :1], y[:, :1], state).state
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory, in KiB")
@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitiser holds freed memory back")
def test_peak_memory_does_not_grow_with_the_steps_or_the_calls():
    short, long = map(int, subprocess.check_output([sys.executable, "-c", MEMORY]).split())
    assert long - short < 512  # one byte per step would be 977


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("options", [{}, {"tokens": True, "loss": "mse"}, DOUBLE | {"cell": "radlif"}])
def test_a_short_plain_call_takes_the_quick_way_to_the_same_bits(options, batch_first, monkeypatch):
    net = ck.OnlineRNN(4, 20, 3, batch_first=batch_first, **options)
    twin, data = copy.deepcopy(net), make_data(net, 3, 5)
    x, y = (torch.as_tensor(value) for value in data.values())
    no_resets = torch.zeros(3, 5, dtype=torch.bool)
    state = twin(x, resets=no_resets)[1]
    expected = *twin.learn(x, y, state, resets=no_resets), *twin(x, state, resets=no_resets)

    monkeypatch.delattr(cpu.online, "run")
    version = net.readout._version
    actual = *net.learn(**data, state=state), *net(x, state)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    assert_unchanged(net, snapshot(twin))
    assert net.readout._version > version


def test_a_lazily_negated_tensor_is_read_as_its_values():
    net, x = ck.OnlineRNN(4, 9, 3), torch.randn(2, 3, 4, dtype=torch.cfloat)
    torch.testing.assert_close(net(x.conj().imag), net(-x.imag))


def test_more_rows_than_16_bits_count_and_inputs_further_apart_than_32_bits_reach():
    net = ck.OnlineRNN(2, 3, 2, **DOUBLE)
    assert_matches_reference(net, make_data(net, 2, 70_000))
    far = torch.empty(2**32 + 2, dtype=torch.uint8).as_strided((3, 1, 2), (2**31, 0, 1))  # its pages stay untouched
    far.copy_(torch.arange(6).view(3, 1, 2))
    assert_matches_reference(net, {"inputs": far, "targets": [1]})


def test_no_more_threads_are_used_than_there_are_cores(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1000)
    assert cpu.threads() <= os.cpu_count()
