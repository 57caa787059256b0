"""`spec.scan.Passes` in C++, products included."""

import torch

from cola_kernels.cells import Cell
from cola_kernels.cpu import online
from cola_kernels.cpu.runtime import extension
from cola_kernels.spec.scan import Cola, Grads, Incoming, Layer, Results, Signal, Wanted, Weights


def saved_width(cell: Cell, units: int) -> int:
    return extension.saved_planes(cell) * units


def forward(layer: Layer, keep: bool) -> Results:
    return Results._make(extension.scan_forward(layer, keep, online.POISON, torch.get_num_threads()))


def backward(layer: Layer, results: Results, incoming: Incoming, cola: Cola | None, wanted: Wanted) -> Grads:
    threads = torch.get_num_threads()
    inputs, state, weights = extension.scan_backward(layer, results, incoming, cola, wanted, online.POISON, threads)
    return Grads(inputs, state, weights and list(map(Weights._make, weights)))


def signal(job: Signal) -> None:
    extension.teaching_signal(job, torch.get_num_threads())
