"""Runs a GPU path on made-up data beside a back end that is known to be right."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cola_kernels.ops.host import on_host
from cola_kernels.ops.paths.job import Job
from cola_kernels.torch_private import keystr, tree_leaves_with_path, tree_map_only

STEPS = 4
REPEATED_STEPS = 2048
TIMED_STEPS = 128
MOST_TIMED_COPIES = 256
# Rounding may tip a spike over its threshold, whereas a wrong kernel is wrong on any data.
ATTEMPTS = 3
# The operands' relative rounding error, in the order of gpu.common.tiles.PRECISIONS.
ROUNDOFF = (2**-24, 2**-11, 2**-8, 2**-11)
LEAST_TOLERANCE = 1e-3


class Change(NamedTuple):
    start: Tensor
    move: Tensor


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
    rounded = tree_map_only(Tensor, lambda tensor: _shake(tensor, 4 * roundoff, random), arguments)
    expected, if_rounded = (_run(job, partial(on_host, oracle), each) for each in (arguments, rounded))

    for _ in range(2):  # the second run replays the graphs of the first
        actual = _run(job, partial(job.on_gpu, path), arguments)
        for name, (start, move) in expected.items():
            allowed = max(LEAST_TOLERANCE, 10 * roundoff) * move.norm() + 2 * (if_rounded[name].move - move).norm()
            allowed += 8 * ROUNDOFF[0] * start.norm()
            error = (actual[name].move - move).norm()
            if not error <= allowed:
                return f"{name} is off by {error / move.norm():.1%}"
    return None


def _differs_from_itself(job: Job, path: str) -> str | None:
    """A race between programs is rare, so it takes thousands of steps to show."""
    drift = job.drift(path)
    if drift is None:
        return None
    arguments = job.make_up(REPEATED_STEPS, min(job.copies, 2), torch.Generator().manual_seed(0), steady=drift > 0)
    first, second = (_run(job, partial(job.on_gpu, path), arguments) for _ in range(2))
    for name, (start, move) in first.items():
        if not (second[name].move - move).abs().max() <= drift * (start + move).abs().max():
            return f"{name} differs between two runs on the same data"
    return None


def _run(job: Job, back_end: Callable[..., Any], arguments: tuple[Any, ...]) -> dict[str, Change]:
    """Runs on a copy. A result, which is absent or NaN beforehand, starts from 0."""
    copies = tree_map_only(Tensor, torch.clone, arguments)
    before = _by_name(job.outcome(arguments, None))
    changes = {}
    for name, tensor in _by_name(job.outcome(copies, back_end(*copies))).items():
        start = before[name].nan_to_num() if name in before else torch.zeros_like(tensor)
        changes[name] = Change(start, tensor - start)
    return changes


def _shake(tensor: Tensor, size: float, random: torch.Generator) -> Tensor:
    """A copy with relative errors of up to `size`. Whole numbers may be ids, and stay as they are."""
    if not tensor.is_floating_point():
        return tensor.clone()
    errors = torch.empty_like(tensor, device="cpu").uniform_(-size, size, generator=random).to(tensor.device)
    return torch.where(tensor == tensor.round(), tensor, tensor + tensor * errors)


def _by_name(outcome: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {}
    for name, tree in outcome.items():
        for path, leaf in tree_leaves_with_path(tree):
            if isinstance(leaf, Tensor) and leaf.numel():
                tensors[name + keystr(path)] = leaf.to("cpu", torch.float64)
    return tensors
