"""Calls of the public layers that between them take every path, cell and rule."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cola_kernels as ck

T, D, K = 6, 28, 10


class Case(NamedTuple):
    name: str
    build: Callable[..., torch.nn.Module]  # takes `backend`
    rows: int = 16
    autocast: torch.dtype | None = None  # on a GPU

    def data(self) -> tuple[Tensor, Tensor]:
        return torch.randn(T, self.rows, D) * 2, torch.randint(K, (T, self.rows))


def use(layer: Any, inputs: Tensor, labels: Tensor) -> list[Tensor]:
    """Trains for one call. Returns the outputs, and then the weights' changes or their gradients."""
    if hasattr(layer, "learn"):
        before = [weight.clone() for weight in layer.parameters()]
        outputs = layer.learn(inputs, labels).outputs
        return [outputs, *(weight - old for weight, old in zip(layer.parameters(), before, strict=True))]
    outputs = layer(inputs)[0]
    torch.nn.functional.cross_entropy(outputs.flatten(0, 1), labels.flatten()).backward()
    return [outputs.detach(), *(weight.grad for weight in layer.parameters() if weight.grad is not None)]


def _online(units: int, **options: Any) -> Callable[..., ck.OnlineRNN]:
    return partial(ck.OnlineRNN, D, units, K, **options)


def _ensemble(**options: Any) -> torch.nn.Module:
    return ck.Ensemble(_online(64)(**options) for _ in range(3))


# The most used come first, in case time runs out.
CASES = [
    Case("OnlineRNN, B = 16, H = 128", _online(128)),
    Case("OnlineRNN, B = 64, H = 128", _online(128), rows=64),
    Case("RNN, H = 128", partial(ck.RNN, D, 128), rows=64),
    Case("RNN, exact gradient", partial(ck.RNN, D, 128, rule="bptt"), rows=64),
    Case("LSTM, H = 64", partial(ck.LSTM, D, 64)),
    Case("GRU, H = 100, two-way", partial(ck.GRU, D, 100, bidirectional=True)),
    Case("OnlineRNN, RadLIF", _online(64, cell="radlif")),
    Case("OnlineRNN, LSTM with traces", _online(64, cell="lstm", rule="eprop", window=2)),
    Case("OnlineRNN, bf16", _online(128), autocast=torch.bfloat16),
    Case("OnlineRNN, two layers", _online(40, num_layers=2)),
    Case("Ensemble", _ensemble),
    Case("OnlineRNN, EGRU", _online(32, cell="egru")),
    *(Case(f"Recurrent, {cell}", partial(ck.Recurrent, D, 32, cell=cell)) for cell in ("radlif", "lru", "egru")),
    Case("OnlineRNN, B = 64, H = 512", _online(512), rows=64),
]
