import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.utils import parametrizations, prune

import cola_kernels as ck
from tests.support import assert_unchanged, make_data, snapshot


def test_weights_statistics_settings_and_notes_come_back(tmp_path):
    net = ck.OnlineRNN(4, 9, 3, cell="radlif", num_layers=2, lr=0.02, batch_first=True, dtype=torch.float64)
    net.learn(**make_data(net, 9, 9))
    ck.save(net, tmp_path / "net", notes={"task": "=naïve"})
    random_state = torch.get_rng_state()
    loaded = ck.load(tmp_path / "net")
    assert loaded.config() == net.config()
    assert_unchanged(loaded, snapshot(net))
    assert ck.checkpoint.read_notes(tmp_path / "net") == {"task": "=naïve"}
    assert torch.equal(torch.get_rng_state(), random_state)


def test_an_ensemble_comes_back(tmp_path):
    ensemble = ck.Ensemble(ck.OnlineRNN(4, 9, 3, lr=lr) for lr in (0.1, 0.2))
    ck.save(ensemble, tmp_path / "nets")
    loaded = ck.load(tmp_path / "nets")
    assert [net.lr for net in loaded] == [0.1, 0.2]
    assert_unchanged(loaded, snapshot(ensemble))


def rewrite(path, **metadata):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | metadata
    path.write_bytes(safetensors.torch.save(safetensors.torch.load(path.read_bytes()), metadata))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: torch.save({}, path), "not a checkpoint"),
        (lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path), "not written by ck.save"),
        (lambda path: rewrite(path, cola_kernels_format="3"), "upgrade"),
        (lambda path: rewrite(path, kind="Unknown"), "holds a 'Unknown'"),
        (
            lambda path: rewrite(path, config='{"input_size": 4, "hidden_size": 9999999, "output_size": 3}'),
            "mismatch|memory",
        ),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, damage, cause):
    path = tmp_path / "my net.safetensors"
    ck.save(ck.OnlineRNN(4, 9, 3), path)
    damage(path)
    with pytest.raises(ValueError, match=f"(?s)my net.safetensors.*({cause})"):
        ck.load(path)


def test_a_save_that_fails_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    net = ck.OnlineRNN(4, 9, 3)
    ck.save(net, tmp_path / "net")

    def disk_full(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        ck.save(ck.OnlineRNN(4, 9, 3), tmp_path / "net")
    assert os.listdir(tmp_path) == ["net"]
    assert_unchanged(ck.load(tmp_path / "net"), snapshot(net))


def in_a_forked_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="needs Linux's files without a name")
def test_a_kill_during_a_save_leaves_only_the_earlier_file(tmp_path):
    net = ck.OnlineRNN(4, 9, 3)
    ck.save(net, tmp_path / "net")

    def killed():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        ck.save(ck.OnlineRNN(4, 9, 3), tmp_path / "net")

    assert in_a_forked_child(killed) == -signal.SIGKILL
    assert os.listdir(tmp_path) == ["net"]
    assert_unchanged(ck.load(tmp_path / "net"), snapshot(net))


def test_a_forked_child_saves_and_loads_after_its_parent_used_threads(tmp_path):
    net, threads = ck.OnlineRNN(4, 600, 3), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        ck.save(net, tmp_path / "net")
        assert in_a_forked_child(lambda: ck.save(ck.load(tmp_path / "net"), tmp_path / "copy")) == 0
    finally:
        torch.set_num_threads(threads)
    assert_unchanged(ck.load(tmp_path / "copy"), snapshot(net))


def test_modes_frozen_weights_ties_and_types_come_back(tmp_path):
    rnn = ck.RNN(5, 5, 2, dropout=0.5).bfloat16().eval()
    rnn.weight_hh_l1 = rnn.weight_hh_l0
    rnn.bias_ih_l0.requires_grad_(False)
    ck.save(rnn, tmp_path / "net")
    with torch.inference_mode():
        loaded = ck.load(tmp_path / "net")
    x = torch.randn(4, 2, 5).bfloat16()
    assert torch.equal(loaded(x)[0], rnn(x)[0])
    assert loaded.weight_hh_l1 is loaded.weight_hh_l0 and not loaded.weight_hh_l0.is_inference()
    assert [name for name, weight in loaded.named_parameters() if not weight.requires_grad] == ["bias_ih_l0"]


def test_an_own_encoder_keeps_its_type_and_its_modes(tmp_path):
    def encoder():
        return torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Dropout())

    net = ck.ConvRNN(1, 2, 3, encoder=encoder(), dtype=torch.float64)
    net.encoder[1].eval()
    before = snapshot(net)
    ck.save(net, tmp_path / "net")
    loaded = ck.load(tmp_path / "net", encoder=encoder())
    for each in (net, loaded):
        assert_unchanged(each, before)
    assert [layer.training for layer in loaded.encoder] == [True, False]


class Doubled(ck.RNN):
    def forward(self, x):
        return super().forward(2 * x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rnn: prune.l1_unstructured(rnn, "weight_hh_l0", 0.5), "weight_hh_l0_mask"),
        (lambda rnn: parametrizations.weight_norm(rnn, "weight_hh_l0"), "remove_parametrizations"),
        (lambda rnn: rnn.add_module("head", torch.nn.Linear(4, 1)), "head.weight"),
        (lambda rnn: setattr(rnn, "bias_hh_l0", torch.nn.Parameter(torch.ones(9))), "bias_hh_l0"),
        (lambda rnn: setattr(rnn, "__class__", Doubled), "come back as a plain RNN"),
        (lambda rnn: rnn.to("meta"), "has no values"),
    ],
)
def test_a_model_that_would_not_come_back_is_refused_before_anything_is_written(tmp_path, change, cause):
    rnn = ck.RNN(3, 4)
    change(rnn)
    with pytest.raises((TypeError, ValueError), match=cause):
        ck.save(rnn, tmp_path / "net")
    assert not os.listdir(tmp_path)


def test_notes_come_back_as_they_were(tmp_path, monkeypatch):
    net, path = ck.OnlineRNN(1, 2, 3), tmp_path / "net"
    notes = {
        "score": np.float32(0.5),
        "$": {3: (np.int64(4), None, ck.cells.LIF(tau=(2, 3)))},
        "labels": np.array([["a", "ü"]]),
        "mixed": np.array([1, "one"], object),
        "days": np.arange("2020-01-01", "2020-01-03", dtype="M8[D]"),
        "none": np.zeros((0, 2)),
    }
    ck.save(net, path, notes=notes | {"mean": torch.ones(2), "data": Path("a/b")})
    found = ck.checkpoint.read_notes(path)
    assert torch.equal(found.pop("mean"), torch.ones(2)) and found.pop("data") == "a/b"
    np.testing.assert_equal(found, notes)
    with pytest.raises(TypeError, match=r"cannot save notes\.when\.0, a range"):
        ck.save(net, path, notes={"when": [range(3)]})
    monkeypatch.setattr(ck.checkpoint, "MOST_METADATA_BYTES", 5000)
    with pytest.raises(ValueError, match="the limit is 5,000"):
        ck.save(net, path, notes={"text": "a" * 5000})


def test_a_device_is_never_replaced_by_a_checkpoint(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="expected a file name"):
        ck.save(ck.OnlineRNN(1, 2, 3), tmp_path / "pipe")


def test_no_kind_of_model_imports_the_compiler_to_be_loaded_or_saved(tmp_path):
    for cell in ck.cells.NAMES:
        ck.save(ck.OnlineRNN(2, 4, 2, cell=cell), tmp_path / f"{cell}.safetensors")
    files = [*tmp_path.iterdir(), *Path(__file__).with_name("checkpoints").glob("*/*.safetensors")]
    code = (
        "import sys, cola_kernels as ck\n"
        "assert not {'cola_learn', 'safetensors', 'sklearn'} & set(sys.modules)\n"
        "for path in sys.argv[2:]:\n"
        "    ck.save(ck.load(path), sys.argv[1])\n"
        "    assert not {'torch._dynamo', 'sympy'} & set(sys.modules), path"
    )
    run = subprocess.run([sys.executable, "-c", code, tmp_path / "copy", *files], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
