import json
import signal
import subprocess
import sys

import pytest

import cola_kernels as ck
from cola_kernels import cpu
from cola_learn import training
from cola_learn.cli import resume
from tests.support import assert_unchanged, data_folder, snapshot


@pytest.fixture
def story(tmp_path):
    path = tmp_path / "a story.txt"
    path.write_text("Zoë saw the café, and the café saw Zoë.\n" * 60, encoding="utf-8")
    return path


def test_adding_is_learnt_without_the_optional_packages():
    code = (
        "import runpy, sys; sys.modules.update(pooch=None, sklearn=None, matplotlib=None, scipy=None);"
        "runpy.run_module('cola_learn', run_name='__main__')"
    )
    run = subprocess.run([sys.executable, "-c", code, "train", "adding", "--json"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["score"] < 0.004 and result["backend"] == "cpp" and "100%" in run.stderr


@pytest.mark.parametrize(
    "task",
    [("copy",), pytest.param(("delayed-xor", "--length", 200), marks=pytest.mark.full)],
    ids=lambda task: task[0],
)
def test_a_long_delay_is_bridged(command, task):
    assert command.result("train", *task)["score"] > 0.99


def test_an_option_picks_the_recipe_that_was_tuned_for_it(command, digits):
    train = "train", "row-mnist", "--data", digits, "--hidden", 4, "--epochs", 0.1
    assert "--cell gru usually scores better" in command.run(*train).stderr
    for options, expected in {
        (): ("tanh", "cola", 1, 0.05),
        ("--cell", "gru"): ("gru", "bptt", 28, 0.006),
        ("--rule", "eprop", "--window", 4): ("gru", "eprop", 4, 0.006),
        ("--cell", "lstm"): ("lstm", "bptt", 28, ck.cells.LSTM.adam_lr),
        ("--cell", "tanh", "--rule", "bptt"): ("tanh", "bptt", 8, ck.cells.Tanh.adam_lr),
    }.items():
        result = command.result(*train, *options)
        assert tuple(result[name] for name in ("cell", "rule", "window", "lr")) == expected


@pytest.mark.parametrize(
    ("task", "least", "most"),
    [(("adding", "--rule", "eprop"), 0, 0.0005), pytest.param(("evidence",), 0.92, 1, marks=pytest.mark.full)],
)
def test_traces_carry_credit_from_a_loss_at_the_end(command, task, least, most):
    assert least < command.result("train", *task)["score"] <= most


def test_lorenz_is_learnt(command):
    assert command.result("train", "lorenz")["score"] < 0.001


@pytest.mark.full
@pytest.mark.parametrize(("task", "folder", "least"), [("row-mnist", "mnist", 0.97), ("har", "har", 0.87)])
def test_the_defaults_classify_public_data(command, task, folder, least):
    assert command.result("train", task, "--data", data_folder(folder))["score"] > least


@pytest.mark.full
@pytest.mark.parametrize(("task", "folder", "most"), [("ptb-char", "ptb", 1.6), ("wikitext-2", "wikitext-2", 1.8)])
def test_the_defaults_predict_public_text(command, task, folder, most):
    assert command.result("train", task, "--data", data_folder(folder))["score"] < most


def test_a_saved_model_has_the_options_given_and_evaluates_to_the_same_score(command, digits, tmp_path):
    model, options = tmp_path / "model", ("--hidden", 9, "--layers", 2, "--lr", 0.03, "--mu-max", 0, "--epochs", 4)
    trained = command.result("train", "row-mnist", "--data", digits, "--save", model, *options)
    net = ck.load(model)
    assert (net.hidden_size, net.num_layers, net.lr, net.mu_max) == (9, 2, 0.03, 0)
    assert trained["score"] > 0.9
    assert "has learnt from the validation data" in command.error("evaluate", model, "--data", digits, "--validate")
    assert command.run("evaluate", model, "--data", digits).stdout == f"test accuracy: {trained['score']:.2%}\n"


def test_the_seed_decides_the_result(command, story):
    scores = [command.result("train", "text", "--data", story, "--hidden", 8, "--seed", s)["score"] for s in (1, 1, 2)]
    assert scores[0] == scores[1] != scores[2]


def test_validation_data_is_left_out_of_training(command, digits):
    result = command.result("train", "row-mnist", "--data", digits, "--validate", "--epochs", 1, "--batch-size", 10)
    assert (result["split"], result["steps"]) == ("validation", 27 * 6)


@pytest.mark.parametrize("cell", ["tanh", "lstm"])
def test_a_text_model_scores_its_own_held_out_end_and_the_whole_of_another_text(command, story, tmp_path, cell):
    model, other = tmp_path / "model", tmp_path / "other.txt"
    trained = command.result("train", "text", "--data", story, "--save", model, "--hidden", 32, "--cell", cell)
    assert command.result("evaluate", model, "--data", story)["score"] == trained["score"] < 0.5
    other.write_bytes(b"UNSEEN" * 400 + story.read_bytes())
    assert command.result("evaluate", model, "--data", other)["score"] > 2 * trained["score"] + 0.5


@pytest.mark.parametrize(("stop", "rule"), [(signal.SIGINT, "cola"), (signal.SIGTERM, "eprop"), ("crash", "cola")])
def test_an_interrupted_run_resumes_to_the_same_weights(command, story, tmp_path, monkeypatch, stop, rule):
    monkeypatch.setattr(training.loop, "MOST_ROW_STEPS", 1000)
    arguments, model = ("train", "text", "--data", story, "--hidden", 8, "--rule", rule, "--save"), tmp_path / "model"
    whole, train = command.result(*arguments, tmp_path / "whole"), training.train

    def interrupted(*given):
        for progress in train(*given):
            if progress.calls == 3:
                if stop == "crash":
                    raise OSError("the power failed")
                signal.raise_signal(stop)
            yield progress

    with monkeypatch.context() as patch:
        patch.setattr(training, "train", interrupted)
        patch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0 if stop == "crash" else 1000)
        assert command.run(*arguments, model).exit_code == (1 if stop == "crash" else 128 + stop)
    assert not model.exists()
    assert "differs in its seed" in command.error(*arguments, model, "--seed", 5)
    resumed = command.run(*arguments, model)
    assert "resuming from" in resumed.stderr and f"{whole['steps']:,} steps in" in resumed.stdout
    assert_unchanged(ck.load(model), snapshot(ck.load(tmp_path / "whole")))
    assert not list(tmp_path.glob("*.resume"))


def test_a_plot_is_drawn_and_leaves_the_result_alone(command, story, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(training.loop, "MOST_ROW_STEPS", 500)
    arguments = "train", "text", "--data", story, "--hidden", 8
    assert command.result(*arguments, "--plot", tmp_path / "curve.svg")["score"] == command.result(*arguments)["score"]
    assert "test nats" in (tmp_path / "curve.svg").read_text()
    assert "ends in .png" in command.error(*arguments, "--plot", tmp_path / "curve.txt")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--epochs", 0), "epochs is 0"),
        (("--epochs", 1e30), "at most 1,000,000"),
        (("--length", 9), "--length is for tasks that make"),
        (("--cell", "tanh", "--memory", 9), "has no effect on tanh"),
        (("--group", "writer"), "no groups named 'writer'"),
        (("--mu-max", 1), "mu_max is 1"),
        (("--cell", "lsmt"), "cell is 'lsmt'"),
        (("--device", "gpu"), "cannot use --device gpu"),
        (("--save", "no/such/model"), "there is no folder no/such"),
        (("--data", "no/such/data"), "no file or folder no/such/data"),
        (("--update", "sgd", "--lr", 1e30), "lower lr"),
    ],
)
def test_a_bad_option_gets_one_line_that_names_it(command, digits, options, cause):
    assert cause in command.error("train", "row-mnist", "--data", digits, *options)


def test_a_task_that_makes_its_own_data_refuses_other_data(command, digits):
    assert "leave out --data" in command.error("train", "adding", "--data", digits)


def test_the_tasks_rate_and_gain_give_way_when_they_do_not_suit_the_options(command, digits):
    usual, small, spiking = (
        command.result("train", "row-mnist", "--data", digits, "--epochs", 0.1, "--rule", "cola", *options)
        for options in ((), ("--batch-size", 16), ("--cell", "rlif"))
    )
    assert (small["lr"], small["gain"]) == (usual["lr"] / 2, usual["gain"])
    assert (spiking["lr"], spiking["gain"]) == (0.08, ck.cells.LIF.default_gain)


def test_evaluate_names_a_file_that_it_cannot_score(command, story, tmp_path):
    assert "a story.txt: it is empty, cut short or not a checkpoint" in command.error("evaluate", story)
    ck.save(ck.OnlineRNN(1, 2, 3), tmp_path / "bare")
    assert "does not name its task" in command.error("evaluate", tmp_path / "bare")


def test_info_names_what_is_in_use(command):
    result = command.result("info")
    assert (result["backends"]["cpu"], result["threads"]) == ("cpp", cpu.threads())
    assert f"instruction set: {cpu.instruction_set()}" in command.run("info").stdout


def test_a_text_model_goes_on_from_a_prompt(command, story, tmp_path):
    model = tmp_path / "model"
    command.result("train", "text", "--data", story, "--save", model, "--hidden", 32, "--epochs", 20)
    greedy = command.run("generate", model, "--prompt", "Zoe\u0308 saw the café, a", "--length", 18, "--temperature", 0)
    assert greedy.stdout == "Zoë saw the café, and the café saw Z\n"
    texts = [command.result("generate", model, "--temperature", 3, "--seed", seed)["text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert "--temperature is -1" in command.error("generate", model, "--temperature", -1)
    command.result("train", "lorenz", "--epochs", 0.1, "--save", model)
    assert "is not a text model" in command.error("generate", model)
