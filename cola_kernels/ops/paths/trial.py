"""Runs a GPU path on made-up data beside a back end that is known to be right."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map_only

from cola_kernels.ops.host import on_host
from cola_kernels.ops.paths.job import Job

STEPS = 4
REPEATED_STEPS = 2048
TIMED_STEPS = 128
MOST_TIMED_COPIES = 256
# Rounding may tip a spike over its threshold, whereas a wrong kernel is wrong on any data.
ATTEMPTS = 3
# The operands' relative rounding error, in the order of gpu.common.tiles.PRECISIONS.
ROUNDOFF = (2**-24, 2**-11, 2**-8, 2**-11)
LEAST_TOLERANCE = 1e-3


def find_fault(job: Job, path: str, oracle: Callable[..., Any]) -> str | None:
    """What is wrong with a path, if anything. The oracle takes tensors on the CPU."""
    for seed in range(ATTEMPTS):
        fault = _differs_from_oracle(job, path, oracle, torch.Generator().manual_seed(seed))
        if fault is None:
            return _differs_from_itself(job, path)
    return fault


def seconds(job: Job, path: str) -> float:
    """The shortest of a few runs. The first ones launch what the later ones replay."""
    arguments = job.make_up(TIMED_STEPS, min(job.copies, MOST_TIMED_COPIES), torch.Generator().manual_seed(0))
    times = []
    for _ in range(5):
        wait_for(job.device)
        start = time.perf_counter()
        job.on_gpu(path, *arguments)
        wait_for(job.device)
        times.append(time.perf_counter() - start)
    return min(times)


def wait_for(device: torch.device) -> None:
    """Waits for the current stream alone, since synchronising a whole device breaks other threads' captures."""
    torch.zeros((), device=device).item()


def _differs_from_oracle(job: Job, path: str, oracle: Callable[..., Any], random: torch.Generator) -> str | None:
    """Tensors are compared by how far they moved. Where the oracle itself is sensitive to rounding, more is allowed."""
    roundoff = ROUNDOFF[job.precision]
    arguments = job.make_up(STEPS, min(job.copies, 2), random)
    expected, rounded = _copy(arguments), tree_map_only(Tensor, lambda x: _shake(x, 4 * roundoff, random), arguments)
    before, rounded_before = _floats(arguments), _floats(rounded)
    answer = on_host(oracle, *expected)
    on_host(oracle, *rounded)
    moves, rounded_moves = _moves(expected, before), _moves(rounded, rounded_before)

    for _ in range(2):  # the second run replays the graphs of the first
        actual = _copy(arguments)
        if (returned := job.on_gpu(path, *actual)) != answer:
            return f"it returned {returned}, expected {answer}"
        for name, move in _moves(actual, before).items():
            size = moves[name].norm()
            allowed = max(LEAST_TOLERANCE, 10 * roundoff) * size + 2 * (rounded_moves[name] - moves[name]).norm()
            allowed += 8 * ROUNDOFF[0] * before[name].norm()
            error = (move - moves[name]).norm()
            if not error <= allowed:
                return f"{name} is off by {error / size:.1%}"
    return None


def _differs_from_itself(job: Job, path: str) -> str | None:
    """A race between programs is rare, so it takes thousands of steps to show."""
    drift = job.drift(path)
    if drift is None:
        return None
    first = job.make_up(REPEATED_STEPS, min(job.copies, 2), torch.Generator().manual_seed(0))
    second = _copy(first)
    if job.on_gpu(path, *first) != job.on_gpu(path, *second):
        return "two runs on the same data ended differently"
    for (name, a), b in zip(_floats(first).items(), _floats(second).values(), strict=True):
        if not (a - b).abs().max() <= drift * a.abs().max():
            return f"{name} differs between two runs on the same data"
    return None


def _copy(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tree_map_only(Tensor, torch.clone, arguments)


def _shake(tensor: Tensor, size: float, random: torch.Generator) -> Tensor:
    """A copy with relative errors of up to `size`. Whole numbers may be ids, and stay as they are."""
    if not tensor.is_floating_point():
        return tensor.clone()
    errors = torch.empty_like(tensor, device="cpu").uniform_(-size, size, generator=random).to(tensor.device)
    return torch.where(tensor == tensor.round(), tensor, tensor + tensor * errors)


def _tensors(arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    leaves = tree_leaves_with_path(arguments)
    return {keystr(path): leaf.to("cpu").double() for path, leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()}


def _floats(arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    """Copies by name, with 0 for a result that has yet to be written."""
    return {name: tensor.nan_to_num() for name, tensor in _tensors(arguments).items()}


def _moves(arguments: tuple[Any, ...], before: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor - before[name] for name, tensor in _tensors(arguments).items()}
