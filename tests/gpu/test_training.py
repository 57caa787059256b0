"""The command trains on real data at the default precision, and follows the C++ back end's loss."""

import json

import pytest
import torch
from typer.testing import CliRunner

from cola_learn import training
from cola_learn.cli import app
from cola_learn.data.mnist import read_mnist
from tests.support import TRITON, data_folder

BATCH_SIZE = 64
BATCHES = 3 if TRITON.interpreted else 20


@pytest.mark.full
def test_row_mnist_follows_the_cpp_back_ends_loss(monkeypatch):
    folder = data_folder("mnist")
    x, y, x_test, y_test = read_mnist(folder)
    few = x, y, x_test[:BATCH_SIZE], y_test[:BATCH_SIZE]
    monkeypatch.setattr("cola_learn.tasks.rows.read_mnist", lambda path: few)
    monkeypatch.setattr(training.loop, "MOST_ROW_STEPS", 28 * BATCH_SIZE)  # one batch to a call
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    train, losses, scores = training.train, {}, {}

    def recorded(net, *arguments):
        for progress in train(net, *arguments):
            losses.setdefault(net.backend, []).append(progress.loss)
            yield progress

    monkeypatch.setattr(training, "train", recorded)
    for backend, device in TRITON, ("cpp", "cpu"):
        options = f"--backend {backend} --device {device} --epochs {BATCHES * BATCH_SIZE / len(x)} --json".split()
        ran = CliRunner().invoke(app, ["train", "row-mnist", "--data", str(folder), *options], catch_exceptions=False)
        scores[backend] = json.loads(ran.stdout)["score"]
    print(losses, scores)
    assert len(losses["cpp"]) == BATCHES
    assert losses["triton"] == pytest.approx(losses["cpp"], rel=0.01)
    assert scores["triton"] == pytest.approx(scores["cpp"], abs=2 / BATCH_SIZE)
