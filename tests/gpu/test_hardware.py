"""What only a GPU can show: races, hangs, streams, graphs and large sizes.

Without one, `make gpu-check` runs a small version of those that the interpreter can follow, as a rehearsal.
"""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cola_kernels as ck
from cola_kernels.gpu.common import runtime
from cola_kernels.ops.online.call import Request, execute
from cola_kernels.spec.online import Batch
from tests.rnn_support import assert_all_close, both_passes, make_rnn, twin
from tests.support import TRITON, assert_close, assert_matches_reference, make_data, oracle_of, snapshot

ON_GPU = not TRITON.interpreted
pytestmark = [] if ON_GPU else [pytest.mark.full]
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def size(on_gpu, in_rehearsal):
    return on_gpu if ON_GPU else in_rehearsal


def tensors(net, T, B, **masks):
    return {name: TRITON.tensor(value) for name, value in make_data(net, T, B, **masks).items()}


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("B", "H"), [(16, 128), (16, 512), (64, 1024)], ids=["single", "split", "tiled"])
def test_runs_repeat_bit_for_bit(deterministic, monkeypatch, B, H):
    """Any difference is a race."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    start = TRITON.net(28, size(H, 20), 10)
    data, first = tensors(start, size(1000, 2), B, resets=True), None
    for _ in range(size(100, 2)):
        net = copy.deepcopy(start)
        run = tuple(net.learn(**data)), snapshot(net)
        first = first or run
        torch.testing.assert_close(run, first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["tf32", "bf16"])
@pytest.mark.parametrize(("B", "H"), [(16, 128), (64, 128), (16, 512), (64, 1024), (16, 2048), (130, 2100)])
def test_the_largest_entries_stay_close_to_the_reference(monkeypatch, B, H, dtype):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    net = TRITON.net(28, size(H, 20), 10, lr=0.01)
    data, oracle, before = make_data(net, size(10, 1), size(B, 2)), oracle_of(net), net.weight_l0.cpu().clone()
    with torch.autocast(TRITON.device, dtype, enabled=dtype is not None):
        outputs = net.learn(**data).outputs
    assert_close(outputs, oracle.learn(**data).outputs, 3e-2 if dtype else 6e-3)
    assert_close(net.weight_l0.cpu() - before, oracle.weight_l0 - before, 3e-2 if dtype else 6e-3)


@pytest.mark.parametrize("lie", [False, True], ids=["in waves", "refused by the driver"])
def test_more_programs_than_fit_at_once(force, monkeypatch, lie):
    force("split")
    if lie:
        monkeypatch.setattr(runtime, "processors", lambda device: 10**6)
    ensemble = ck.Ensemble(TRITON.net(4, size(256, 20), 3) for _ in range(size(100, 2)))
    data, oracle = make_data(ensemble[0], size(5, 1), 4), oracle_of(ensemble[-1])
    assert_close(ensemble.learn(**data).state[-1], oracle.learn(**data).state, 2e-4)


def test_replayed_graphs_give_each_call_exactly_its_own_updates(force):
    force("tiled")
    net = TRITON.net(5, 20, 3, dtype=torch.float64)
    for seed in range(3):  # launched, then captured, then replayed
        assert_matches_reference(net, make_data(net, size(70, 1), 3, seed=seed, resets=True))


@pytest.mark.parametrize("rule", ["cola", "bptt"])
def test_a_wide_layers_replayed_graphs_equal_the_reference(rule):
    layer = make_rnn(TRITON, 3, 130, rule=rule)
    oracle, T = twin(layer), size(70, 1)
    for seed in range(3):
        assert_all_close(both_passes(layer, T, 3, seed=seed), both_passes(oracle, T, 3, seed=seed), 2e-4)


def test_replayed_windows_give_each_call_exactly_its_own_updates():
    net = TRITON.net(5, size(40, 4), 3, cell="lstm", rule="eprop", window=3, dtype=torch.float64)
    for seed in range(3):
        assert_matches_reference(net, make_data(net, size(20, 4), 3, seed=seed, resets=True))


@needs_gpu
@pytest.mark.parametrize("options", [{"num_layers": 2}, {"cell": "lstm"}], ids=["tiled", "windows"])
def test_our_graphs_leave_another_threads_dropout_and_synchronisation_alone(options):
    net, done = TRITON.net(5, 200, 3, **options), threading.Event()

    def disturb():
        while not done.is_set():
            torch.nn.functional.dropout(torch.randn(100, device="cuda"))
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(disturb)
        try:
            for T in [*range(1, 33)] * 2:
                net.learn(**make_data(net, T, 4))
        finally:
            done.set()
        other.result()


def test_more_rows_than_a_second_grid_axis_holds():
    net = TRITON.net(2, 8, 2)
    assert_matches_reference(net, make_data(net, 2, size(70_000, 70)))


@pytest.mark.parametrize("num_layers", [1, 2], ids=["single", "tiled"])
def test_more_models_than_a_second_grid_axis_holds(num_layers):
    net = TRITON.net(1, 2, 2, num_layers=num_layers)
    batch = Batch(TRITON.tensor(torch.randn(2, 1, 1)))
    request, models = Request("triton", False, True), [net.model()] * size(66_000, 2)
    outputs = execute(net.design, models, batch, request)[0].outputs
    assert_close(outputs[-1], net(batch.inputs)[0], 1e-6)


@needs_gpu
def test_more_weights_than_32_bits_can_index():
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    small, D = TRITON.net(2, 1024, 2, tokens=True), 2**21 + 8
    with torch.device("cuda"):
        net = TRITON.net(D, 1024, 2, tokens=True)
    net.weight_l0[:1024], net.weight_l0[-3:] = small.weight_l0[:1024], small.weight_l0[-3:]
    net.readout.copy_(small.readout)
    x, y = make_data(small, 4, 2).values()
    assert_close(net.learn(x + D - 2, y).outputs, small.learn(x, y).outputs, 2e-4)
    assert_close(net.weight_l0[-3:], small.weight_l0[-3:], 2e-4)


@needs_gpu
def test_two_threads_on_side_streams_beside_other_work(path):
    nets, busy = [TRITON.net(5, 32, 3) for _ in range(2)], torch.randn(8192, 8192, device="cuda")
    data, alone = tensors(nets[0], 100, 4), copy.deepcopy(nets)

    def learn(net):
        return [net.learn(**data).outputs for _ in range(3)][-1].cpu()

    def learn_aside(net):
        with torch.cuda.stream(torch.cuda.Stream()):
            return learn(net)

    expected = [learn(net) for net in alone]
    for _ in range(20):
        busy @ busy
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(learn_aside, nets)), expected)


@needs_gpu
def test_a_call_waits_for_its_own_stream(path):
    net = TRITON.net(5, 32, 3)
    data = tensors(net, 3, 2)
    expected = copy.deepcopy(net).learn(**data).outputs.cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(data["inputs"])
        torch.cuda._sleep(10**8)
        late.copy_(data["inputs"])
        torch.testing.assert_close(net.learn(late, data["targets"]).outputs.cpu(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_net_on_another_gpu_than_the_current_one(path):
    net = ck.OnlineRNN(5, 32, 3, backend="triton", device="cuda:1")
    for _ in range(3):
        assert_matches_reference(net, make_data(net, 3, 2))
    with pytest.raises(ValueError, match="is on cuda:0, expected cuda:1"):
        net.learn(**tensors(net, 3, 2))
