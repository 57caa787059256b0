"""cola-kernels check"""

import time
from typing import Any

import torch
import typer

from cola_kernels.ops.backends import obstacle
from cola_learn.checks import correctness, speed
from cola_learn.cli import common
from cola_learn.cli.info import describe

# No check starts later than this, nor a timing later than that, so that a slow compiler cannot pass three minutes.
CHECK_SECONDS, ALL_SECONDS = 120, 160


@common.plain_errors()
def check(
    device: str = typer.Option(None, help="cpu, cuda:1 and so on. By default, the GPU if there is one."),
    as_json: common.Json = False,
) -> None:
    """Test this machine's kernels against the reference, and time them beside nn.RNN. It needs no network or data."""
    start = time.monotonic()
    device = device or str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    common.check_device(device)
    place = torch.zeros(0, device=device).device
    reason = None if place.type == "cpu" else obstacle(place)
    with common.progress_bar("checking") as show:
        checks = correctness.run(place, start + CHECK_SECONDS, show)
        show(1, "timing")
        timings = speed.run(place, start + ALL_SECONDS)

    passed = not any(row.status == "FAILED" for row in checks)
    machine, lines = describe()
    result: dict[str, Any] = machine | {
        "device": str(place),
        "machine": correctness.machine(place),
        "host_copies": reason,
        "passed": passed,
        "checks": [row._asdict() for row in checks],
        "microseconds_per_step": timings,
        "seconds": round(time.monotonic() - start, 1),
    }
    if reason:
        lines.append(f"{place} runs the C++ kernels on host copies, because {reason}")
    lines += ["", *(f"{row.status:8} {row.case:44} {row.path:18} {row.note}".rstrip() for row in checks)]
    lines += [
        "",
        *speed.table(timings),
        "",
        "No check failed." if passed else "Some checks FAILED. Please report this.",
    ]
    common.report(result, as_json, *lines)
    raise typer.Exit(0 if passed else 1)
