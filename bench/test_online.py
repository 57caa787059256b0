"""OnlineRNN.learn, with default settings, beside its peers on the CPU."""

import copy
from functools import partial

import pytest
import torch

import cola_kernels as ck
from bench.harness import CORES, THREAD_COUNTS, Table, on_threads
from bench.peers import online as peers

# B, H, D, K. The kernel was tuned on the first seven.
SHAPES = [
    (1, 64, 8, 4),
    (1, 256, 16, 8),
    (16, 128, 28, 10),
    (32, 128, 28, 10),
    (64, 128, 28, 10),
    (64, 256, 64, 64),
    (32, 512, 64, 16),
    (3, 47, 5, 7),
    (7, 333, 21, 3),
    (50, 200, 39, 26),
    (129, 385, 100, 11),
    (40, 777, 30, 5),
]
OURS = "cola-kernels"
# Name, builder, steps per call. Shorter sequences suit the peers that pay per step or keep activations.
PEERS = [
    ("JAX scan", peers.jax_scan, 200),
    ("JAX scan", partial(peers.jax_scan, unroll=4), 200),
    ("nn.RNN, BPTT", peers.bptt, 50),
    ("nn.RNN, BPTT", peers.bptt, 200),
    ("eager PyTorch", peers.torch_loop, 20),
    ("compiled PyTorch", peers.compiled_loop, 20),
]

TRAINING = Table("Microseconds per training step; cases are B, H, D, K")
ONE_STEP = Table("Microseconds per call of one step, carrying the state")


def case(shape):
    return ", ".join(map(str, shape))


def data(T, B, D, K):
    return torch.randn(T, B, D), torch.randint(K, (T, B))


def test_the_peers_run_the_same_rule():
    net = ck.OnlineRNN(5, 9, 3, update="sgd", lr=peers.LR)
    x, y = data(30, 4, 5, 3)
    onehot, first = torch.nn.functional.one_hot(y, 3).float(), peers.first_carry(net, 4)
    carry = copy.deepcopy(first)
    for u, target in zip(x, onehot, strict=True):
        carry, last = peers.torch_step(carry, u, target)
    _, scanned = peers.jitted_scan(1)(tuple(tensor.numpy() for tensor in first), x.numpy(), onehot.numpy())
    expected = net.learn(x, y).outputs[-1]
    torch.testing.assert_close([last, torch.tensor(scanned[-1].tolist())], [expected] * 2)


def contenders():
    for shape in SHAPES:
        yield pytest.param(shape, OURS, None, 200, len(CORES), id=f"{case(shape)}-{OURS}")
        for name, build, steps in PEERS:
            for threads in THREAD_COUNTS:
                yield pytest.param(shape, name, build, steps, threads, id=f"{case(shape)}-{name}-{threads}")


@pytest.mark.parametrize(("shape", "name", "build", "T", "threads"), list(contenders()))
def test_training(measure, share_of_peak, shape, name, build, T, threads):
    B, H, D, K = shape
    x, y = data(T, B, D, K)
    with on_threads(threads):
        train = partial(ck.OnlineRNN(D, H, K).learn, x, y) if name == OURS else build(x, y, H, K)
        microseconds = measure(TRAINING, case(shape), name, train, per=T)
    if name == OURS:
        operations = 2 * B * (2 * H * (H + D) + 3 * H * K)
        TRAINING.notes[case(shape)] = {"our share of the peak": share_of_peak(operations, microseconds)}


@pytest.mark.parametrize("name", [OURS, "JAX scan", "eager PyTorch"])
@pytest.mark.parametrize("shape", [(1, 64, 8, 4), (1, 256, 16, 8), (7, 333, 21, 3)], ids=case)
def test_one_step(measure, shape, name):
    B, H, D, K = shape
    x, y = data(1, B, D, K)
    net, state = ck.OnlineRNN(D, H, K), None

    def ours():
        nonlocal state
        state = net.learn(x, y, state).state

    build = peers.jax_scan if name == "JAX scan" else peers.torch_loop
    with on_threads(len(CORES) if name == OURS else 1):
        measure(ONE_STEP, case(shape), name, ours if name == OURS else build(x, y, H, K))
