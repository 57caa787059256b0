import json
import os
import socket
import subprocess
import sys

import pytest

from cola_learn.cli import resume
from tests.support import LOOPBACK


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, "-m", "cola_learn", *map(str, arguments), "--json"]
    run = subprocess.run(command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout), run.stderr


def test_two_ranks_share_the_work_and_print_and_save_one_result(command, tmp_path):
    result, _ = torchrun("train", "lorenz", "--save", tmp_path / "model")
    assert result["ranks"] == 2 and result["score"] < 0.001
    assert result["steps"] == pytest.approx(command.result("train", "lorenz")["steps"], abs=1)
    assert command.result("evaluate", tmp_path / "model")["score"] == pytest.approx(result["score"], rel=1e-3)


@pytest.mark.full
def test_all_ranks_resume_where_the_first_stopped(command, tmp_path, monkeypatch):
    arguments = "train", "lorenz", "--epochs", 20, "--save", tmp_path / "model"
    start, update = resume.Bookmark.__init__, resume.Bookmark.update

    def start_as_two_ranks(self, path, notes, data):
        start(self, path, notes | {"ranks": 2}, data)

    def save_and_fail(*given):
        update(*given)
        raise OSError("the power failed")

    monkeypatch.setattr(resume, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(resume.Bookmark, "__init__", start_as_two_ranks)
    monkeypatch.setattr(resume.Bookmark, "update", save_and_fail)
    assert "the power failed" in command.error(*arguments)
    result, messages = torchrun(*arguments)
    assert messages.count("resuming from") == 1 and result["score"] < 0.001
