"""The event, convolutional and .npz tasks, through the command."""

import numpy as np
import pytest

import cola_kernels as ck
from cola_learn.tasks import Recipe, Source
from cola_learn.tasks.npz import NPZ
from tests.learn import event_files
from tests.support import data_folder


def train_and_evaluate(command, task, data, folder, *options):
    trained = command.result("train", task, "--data", data, "--save", folder / "model", *options)
    assert command.result("evaluate", folder / "model", "--data", data)["score"] == trained["score"]
    return trained["score"], ck.load(folder / "model")


@pytest.mark.parametrize(
    ("task", "write", "kind"),
    [
        ("n-mnist", event_files.n_mnist, ck.OnlineRNN),
        ("shd", event_files.shd, ck.OnlineRNN),
        ("dvs-gesture", event_files.ibm_gesture, ck.OnlineRNN),
        ("dvs-cifar10", event_files.cifar_aedat2, ck.ConvRNN),
    ],
)
def test_an_event_task_learns_from_files_in_its_official_format(command, task, write, kind, tmp_path):
    pytest.importorskip("tonic", reason="needs the events extra")
    write(tmp_path, [(index < 16, index % 2) for index in range(22)])
    score, net = train_and_evaluate(
        command, task, tmp_path, tmp_path, "--hidden", 16, "--epochs", 4, "--batch-size", 16
    )
    assert score == 1
    assert isinstance(net, kind)


@pytest.mark.parametrize("task", ["conv-fashion-mnist", "conv-permuted-mnist"])
def test_a_convolutional_task_learns_from_idx_files(command, task, digits, tmp_path):
    score, net = train_and_evaluate(command, task, digits, tmp_path, "--hidden", 8, "--epochs", 4)
    assert score > 0.9
    assert (net.hidden_channels, net.steps) == (8, 5)
    assert 'expected "conv"' in command.error("train", task, "--data", digits, "--cell", "tanh")
    assert "by COLA alone" in command.error("train", task, "--data", digits, "--rule", "bptt")


def own_sequences(path, shape, target):
    """Readings far from unit scale, whose sign is the class, padded with NaN."""
    rng, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 160), ("test", 40)):
        sign, lengths = rng.choice([-1, 1], count), rng.integers(8, 13, size=count)
        x = 500 + 30 * (rng.standard_normal((count, 12, *shape)).T / 2 + sign).T
        x[np.arange(12) >= lengths[:, None]] = np.nan
        arrays |= {f"x_{split}": x, f"y_{split}": target(sign), f"length_{split}": lengths}
    np.savez(path, **arrays)
    return path


@pytest.mark.parametrize(("cell", "shape"), [("tanh", (3,)), ("rlif", (3,)), ("egru", (1, 2, 2)), ("conv", (4, 4))])
def test_each_cell_classifies_a_users_own_sequences(command, cell, shape, tmp_path):
    data = own_sequences(tmp_path / "mine.npz", shape, lambda sign: np.where(sign > 0, "up", "down"))
    assert train_and_evaluate(command, "npz", data, tmp_path, "--cell", cell, "--hidden", 32, "--epochs", 2)[0] > 0.9


def test_real_targets_are_fitted_in_units_of_their_deviation(command, tmp_path):
    data = own_sequences(tmp_path / "mine.npz", (3,), lambda sign: 1000.5 + 200 * sign)
    assert train_and_evaluate(command, "npz", data, tmp_path, "--hidden", 16)[0] < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--cell", "conv"), "expects frames [N, T, C, Y, X]"),
        (("--cell", "lstm", "--rule", "cola"), "COLA has no teaching signal for the LSTM"),
        (("--cell", "lsmt"), "'lru', 'conv'"),
    ],
)
def test_a_cell_that_does_not_fit_is_refused(command, options, message, tmp_path):
    data = own_sequences(tmp_path / "mine.npz", (3,), lambda sign: sign)
    assert message in command.error("train", "npz", "--data", data, *options)
    assert "name an .npz file with --data" in command.error("train", "npz")


@pytest.mark.parametrize(
    ("cell", "least"),
    [("rlif", 0.95), ("radlif", 0.95), pytest.param("egru", 0.93, marks=pytest.mark.full)],
)
def test_the_defaults_classify_spoken_digits(command, cell, least):
    data = data_folder("fsdd") / "fsdd_spikes.npz"
    assert command.result("train", "npz", "--data", data, "--cell", cell)["score"] > least


@pytest.mark.full
def test_eprop_knows_spoken_digits_from_new_speakers(command):
    """Seeds differ by about 2 points."""
    options = "--data", data_folder("fsdd") / "fsdd_spikes.npz", "--cell", "radlif", "--rule", "eprop"
    runs = [command.result("train", "npz", *options, "--group", "speaker", "--seed", seed) for seed in range(3)]
    assert np.mean([run["score"] for run in runs]) > 0.85


def test_spikes_get_a_silent_tail_under_eprop_and_a_saved_model_keeps_it(command, tmp_path):
    rng, data, model = np.random.default_rng(0), tmp_path / "spikes.npz", tmp_path / "model"
    y, lengths = rng.integers(2, size=200), rng.integers(10, 13, size=200)
    x = rng.random((200, 12, 16)) < np.where(np.arange(16) // 8 == y[:, None, None], 0.3, 0.02)
    np.savez(data, x_train=x, y_train=y, length_train=lengths, x_test=x, y_test=y, length_test=lengths)
    train = "train", "npz", "--data", data, "--cell", "radlif", "--hidden", 32, "--epochs", 4
    assert command.result(*train)["tail"] == 0
    assert command.result(*train, "--rule", "eprop", "--tail", 3)["tail"] == 3
    trained = command.result(*train, "--rule", "eprop", "--save", model)
    assert trained["tail"] == 11
    assert command.result("evaluate", model, "--data", data)["score"] == trained["score"] > 0.9
    assert "is for the task npz" in command.error("train", "adding", "--tail", 3)


def test_a_tail_is_zeros_after_scaling_and_leaves_the_sequences_whole(tmp_path):
    data = own_sequences(tmp_path / "mine.npz", (3,), lambda sign: sign)
    plain, tailed = (NPZ.load(Source(data, Recipe(cell="rlif", tail=tail), {})).test for tail in (0, 5))
    np.testing.assert_array_equal(tailed.lengths, plain.lengths + 5)
    for index, length in enumerate(plain.lengths):
        before, after = (part[index : index + 1].padded() for part in (plain, tailed))
        np.testing.assert_array_equal(after[:length], before)
        assert after[length:].abs().max() < 1e-5


def test_a_tail_counts_in_windows_when_the_epochs_are_chosen(tmp_path):
    data, x, y = tmp_path / "long.npz", np.random.default_rng(0).standard_normal((1600, 160)), np.arange(1600) % 2
    np.savez(data, x_train=x, y_train=y, x_test=x[:4], y_test=y[:4])
    plain, tailed = (NPZ.load(Source(data, Recipe(batch_size=32, tail=tail), {})).recipe for tail in (0, 40))
    assert (plain.epochs, tailed.epochs) == (125, 100)  # 100,000 steps, of 16 and of 20 windows
