"""Times contenders side by side, and turns the times into tables and committed results."""

import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from cola_kernels import cpu

RESULTS = Path(os.environ.get("BENCH_RESULTS", Path(__file__).parent / "results"))
CORES = sorted(os.sched_getaffinity(0))
# One thread and all of them. A peer is reported at whichever is faster.
THREAD_COUNTS = sorted({1, len(CORES)})


@contextmanager
def on_threads(count: int) -> Iterator[None]:
    """Gives torch `count` threads, and confines the process to as many cores for peers that have no such setting."""

    def confine(cores: list[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores)

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    confine(CORES[:count])
    try:
        yield
    finally:
        confine(CORES)
        torch.set_num_threads(before)


@dataclass
class Table:
    """Microseconds per unit of work, for each case and contender. The first contender timed is ours."""

    title: str
    times: dict[str, dict[str, float]] = field(default_factory=dict)
    notes: dict[str, dict[str, str]] = field(default_factory=dict)  # further columns, by case

    def add(self, case: str, contender: str, microseconds: float) -> None:
        """Keeps a contender's best time over its settings."""
        row = self.times.setdefault(case, {})
        row[contender] = min(microseconds, row.get(contender, microseconds))

    def markdown(self) -> str:
        timed = list(dict.fromkeys(name for row in self.times.values() for name in row))
        ours, peers = timed[0] if timed else "", timed[1:]
        extra = list(dict.fromkeys(name for row in self.notes.values() for name in row))
        ratios: dict[str, list[float]] = {peer: [] for peer in peers}
        lines = [["case", *timed, *extra], ["---"] * (1 + len(timed) + len(extra))]
        for case in self.times | self.notes:
            row = self.times.get(case, {})
            cells = {name: f"{float(f'{time:.3g}'):g}" for name, time in row.items()}
            for peer in peers:
                if peer in row and ours in row:
                    ratios[peer].append(row[peer] / row[ours])
                    cells[peer] += f" ({ratios[peer][-1]:.1f}x)"
            cells |= self.notes.get(case, {})
            lines.append([case, *(cells.get(name, "") for name in (*timed, *extra))])
        means = [f"{statistics.geometric_mean(each):.1f}x" if each else "" for each in ratios.values()]
        if any(means) and len(self.times) > 1:
            lines.append(["geometric mean", "", *means, *[""] * len(extra)])
        return f"{self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def environment() -> dict[str, Any]:
    """The hardware, the commit, and the version of each package that the run has loaded."""
    head = ["git", "rev-parse", "--short", "HEAD"]
    commit = os.environ.get("BENCH_COMMIT") or subprocess.run(head, capture_output=True, text=True).stdout.strip()
    loaded = {
        name for module, names in metadata.packages_distributions().items() if module in sys.modules for name in names
    }
    return {
        "cpu": cpuinfo.get_cpu_info()["brand_raw"],
        "cores": len(CORES),
        "instruction_set": cpu.instruction_set(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "commit": commit,
        "python": platform.python_version(),
        "versions": {name: metadata.version(name) for name in sorted(loaded, key=str.lower)},
    }


def write_results(name: str, tables: list[Table], env: dict[str, Any]) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    record = {"environment": env, "tables": [vars(table) for table in tables]}
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


Measure = Callable[..., float]
