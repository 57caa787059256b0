"""Each case against the NumPy reference: on each of the CPU's instruction sets, or on each eligible GPU path."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cola_kernels import cpu
from cola_kernels.ops.backends import pick_backend
from cola_learn.checks.cases import CASES, Case, use

TOLERANCE = 1e-3


class Row(NamedTuple):
    case: str
    path: str
    status: str  # "ok", "FAILED" or "skipped"
    note: str = ""


def run(device: torch.device, deadline: float, show: Callable[[float, str], None]) -> list[Row]:
    check = _on_each_path if pick_backend("auto", device) == "triton" else _on_each_instruction_set
    rows = []
    for index, case in enumerate(CASES):
        show(index / len(CASES), case.name)
        if time.monotonic() > deadline:
            rows.append(Row(case.name, "", "skipped", "out of time; a second run finds the earlier kernels compiled"))
            continue
        try:
            for row in check(case, device):
                rows.append(row)
        except Exception as error:  # it is evidence too
            rows.append(Row(case.name, "", "FAILED", f"{type(error).__name__}: {error}"))
    return rows


def machine(device: torch.device) -> dict[str, str] | None:
    """What the GPU's verdicts are kept under."""
    if pick_backend("auto", device) != "triton":
        return None
    return import_module("cola_kernels.ops.paths.verdicts").machine(device)


def _results(case: Case, device: torch.device, backend: str) -> list[Tensor]:
    torch.manual_seed(0)
    layer, (inputs, labels) = case.build(backend=backend), case.data()
    narrow = case.autocast and pick_backend(backend, device) == "triton"
    with (
        torch.autocast(device.type, case.autocast) if narrow else nullcontext(),
        warnings.catch_warnings(action="ignore"),
    ):
        return [tensor.cpu() for tensor in use(layer.to(device), inputs.to(device), labels.to(device))]


def _on_each_instruction_set(case: Case, device: torch.device) -> Iterator[Row]:
    if case.autocast:
        return
    expected = _results(case, torch.device("cpu"), "reference")
    for name in cpu.instruction_sets():
        with cpu.forced(name):
            pairs = zip(_results(case, device, "auto"), expected, strict=True)
        error = float(torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max())
        yield Row(case.name, name, "ok" if error <= TOLERANCE else "FAILED", f"off by {error:.0e}")


def _on_each_path(case: Case, device: torch.device) -> Iterator[Row]:
    """Each job that the case makes gets a fresh trial on every path, which also renews the kept verdicts."""
    choice, verdicts = (import_module(f"cola_kernels.ops.paths.{name}") for name in ("choice", "verdicts"))
    rows, seen = [], set()

    def judge(job: Any) -> None:
        if job.key in seen:
            return
        seen.add(job.key)
        for path in job.paths:
            fault, too_large = verdicts.judge(job, path, job.on_reference)
            status = "skipped" if too_large else "FAILED" if fault else "ok"
            rows.append(Row(case.name, f"{job.name}, {path}", status, fault or ""))
        if not job.paths:
            rows.append(Row(case.name, "host copies", "skipped", "no GPU kernel has this design"))

    with choice.observed(judge):
        _results(case, device, "auto")
    yield from rows
