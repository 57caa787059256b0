"""The time of a training step, beside torch's own layer."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cola_kernels as ck
from cola_learn.checks.cases import D, K

SIZES = [(16, 128), (64, 128), (64, 512)]  # B and H
STEPS = 256
SECONDS_EACH = 0.3
PEER = "nn.RNN"
Timings = dict[str, dict[str, float]]


def _online(inputs: Tensor, labels: Tensor, H: int) -> Callable[[], Any]:
    return partial(ck.OnlineRNN(D, H, K, device=inputs.device).learn, inputs, labels)


def _by_autograd(kind: Callable[..., torch.nn.Module], inputs: Tensor, labels: Tensor, H: int) -> Callable[[], Any]:
    layer, head = kind(D, H, device=inputs.device), torch.nn.Linear(H, K, device=inputs.device)
    optimizer = torch.optim.SGD([*layer.parameters(), *head.parameters()], lr=0.01)

    def train() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(layer(inputs)[0]).flatten(0, 1), labels.flatten()).backward()
        optimizer.step()

    return train


CONTENDERS: dict[str, Callable[..., Any]] = {
    "OnlineRNN": _online,
    "ck.RNN": partial(_by_autograd, ck.RNN),
    PEER: partial(_by_autograd, torch.nn.RNN),
}


def run(device: torch.device, deadline: float) -> Timings:
    """Microseconds per step, by size and contender."""
    timings: Timings = {}
    for B, H in SIZES:
        if time.monotonic() < deadline:
            data = torch.randn(STEPS, B, D, device=device), torch.randint(K, (STEPS, B), device=device)
            with warnings.catch_warnings(action="ignore"):
                row = {name: _seconds(build(*data, H), device) for name, build in CONTENDERS.items()}
            timings[f"B = {B}, H = {H}"] = {name: round(1e6 * seconds / STEPS, 2) for name, seconds in row.items()}
    return timings


def table(timings: Timings) -> list[str]:
    lines = [f"{'microseconds per step':22}" + "".join(f"{name:>18}" for name in CONTENDERS)]
    for size, row in timings.items():
        cells = [
            f"{value:.1f}" + ("" if name == PEER else f" ({row[PEER] / value:.1f}x)") for name, value in row.items()
        ]
        lines.append(f"{size:22}" + "".join(f"{cell:>18}" for cell in cells))
    return lines


def _seconds(train: Callable[[], Any], device: torch.device) -> float:
    """The shortest of at least three calls, after the one that compiles."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < SECONDS_EACH:
        start = time.perf_counter()
        train()
        torch.zeros((), device=device).item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times[1:])
