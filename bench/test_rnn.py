"""RNN beside nn.RNN, on the CPU and on a GPU where there is one."""

from functools import cache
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
    "batch_first, ReLU": {"batch_first": True, "nonlinearity": "relu"},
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
        Case(40, 33, 150, 70, "batch_first, ReLU"),
        Case(40, 33, 150, 70, "packed"),
    ],
}
MODES = {"cola": 'forward and backward, rule="cola"', "bptt": 'forward and backward, rule="bptt"', None: "inference"}
OURS = "cola-kernels"


@cache
def table(device, rule, group):
    return Table(f"Microseconds per step on {device}, {MODES[rule]}, {group}; cases are T, B, H, D")


def contenders():
    for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        peer_threads = THREAD_COUNTS if device == "cpu" else [len(CORES)]
        for group, cases in GROUPS.items():
            for case in cases:
                for rule in MODES:
                    for name, threads in [(OURS, len(CORES)), *(("nn.RNN", count) for count in peer_threads)]:
                        label = f"{device}-{case}-{rule or 'inference'}-{name}-{threads}"
                        yield pytest.param(device, group, case, rule, name, threads, id=label)


@pytest.mark.parametrize(("device", "group", "case", "rule", "name", "threads"), list(contenders()))
def test_passes(measure, device, group, case, rule, name, threads):
    T, B, H, D, variant = case
    torch.manual_seed(0)
    layer = ck.RNN(D, H, **VARIANTS.get(variant, {}), rule=rule or "cola", device=device)
    layer = layer if name == OURS else layer.to_torch()
    inputs = torch.randn(*((B, T) if layer.batch_first else (T, B)), D, device=device)
    h_0, weights = torch.randn(len(layer.all_weights), B, H, device=device), list(layer.parameters())
    if variant == "packed":
        inputs = pack_padded_sequence(inputs, torch.linspace(T, 1, B).long())

    def forward():
        output, _ = layer(inputs, h_0)
        return output.data if variant == "packed" else output

    gradient = torch.randn(forward().shape, device=device)

    def call():
        output = forward()
        if rule:
            for weight in weights:
                weight.grad = None
            output.backward(gradient)
        if device == "cuda":
            torch.cuda.synchronize()

    with on_threads(threads), torch.set_grad_enabled(bool(rule)):
        measure(table(device, rule, group), str(case), name, call, per=T)
