"""OnlineRNN.learn under the rules "bptt" and "eprop", with windows of 8 steps and Adam, beside its peers on the CPU."""

from functools import partial

import pytest
import torch

import cola_kernels as ck
from bench.harness import CORES, THREAD_COUNTS, Table, on_threads
from bench.peers import windows as peers

# B, H, D, K. The kernels were tuned on the first seven.
SHAPES = [
    (1, 48, 8, 4),
    (1, 128, 28, 10),
    (1, 512, 64, 16),
    (8, 256, 64, 16),
    (32, 128, 28, 10),
    (32, 256, 64, 64),
    (64, 512, 64, 16),
    (3, 77, 5, 7),
    (60, 56, 13, 30),
    (19, 190, 90, 3),
    (45, 400, 39, 26),
]
TRACE_SHAPES = [(1, 64, 8, 4), (8, 100, 20, 5), (32, 128, 28, 10)]
OURS, WINDOW = "cola-kernels", 8
STOCK = {"gru": "nn.GRU", "lstm": "nn.LSTM"}
CASES = "microseconds per training step; cases are B, H, D, K"
WINDOWS = {cell: Table(f'{cell.upper()}, rule="bptt", {CASES}') for cell in STOCK}
TRACES = {cell: Table(f'{cell.upper()}, rule="eprop", {CASES}') for cell in STOCK}


def case(shape):
    return ", ".join(map(str, shape))


def problem(cell, rule, shape, T):
    B, H, D, K = shape
    net = ck.OnlineRNN(D, H, K, cell=cell, rule=rule, window=WINDOW)
    return net, torch.randn(T, B, D), torch.randint(K, (T, B))


def operations(net, B):
    """Those of one step's products. No gradient passes back from a window's first step."""
    H, sums = net.hidden_size, net.weight_l0.shape[1]
    return 2 * B * (sums * ((3 - 1 / WINDOW) * H + 2 * net.input_size) + 3 * H * net.output_size)


@pytest.mark.parametrize("cell", STOCK)
def test_the_peers_learn_the_same(cell):
    """Torch's second bias learns too, so it only comes close."""
    net, x, y = problem(cell, "bptt", (4, 9, 5, 3), 3 * WINDOW)
    stock, scanned = peers.stock(net, x, y)(), peers.jax_scan(net, x, y)()
    expected = torch.nn.functional.cross_entropy(net.learn(x, y).outputs[-WINDOW:].flatten(0, 1), y[-WINDOW:].flatten())
    assert float(scanned) == pytest.approx(float(expected), rel=1e-5)
    assert float(stock) == pytest.approx(float(expected), rel=2e-3)


def contenders():
    builders = {"stock": peers.stock, "JAX": peers.jax_scan, "JAX unrolled": partial(peers.jax_scan, unroll=WINDOW)}
    for cell in STOCK:
        for shape in SHAPES:
            yield pytest.param(cell, shape, OURS, None, len(CORES), id=f"{cell}-{case(shape)}-{OURS}")
            for label, build in builders.items():
                name = STOCK[cell] if label == "stock" else "JAX scan"
                for threads in THREAD_COUNTS if shape[0] * shape[1] ** 2 < 10**6 else [len(CORES)]:
                    yield pytest.param(cell, shape, name, build, threads, id=f"{cell}-{case(shape)}-{label}-{threads}")


@pytest.mark.parametrize(("cell", "shape", "name", "build", "threads"), list(contenders()))
def test_windows(measure, share_of_peak, cell, shape, name, build, threads):
    """A call of ours copies the model in and out, and one of JAX's has a fixed cost. Long calls hide both."""
    is_large = shape[1] > 256 or shape[0] * shape[1] ** 2 > 10**6
    T = 512 if name == OURS else 16 if is_large else 64 if build is peers.stock else 128
    net, x, y = problem(cell, "bptt", shape, T)
    with on_threads(threads):
        train = partial(net.learn, x, y) if name == OURS else build(net, x, y)
        microseconds = measure(WINDOWS[cell], case(shape), name, train, per=T)
    if name == OURS:
        share = share_of_peak(operations(net, shape[0]), microseconds)
        WINDOWS[cell].notes[case(shape)] = {"our share of the peak": share}


@pytest.mark.filterwarnings("ignore:ETP primitive")
@pytest.mark.parametrize("name", [OURS, "D-RTRL by steps", "D-RTRL by windows"])
@pytest.mark.parametrize("shape", TRACE_SHAPES, ids=case)
@pytest.mark.parametrize("cell", STOCK)
def test_traces(measure, cell, shape, name):
    T = 256 if name == OURS or shape[0] == 1 else 16
    net, x, y = problem(cell, "eprop", shape, T)
    with on_threads(len(CORES)):
        train = partial(net.learn, x, y) if name == OURS else peers.d_rtrl(net, x, y, "windows" in name)
        measure(TRACES[cell], case(shape), name, train, per=T)
