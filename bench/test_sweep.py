"""OnlineRNN and Ensemble on inputs far from the usual ones, beside nn.RNN doing the same job."""

from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import cola_kernels as ck
from bench.harness import CORES, THREAD_COUNTS, Table, on_threads
from cola_kernels import cpu
from cola_kernels.nn.arguments import make_batch
from cola_kernels.ops.online.call import Request, allocate


@dataclass(frozen=True)
class Case:
    B: int
    H: int
    D: int
    K: int
    T: int = 30
    layers: int = 1
    members: int = 0
    tokens: bool = False
    ragged: bool = False
    dtype: torch.dtype = torch.float32
    learning: bool = True


USUAL = Case(24, 150, 20, 9)
CASES = {
    "tiny: B 1, H 3": Case(1, 3, 1, 2),
    "usual: B 24, H 150, T 30": USUAL,
    "ten times the steps": replace(USUAL, T=300),
    "ten times the rows": replace(USUAL, B=240),
    "ten times the units": replace(USUAL, H=1500),
    "B 1,024, H 21": Case(1024, 21, 5, 3),
    "B 1,024, H 300": Case(1024, 300, 40, 12, T=10),
    "B 1, H 2,048": Case(1, 2048, 30, 10),
    "B 48, H 2,048": Case(48, 2048, 30, 10, T=10),
    "3,000 inputs": replace(USUAL, D=3000),
    "5,000 classes": replace(USUAL, K=5000),
    "10,000 tokens": replace(USUAL, D=10_000, tokens=True),
    "T 1": replace(USUAL, T=1),
    "T 1, B 2, H 1,000": Case(2, 1000, 20, 9, T=1),
    "T 1, 10,000 tokens": replace(USUAL, D=10_000, tokens=True, T=1),
    "ragged": replace(USUAL, ragged=True),
    "float64": replace(USUAL, dtype=torch.float64),
    "3 layers": replace(USUAL, layers=3),
    "50 nets: B 4, H 40": Case(4, 40, 6, 3, members=50),
    "50 nets, T 1": Case(4, 40, 6, 3, members=50, T=1),
    "inference": replace(USUAL, learning=False),
    "inference, 5,000 classes": replace(USUAL, K=5000, learning=False),
    "inference, B 1,024, H 300": Case(1024, 300, 40, 12, T=10, learning=False),
    "inference, B 1, H 2,048": Case(1, 2048, 30, 10, learning=False),
    "inference, T 1, B 2, H 1,000": Case(2, 1000, 20, 9, T=1, learning=False),
    "inference, T 1, 10,000 tokens": replace(USUAL, D=10_000, tokens=True, T=1, learning=False),
}
TABLE = Table("Microseconds per step; unless named, the sizes are those of the usual case")


def data(case):
    grid = case.T, case.B
    x = torch.randint(case.D, grid) if case.tokens else torch.randn(*grid, case.D, dtype=case.dtype)
    return x, torch.randint(case.K, grid), torch.linspace(1, case.T, case.B).long() if case.ragged else None


def nets(case):
    options = {"num_layers": case.layers, "tokens": case.tokens, "dtype": case.dtype}
    return [ck.OnlineRNN(case.D, case.H, case.K, **options) for _ in range(case.members or 1)]


def layer(case):
    (x, y, lengths), net = data(case), ck.Ensemble(nets(case)) if case.members else nets(case)[0]
    return partial(net.learn, x, y, lengths=lengths) if case.learning else partial(net, x, lengths=lengths)


def bare_kernel(case):
    (x, y, lengths), members = data(case), nets(case)
    net, models = members[0], [member.model() for member in members]
    batch = make_batch(net.form, net.stats, x, None, lengths, None, y if case.learning else None)
    results = allocate(net.design, models, batch, Request("cpp", False, bool(case.members)))
    return partial(cpu.online.run, net.design, models, batch, results)


def stock(case):
    """BPTT with SGD, or inference. Tokens go through a sparse embedding of width 16, which is less work than ours."""
    x, y, lengths = data(case)

    def one_net():
        embed = torch.nn.Embedding(case.D, 16, sparse=True) if case.tokens else torch.nn.Identity()
        rnn = torch.nn.RNN(16 if case.tokens else case.D, case.H, case.layers)
        modules = torch.nn.ModuleList([embed, rnn, torch.nn.Linear(case.H, case.K)]).to(case.dtype)
        return *modules, torch.optim.SGD(modules.parameters(), lr=0.01)

    stock_nets = [one_net() for _ in range(case.members or 1)]
    if case.ragged:
        x, y = (pack_padded_sequence(each, lengths, enforce_sorted=False) for each in (x, y))

    @torch.inference_mode(not case.learning)
    def run():
        for embed, rnn, head, optimizer in stock_nets:
            outputs = head(rnn(x)[0].data if case.ragged else rnn(embed(x))[0].flatten(0, 1))
            if case.learning:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(outputs, y.data.flatten()).backward()
                optimizer.step()

    return run


@pytest.mark.parametrize(
    ("contender", "build", "threads"),
    [
        ("cola-kernels", layer, len(CORES)),
        ("its bare kernel", bare_kernel, len(CORES)),
        *(("nn.RNN", stock, threads) for threads in THREAD_COUNTS),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_sweep(measure, name, contender, build, threads):
    with on_threads(threads):
        measure(TABLE, name, contender, build(CASES[name]), per=CASES[name].T)
