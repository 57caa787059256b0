"""The command keeps its files apart, and validates by group."""

import os

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_learn import training
from cola_learn.cli import common, resume
from cola_learn.data import mnist
from cola_learn.data.events import read_events
from cola_learn.tasks import TASKS, Source
from tests.learn import event_files

QUICK = "--cell", "tanh", "--hidden", 4, "--epochs", 1


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_npz(path, y, **more):
    x = np.random.default_rng(0).standard_normal((len(y), 4, 2))
    np.savez(path, x_train=x, y_train=y, x_test=x, y_test=y, **more)
    return path


def test_no_output_replaces_the_data_or_another_kind_of_output(command, digits, tmp_path):
    train, labels = ("train", "row-mnist", "--data", digits, *QUICK), digits / list(mnist.CHECKSUMS)[1]
    model, picture, taken = tmp_path / "model.png", tmp_path / "curve.png", tmp_path / "other.resume"
    for _ in range(2):  # each may replace its own kind
        command.result(*train, "--save", model, "--plot", picture)
    command.result(*train, "--save", taken)
    os.link(labels, tmp_path / "link")
    before = contents(tmp_path)
    for options in (
        ("--save", labels),
        ("--save", tmp_path / "link"),
        ("--save", picture),
        ("--plot", model),
        ("--save", tmp_path / "new.png", "--plot", digits / ".." / "new.png"),
        ("--save", tmp_path / "other"),
    ):
        assert "would be lost" in command.error(*train, *options)
    assert "would be lost" in command.error("train", "slp-mnist", "--data", digits, "--save", labels)
    assert "would be lost" in command.error("diagnose", "lorenz", "--plot", model)
    assert "is the data" in command.error("train", "text", "--data", labels, "--save", labels)
    assert contents(tmp_path) == before


def test_a_run_is_not_resumed_on_the_same_inputs_with_other_labels(command, tmp_path, monkeypatch):
    labels, train = np.arange(40) % 2, training.train
    data, model = write_npz(tmp_path / "mine.npz", labels), tmp_path / "model"
    arguments = "train", "npz", "--data", data, *QUICK, "--save", model

    def interrupted(*given):
        yield next(train(*given))
        raise OSError("the power failed")

    with monkeypatch.context() as patch:
        patch.setattr(training, "train", interrupted)
        patch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
        command.error(*arguments)
    write_npz(data, 1 - labels)
    assert "differs in its training data" in command.error(*arguments)
    assert "would be lost" in command.error("train", "lorenz", "--save", common.bookmark_path(model))
    write_npz(data, labels)
    assert "resuming from" in command.run(*arguments).stderr


def test_a_regressor_is_never_given_an_accuracy(command, tmp_path):
    model, values = tmp_path / "model", write_npz(tmp_path / "values.npz", np.linspace(0, 1, 40))
    command.result("train", "npz", "--data", values, *QUICK, "--save", model)
    for y in (np.arange(40) % 2, np.arange(40.0) % 2, np.full((40, 2), 0.5)):
        outcome = command.run("evaluate", model, "--data", write_npz(tmp_path / "other.npz", y))
        assert "accuracy" not in outcome.stdout and (outcome.exit_code == 1 or "MSE" in outcome.stdout)
    assert outcome.exit_code == 1


def test_data_with_more_classes_than_the_model_is_refused(command, digits, tmp_path):
    command.result("train", "row-mnist", "--data", digits, *QUICK, "--save", tmp_path / "model")
    (digits / list(mnist.CHECKSUMS)[3]).write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 50, *[9] * 50]))
    assert "10 classes, expected 5" in command.error("evaluate", tmp_path / "model", "--data", digits)


def test_the_allocators_refusal_becomes_one_line(command, monkeypatch):
    monkeypatch.setattr(ck, "OnlineRNN", lambda **options: torch.empty(2**60, dtype=torch.uint8))
    assert f"no memory left for {2**60} bytes" in command.error("train", "lorenz")


def test_a_model_of_the_first_release_still_sees_cifar10_dvs_in_the_sensors_raw_order(tmp_path):
    event_files.cifar_aedat2(tmp_path, [(True, 0), (False, 1)])
    event_files.put(
        tmp_path / "automobile" / "cifar10_automobile_19.aedat",
        b"#!AER-DAT2.0\r\n" + np.array([40 << 8 | 8 << 1 | 1, 0], ">u4").tobytes(),
    )
    task, notes = TASKS["dvs-cifar10"], {"inputs": {"mean": 0, "deviation": 1}}
    assert task.load(Source(tmp_path, task.recipe, notes)).test.steps.nonzero().tolist() == [[0, 1, 10, 2]]
    assert np.argwhere(read_events("dvs-cifar10", tmp_path).x_test[0]).tolist() == [[0, 0, 29, 21]]


def test_validation_by_group_exposes_a_net_that_only_knows_its_speakers(command, tmp_path):
    """Each speaker has a channel of their own, whose sign is the class."""
    speakers, y = np.arange(240) % 3, np.arange(240) // 3 % 2
    x = np.zeros((240, 4, 3))
    x[np.arange(240), :, speakers] = 2.5 * y[:, None] - 1.25
    names = np.array(["ann", "bo", "cy"])[speakers]
    np.savez(tmp_path / "mine.npz", x_train=x, y_train=y, x_test=x, y_test=y, speaker_train=names)
    train = "train", "npz", "--data", tmp_path / "mine.npz", "--cell", "tanh", "--hidden", 8, "--epochs", 20
    assert command.result(*train, "--validate")["score"] == 1
    result = command.result(*train, "--group", "speaker")
    assert [fold["groups"] for fold in result["folds"]] == [["ann"], ["bo"], ["cy"]]
    assert result["score"] == pytest.approx(np.mean([fold["score"] for fold in result["folds"]]))
    assert result["score"] < 0.9
    assert command.run(*train, "--group", "speaker", "--folds", 2).stdout.startswith("speaker ann, cy held out")
    assert "lacks room_train" in command.error(*train, "--group", "room")
    assert "leave out --save" in command.error(*train, "--group", "speaker", "--save", tmp_path / "model")


def test_shd_is_validated_by_its_own_speakers(command, tmp_path):
    event_files.shd(tmp_path, [(index < 6, index % 2) for index in range(8)])
    result = command.result("train", "shd", "--data", tmp_path, *QUICK, "--group", "speaker")
    assert [fold["groups"] for fold in result["folds"]] == [["0"], ["1"], ["2"]]
