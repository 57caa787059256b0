"""The `measure` fixture, and the tables that end a run."""

import math
from collections.abc import Callable
from typing import Any

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench.harness import Measure, Table, environment, write_results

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


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    env = environment() if config.getoption("--record") else None
    for name, tables in _tables.items():
        for table in tables:
            terminalreporter.write("\n" + table.markdown())
        if env:
            write_results(name, tables, env)
