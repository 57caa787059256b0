"""RNN, GRU and LSTM beside torch's, on the CPU and on a GPU where there is one."""

from functools import cache
from itertools import product
from typing import NamedTuple

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import cola_kernels as ck
from bench.harness import CORES, THREAD_COUNTS, Table, on_threads


class Case(NamedTuple):
    T: int
    B: int
    H: int
    D: int
    variant: str = ""

    def __str__(self):
        return ", ".join(str(field) for field in self if field)


VARIANTS = {
    "2 layers, both ways": {"num_layers": 2, "bidirectional": True},
    "batch_first": {"batch_first": True},
}
GROUPS = {
    "the standard shapes": [
        Case(100, *shape)
        for shape in [(1, 64, 8), (1, 256, 16), (16, 128, 28), (64, 128, 28), (64, 256, 64), (32, 512, 64)]
    ],
    "other shapes and options": [
        Case(1, 1, 64, 8),
        Case(1, 50, 200, 39),
        Case(1000, 3, 47, 5),
        Case(30, 7, 1100, 300),
        Case(12, 1000, 24, 500),
        Case(40, 33, 150, 70, "2 layers, both ways"),
        Case(40, 33, 150, 70, "batch_first"),
        Case(40, 33, 150, 70, "packed"),
    ],
}
COLA, EXACT, INFERENCE = 'forward and backward, rule="cola"', "forward and backward, exact", "inference"
MODES = {"RNN": [COLA, EXACT, INFERENCE], "GRU": [EXACT, INFERENCE], "LSTM": [EXACT, INFERENCE]}
OURS = "cola-kernels"


@cache
def table(device, kind, mode, group):
    return Table(f"{kind}, microseconds per step on {device}, {mode}, {group}; cases are T, B, H, D")


def contenders():
    for device, kind, group in product(["cpu", "cuda"][: 1 + torch.cuda.is_available()], MODES, GROUPS):
        for case, mode in product(GROUPS[group], MODES[kind]):
            is_long = case.T * case.B * case.H**2 > 10**8  # there torch is always faster on all threads
            peer_threads = THREAD_COUNTS if device == "cpu" and not is_long else [len(CORES)]
            for name, threads in [(OURS, len(CORES)), *((f"nn.{kind}", count) for count in peer_threads)]:
                label = f"{device}-{kind}-{case}-{mode}-{name}-{threads}"
                yield pytest.param(device, kind, group, case, mode, name, threads, id=label)


@pytest.mark.filterwarnings("ignore:with rule=.cola., a call of one step")
@pytest.mark.parametrize(("device", "kind", "group", "case", "mode", "name", "threads"), list(contenders()))
def test_passes(measure, device, kind, group, case, mode, name, threads):
    T, B, H, D, variant = case
    torch.manual_seed(0)
    own_options = {"rule": "cola" if mode == COLA else "bptt"} if kind == "RNN" else {}
    layer = getattr(ck, kind)(D, H, **VARIANTS.get(variant, {}), **own_options, device=device)
    layer = layer if name == OURS else layer.to_torch()
    inputs = torch.randn(*((B, T) if layer.batch_first else (T, B)), D, device=device)
    h_0, weights = torch.randn(len(layer.all_weights), B, H, device=device), list(layer.parameters())
    if kind == "LSTM":
        h_0 = h_0, torch.randn_like(h_0)
    if variant == "packed":
        inputs = pack_padded_sequence(inputs, torch.linspace(T, 1, B).long())

    def forward():
        output, _ = layer(inputs, h_0)
        return output.data if variant == "packed" else output

    gradient = torch.randn(forward().shape, device=device)

    def call():
        output = forward()
        if mode != INFERENCE:
            for weight in weights:
                weight.grad = None
            output.backward(gradient)
        if device == "cuda":
            torch.cuda.synchronize()

    with on_threads(threads), torch.set_grad_enabled(mode != INFERENCE):
        measure(table(device, kind, mode, group), str(case), name, call, per=T)


class Idle(torch.autograd.Function):
    """Has a layer's arguments and results, and computes nothing: it shows what Python's autograd costs."""

    @staticmethod
    def forward(ctx, inputs, h_0, *weights):
        ctx.weights = weights
        return torch.empty_like(h_0), torch.empty_like(h_0)

    @staticmethod
    def backward(ctx, *_):
        return None, None, *map(torch.empty_like, ctx.weights)


ONE_STEP = Table("Microseconds for one step of one row, forward and backward, exact")


@pytest.mark.parametrize("name", [OURS, "nn.RNN", "an idle Function"])
def test_one_step_beside_an_idle_function(measure, name):
    layer = ck.RNN(8, 64, rule="bptt") if name == OURS else torch.nn.RNN(8, 64)
    inputs, h_0, weights = torch.randn(1, 1, 8), torch.randn(1, 1, 64), list(layer.parameters())

    def call():
        output, _ = Idle.apply(inputs, h_0, *weights) if name == "an idle Function" else layer(inputs, h_0)
        for weight in weights:
            weight.grad = None
        output.backward(h_0)

    with on_threads(1):
        measure(ONE_STEP, "1, 1, 64, 8", name, call)
