import os

import pytest
import safetensors.torch
import torch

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
        (lambda path: rewrite(path, config='{"input_size": 4, "hidden_size": 9999999, "output_size": 3}'), "mismatch"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, damage, cause):
    path = tmp_path / "my net.safetensors"
    ck.save(ck.OnlineRNN(4, 9, 3), path)
    damage(path)
    with pytest.raises(ValueError, match=f"(?s)my net.safetensors.*{cause}"):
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
