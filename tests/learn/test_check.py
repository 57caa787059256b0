"""cola-kernels check"""

import json

import pytest
from typer.testing import CliRunner

from cola_kernels import cpu
from cola_kernels.cpu import online
from cola_learn.checks import correctness, speed
from cola_learn.checks.cases import CASES
from cola_learn.cli import app


@pytest.fixture(autouse=True)
def _short_timings(monkeypatch):
    monkeypatch.setattr(speed, "SIZES", [(2, 8)])
    monkeypatch.setattr(speed, "STEPS", 4)
    monkeypatch.setattr(speed, "SECONDS_EACH", 0)


def run(*options):
    return CliRunner().invoke(app, ["check", "--device", "cpu", *options])


def test_every_case_passes_on_every_instruction_set():
    ran = run("--json")
    result = json.loads(ran.stdout)
    assert ran.exit_code == 0, result["checks"]
    expected = [(case.name, name, "ok") for case in CASES if not case.autocast for name in cpu.instruction_sets()]
    assert [(row["case"], row["path"], row["status"]) for row in result["checks"]] == expected
    assert list(result["microseconds_per_step"]["B = 2, H = 8"]) == ["OnlineRNN", "ck.RNN", "nn.RNN"]


def test_a_wrong_kernel_fails_the_command(monkeypatch):
    honest = online.run

    def planted(design, models, batch, results):
        faults = honest(design, models, batch, results)
        results.outputs.mul_(1.01)
        return faults

    monkeypatch.setattr(correctness, "CASES", [case for case in CASES if case.name == "Ensemble"])
    monkeypatch.setattr(online, "run", planted)
    ran = run()
    assert ran.exit_code == 1
    assert "FAILED   Ensemble" in ran.stdout
    assert "microseconds per step" in ran.stdout


def test_what_does_not_fit_the_time_is_listed_as_skipped(monkeypatch):
    monkeypatch.setattr("cola_learn.cli.check.CHECK_SECONDS", -1)
    assert run().stdout.count("out of time") == len(CASES)
