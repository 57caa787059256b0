"""ConvRNN beside BPTT on the CPU. One label per sequence."""

from functools import partial

import pytest
import torch
from torch import nn

import cola_kernels as ck
from bench.harness import THREAD_COUNTS, Table, on_threads
from bench.peers import cells_torch

OURS, K = "cola-kernels", 10
BUILT_IN = Table("ConvRNN, microseconds per training step; cases are the inputs' shape and the hidden channels")
OWN = Table("The same with a user's own encoder, which runs in torch")
PEERS = {
    "BPTT as usually written": partial(cells_torch.bptt, adam=True, tuned=False),
    "hand-tuned BPTT": cells_torch.bptt,
}
CASES = [((32, 1, 28, 28), 32), ((128, 3, 32, 32), 64), ((20, 32, 2, 32, 32), 32), ((60, 8, 2, 64, 64), 16)]
UNTUNED_CASES = [((50, 3, 45, 45), 24), ((12, 1, 36, 20), 100), ((40, 1, 2, 60, 80), 20), ((8, 6, 2, 90, 120), 40)]


def enter(measure, table, net, shape, name, threads):
    x, y = torch.randn(shape), torch.randint(K, shape[-4:-3])
    with on_threads(threads):
        train = partial(net.learn, x, y) if name == OURS else PEERS[name](net, x, y)
        kind, steps = ("stills", net.steps) if x.dim() == 4 else ("frames", len(x))
        measure(table, f"{kind} {list(shape)}, {net.hidden_channels}", name, train, per=steps)


def test_the_peer_runs_the_same_net():
    net, images = ck.ConvRNN(1, 5, K), torch.randn(4, 1, 12, 12)
    torch.testing.assert_close(cells_torch.ConvRNN(net)(images), net(images)[0])


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize("name", [OURS, *PEERS])
@pytest.mark.parametrize(("shape", "H"), CASES + UNTUNED_CASES, ids=str)
def test_built_in_encoder(measure, shape, H, name, threads):
    enter(measure, BUILT_IN, ck.ConvRNN(shape[-3], H, K), shape, name, threads)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize("name", [OURS, "hand-tuned BPTT"])
@pytest.mark.parametrize(("shape", "H"), CASES[::2], ids=str)
def test_own_encoder(measure, shape, H, name, threads):
    encoder = nn.Sequential(nn.Conv2d(shape[-3], 16, 5, stride=2, padding=2), nn.ReLU(), nn.MaxPool2d(2))
    enter(measure, OWN, ck.ConvRNN(shape[-3], H, K, encoder=encoder), shape, name, threads)
