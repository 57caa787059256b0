"""The spiking and event-based cells beside their peers on the CPU. One label per sequence."""

from functools import partial

import pytest
import torch

import cola_kernels as ck
from bench.harness import THREAD_COUNTS, Table, on_threads
from bench.peers import cells_jax, cells_torch, spiking

OURS, T, K = "cola-kernels", 100, 10
every_thread_count = pytest.mark.parametrize("threads", THREAD_COUNTS)

RLIF = Table("RLIF, microseconds per training step, with 10% input spikes; cases are B, D, H")
EGRU = Table("EGRU, microseconds per training step, with 10% input spikes; cases are B, D, H")

SPIKING_PEERS = {
    "snnTorch, BPTT": ("snntorch", spiking.snntorch_bptt),
    "SpikingJelly, BPTT": ("spikingjelly", spiking.spikingjelly_bptt),
    "pp-prop": ("braintrace", spiking.pp_prop),
}
BPTT_PEERS = {
    "eager PyTorch, BPTT": cells_torch.bptt,
    "compiled PyTorch, BPTT": partial(cells_torch.bptt, compiled=True),
    "JAX scan, BPTT": cells_jax.bptt,
}
SHAPES = [(32, 128, 128), (1, 40, 64), (64, 700, 256)]
UNTUNED_SHAPES = [(1, 9, 21), (5, 33, 190), (100, 12, 48), (16, 200, 400)]


def case(shape):
    return ", ".join(map(str, shape))


def spikes(B, D):
    return torch.rand(T, B, D) < 0.1, torch.randint(K, (B,))


def test_the_bptt_peers_run_the_same_cells():
    x = spikes(4, 30)[0]
    egru, radlif = ck.EGRU(30, 9, K), ck.OnlineRNN(30, 9, K, cell="radlif")
    for net in (egru, radlif):
        theirs = cells_jax.outputs(*cells_jax.parameters(net), x[:20].numpy(), net.readout_decay)
        torch.testing.assert_close(torch.tensor(theirs.tolist()), net(x[:20])[0])
    torch.testing.assert_close(cells_torch.EGRU(egru)(x[:20].float()), egru(x[:20])[0])


@every_thread_count
@pytest.mark.parametrize("name", [OURS, *SPIKING_PEERS, "JAX scan, BPTT"])
@pytest.mark.parametrize("shape", SHAPES, ids=case)
def test_rlif(measure, shape, name, threads):
    B, D, H = shape
    (x, y), net = spikes(B, D), ck.OnlineRNN(D, H, K, cell="rlif")
    with on_threads(threads):
        if name in SPIKING_PEERS:
            package, build = SPIKING_PEERS[name]
            pytest.importorskip(package, reason=f"needs {package}: see bench/README.md")
            train = build(x, y, H, K)
        else:
            train = partial(net.learn, x, y) if name == OURS else cells_jax.bptt(net, x, y)
        measure(RLIF, case(shape), name, train, per=T)


@every_thread_count
@pytest.mark.parametrize("name", [OURS, *BPTT_PEERS])
@pytest.mark.parametrize("shape", SHAPES + UNTUNED_SHAPES, ids=case)
def test_egru(measure, shape, name, threads):
    B, D, H = shape
    (x, y), net = spikes(B, D), ck.EGRU(D, H, K)
    with on_threads(threads):
        train = partial(net.learn, x, y) if name == OURS else BPTT_PEERS[name](net, x, y)
        measure(EGRU, case(shape), name, train, per=T)
