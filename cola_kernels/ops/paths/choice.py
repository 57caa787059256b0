"""Sends a call down the first path that this machine runs rightly, or else to the host."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from cola_kernels.gpu.common import runtime
from cola_kernels.ops.host import on_host, warn_once
from cola_kernels.ops.paths import trial, verdicts
from cola_kernels.ops.paths.job import Job, Refused

_by_speed: dict[Hashable, list[str]] = {}
_observers: list[Callable[[Job], None]] = []


def run(job: Job, backend: str, *arguments: Any) -> Any:
    for observer in _observers:
        observer(job)
    faults = []
    for path in _in_order(job):
        fault = _fault(job, path)
        if fault is None:
            try:
                return job.on_gpu(path, *arguments)
            except (OutOfResources, Refused) as error:
                fault = verdicts.rule_out(job, path, error).fault
        faults.append(f"the {path} path failed: {fault}")

    reason = "; ".join(faults) or "no GPU kernel has this layer's design"
    if backend != "auto":
        raise RuntimeError(f'the Triton back end cannot run this call, because {reason}; use backend="auto"')
    warn_once(job.device, reason)
    return on_host(job.on_cpu, *arguments)


@contextmanager
def observed(observer: Callable[[Job], None]) -> Iterator[None]:
    """Shows it each job, from any thread, before the job runs."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def needs_trial(device: torch.device) -> bool:
    """The interpreter is there to show what the kernels do, so nothing stands in for them."""
    return device.type == "cuda"


def _fault(job: Job, path: str) -> str | None:
    if not needs_trial(job.device):
        return None
    verdict = verdicts.of(job, path)
    if verdict.fault and not verdict.too_large:
        _warn_of_failure(path, verdict.fault)
    return verdict.fault


@cache
def _warn_of_failure(path: str, fault: str) -> None:
    warnings.warn(
        f"cola-kernels does without its {path} path, which failed its trial on this GPU: {fault}. "
        "Please report this, with the output of `cola-kernels check --json`.",
        stacklevel=2,
    )


def _in_order(job: Job) -> list[str]:
    """As cuDNN does, times the paths once if torch.backends.cudnn.benchmark is on."""
    if not torch.backends.cudnn.benchmark or len(job.paths) < 2:
        return job.paths
    key = job.device, job.key, job.copies
    if key not in _by_speed and not runtime.capturing(job.device):
        _by_speed[key] = sorted(job.paths, key=lambda path: _seconds(job, path))
    return _by_speed.get(key, job.paths)


def _seconds(job: Job, path: str) -> float:
    if _fault(job, path):
        return float("inf")
    try:
        with torch.inference_mode():
            return trial.seconds(job, path)
    except (OutOfResources, Refused):
        return float("inf")
