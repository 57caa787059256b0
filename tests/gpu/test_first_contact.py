"""From the public layers down to the driver, on each kind of GPU. No kernel runs, so each must fail its trial."""

import pytest

from cola_learn.checks.cases import CASES
from tests.gpu.stand_in import first_contact
from tests.gpu.stand_in.driver import SHARED

USUAL = [(75, "RNN, H = 128"), (120, "RNN, H = 128"), (90, "OnlineRNN, B = 64, H = 128")]
MATRIX = [(capability, case.name) for capability in SHARED for case in CASES if not case.autocast]


@pytest.mark.parametrize(
    ("capability", "name"), [pytest.param(*row, marks=() if row in USUAL else pytest.mark.full) for row in MATRIX]
)
def test_the_answer_is_right_and_some_path_of_each_job_loads(compiler, capability, name):
    launched, jobs = compiler(first_contact.train_once, capability, name)
    assert bool(launched) == bool(jobs) == (capability >= 80)
    for verdicts in jobs:
        faults = [fault for fault, too_large in verdicts.values() if not too_large]
        assert faults, verdicts
        assert all("is off by" in fault for fault in faults), verdicts


@pytest.mark.parametrize("kind", ["scan", pytest.param("online", marks=pytest.mark.full)])
def test_a_graph_holds_the_first_calls_launches_without_a_capture(compiler, kind):
    """The stand-in has no call that captures a stream, and neither has a torch without CUDA."""
    launches, nodes, replays = compiler(first_contact.replayed_steps, kind)
    assert len(nodes) >= 3
    assert nodes == launches
    assert replays == 2


def test_the_check_reports_each_path_that_fails(compiler):
    rows, machine = compiler(first_contact.check_rows, 90, ["OnlineRNN, B = 64, H = 128"])
    assert [(row.path, row.status) for row in rows] == [("steps, split", "FAILED"), ("steps, tiled", "FAILED")]
    assert machine["architecture"] == "sm_90"
