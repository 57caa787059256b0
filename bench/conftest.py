"""The `measure` fixture, and the tables that end a run."""

import ctypes
import math
import statistics
import subprocess
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.harness import CORES, Measure, Table, environment, write_results

_tables: dict[str, list[Table]] = {}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", action="store_true", help="write the tables to bench/results")


def pytest_configure(config: pytest.Config) -> None:
    config.option.benchmark_quiet = True  # our tables replace the plug-in's
    if config.option.benchmark_max_time == "1.0":
        config.option.benchmark_max_time = "0.15"


@pytest.fixture
def show(request: pytest.FixtureRequest) -> Callable[[Table], None]:
    """show(table) has a table printed and recorded when the run ends."""

    def enter(table: Table) -> None:
        tables = _tables.setdefault(request.path.stem.removeprefix("test_"), [])
        if not any(table is known for known in tables):
            tables.append(table)

    return enter


@pytest.fixture
def measure(benchmark: BenchmarkFixture, show: Callable[[Table], None]) -> Measure:
    """measure(table, case, contender, call, per) enters and returns the median time of `call` over `per`."""

    def run(table: Table, case: str, contender: str, call: Callable[[], Any], per: int = 1) -> float:
        call()  # compiles, and warms the caches
        benchmark(call)
        if benchmark.disabled:  # a run that only fills the compilers' caches
            return math.nan
        microseconds = benchmark.stats.stats.median * 1e6 / per
        table.add(case, contender, microseconds)
        show(table)
        return microseconds

    return run


@pytest.fixture(scope="session")
def share_of_peak(tmp_path_factory: pytest.TempPathFactory) -> Callable[[float, float], str]:
    """share_of_peak(operations, microseconds). The peak is measured anew each time: it drifts on a shared machine."""
    library, source = tmp_path_factory.mktemp("peak") / "peak.so", Path(__file__).with_name("peak.cpp")
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    function = ctypes.CDLL(str(library)).multiply_add
    function.restype = ctypes.c_double
    multiply_adds = partial(function, ctypes.c_long(2 * 10**6), len(CORES))

    def share(operations: float, microseconds: float) -> str:
        peak = multiply_adds() / statistics.median(timeit.repeat(multiply_adds, number=1, repeat=25))
        return f"{operations / microseconds * 1e6 / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"

    return share


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    env = environment() if config.getoption("--record") else None
    for name, tables in _tables.items():
        for table in tables:
            terminalreporter.write("\n" + table.markdown())
        if env:
            write_results(name, tables, env)
