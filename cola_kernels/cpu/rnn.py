"""`scan_job.Passes` in C++, products included."""

from typing import Any

import torch
from torch import Tensor

from cola_kernels.cpu.runtime import extension
from cola_kernels.scan_job import Cola, Grads, Layer


def _with_dense_state(layer: Layer) -> Layer:
    return layer if layer.h_0 is None or layer.h_0.is_contiguous() else layer._replace(h_0=layer.h_0.contiguous())


def forward(layer: Layer, outputs: Tensor, h_n: Tensor) -> None:
    extension.rnn_forward(_with_dense_state(layer), outputs, h_n, torch.get_num_threads())


def backward(
    layer: Layer, outputs: Tensor, g: Tensor | None, g_n: Tensor | None, cola: Cola | None, grads: Grads
) -> None:
    g, g_n = None if g is None else g.resolve_neg(), None if g_n is None else g_n.resolve_neg().contiguous()
    extension.rnn_backward(_with_dense_state(layer), outputs.contiguous(), g, g_n, cola, grads, torch.get_num_threads())


def signal(*arguments: Any) -> None:
    extension.teaching_signal(*arguments, torch.get_num_threads())
