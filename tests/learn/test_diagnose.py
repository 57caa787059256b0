import math

import pytest
import torch

import cola_kernels as ck
from cola_learn.sweep import make_low_rank_

QUICK = "--hidden", 16, "--epochs", 0.01


def test_a_low_rank_w_hh_has_the_rank_and_the_gain_asked_for():
    net = ck.OnlineRNN(2, 12, 1, gain=0.7)
    make_low_rank_(net, 3)
    assert torch.linalg.matrix_rank(net.weights().hh) == 3
    assert ck.lyapunov_exponent(net, torch.zeros(9, 1, 2)) == pytest.approx(math.log(0.7), abs=1e-5)


def test_the_sweep_shows_the_papers_contrast_and_draws_it(command, tmp_path):
    nets = command.result("diagnose", "adding", *QUICK, "--gains", "0.9,0.3", "--plot", tmp_path / "gain.svg")["nets"]
    assert [(net["kind"], net["gain"]) for net in nets] == [(k, g) for k in ("iid", "low-rank") for g in (0.3, 0.9)]
    weak, iid, _, low_rank = (net["before"] for net in nets)
    assert weak["lyapunov"] < iid["lyapunov"] and weak["cosine"] > iid["cosine"]
    assert low_rank["evr1"] > iid["evr1"] and low_rank["effective_rank"] < iid["effective_rank"]
    assert "Lyapunov exponent" in (tmp_path / "gain.svg").read_text()


def test_a_members_score_is_that_of_training_it_alone(command):
    options = "lorenz", "--hidden", 16, "--epochs", 0.2, "--seed", 3
    member = command.result("diagnose", *options, "--gains", 0.6)["nets"][0]
    alone = command.result("train", *options, "--gain", 0.6, "--validate")
    assert member["score"] == pytest.approx(alone["score"], rel=0.01)


def test_a_task_with_targets_at_some_steps_is_diagnosed(command):
    assert len(command.result("diagnose", "copy", "--hidden", 4, "--epochs", 0.002, "--gains", 1)["nets"]) == 2


def test_the_tables_have_a_line_for_each_net(command, digits):
    lines = command.run("diagnose", "row-mnist", "--data", digits, "--gains", "0,1").stdout.splitlines()
    assert [line.split()[:2] for line in lines[-2:]] == [["low-rank", "0"], ["low-rank", "1"]]
    assert lines[-5].split()[-1] == "accuracy"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no task 'nothing'"),
        (["--gains", "a"], "expected numbers"),
        (["lorenz", "--gains", "-1"], "gain is -1"),
        (["lorenz", "--rank", 999], "at most the hidden size"),
        (["--plot", "gain.doc"], "cannot draw"),
    ],
)
def test_bad_options_are_named(command, arguments, message):
    assert message in command.error("diagnose", *arguments)
