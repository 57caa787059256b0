"""Sequences in .npz files, as people save them."""

import re
from pathlib import Path

import numpy as np
import pytest

import cola_kernels as ck
from cola_learn import SequenceClassifier
from cola_learn.data.npz import read_npz
from tests.learn.waves import waves

X = np.arange(24.0).reshape(4, 3, 2)
CLEAN = {"x_train": X, "y_train": np.array([2, 0, 1, 0]), "x_test": X[:2], "y_test": np.array([1, 2])}


def saved(folder, **changes):
    np.savez(folder / "set.npz", **{key: value for key, value in (CLEAN | changes).items() if value is not None})
    return folder / "set.npz"


@pytest.mark.parametrize(
    "code",
    [
        lambda y: y + 1,
        lambda y: 1000 * y - 1,
        lambda y: y[:, None].astype(np.uint8),
        lambda y: np.eye(3)[y],
        lambda y: np.array(["cat", "dog", "émeu"])[y],
        lambda y: np.array([b"a", b"b", b"c"])[y],
    ],
    ids=["from-1", "sparse", "column", "one-hot", "text", "bytes"],
)
def test_labels_of_any_kind_become_the_same_class_ids(code, tmp_path):
    read = read_npz(saved(tmp_path, y_train=code(CLEAN["y_train"]), y_test=code(CLEAN["y_test"])))
    np.testing.assert_equal(read.arrays._asdict(), CLEAN)
    assert len(read.classes) == 3


def test_a_models_classes_keep_their_ids_in_another_file(tmp_path):
    assert read_npz(saved(tmp_path), [7, 2, 1, 0]).arrays.y_test.tolist() == [2, 1]
    with pytest.raises(ValueError, match="has the label 2, expected one that the model knows"):
        read_npz(saved(tmp_path), [0, 1])


def test_fractions_are_values_to_fit_and_a_single_feature_needs_no_axis(tmp_path):
    read = read_npz(saved(tmp_path, x_train=None, X_train=X[..., 0], x_test=X[:2, :, 0], y_test=np.array([0.5, 2])))
    assert (read.classes, read.arrays.x_train.shape, read.arrays.y_test.tolist()) == (None, (4, 3, 1), [[0.5], [2]])


def test_whole_floats_are_values_unless_a_model_knows_them_as_classes(tmp_path):
    path = saved(tmp_path, y_train=CLEAN["y_train"].astype(float), y_test=np.array([1.0, 2.0]))
    assert read_npz(path).classes is None
    assert read_npz(path, [2, 1, 0]).arrays.y_test.tolist() == [1, 0]


def test_a_vector_as_long_as_the_sequences_is_saved_with_an_axis_of_one(tmp_path):
    read = read_npz(saved(tmp_path, y_train=X[:, None, :, 0], y_test=X[:2, None, :, 0]))
    np.testing.assert_array_equal(read.arrays.y_train, X[..., 0])


@pytest.mark.parametrize("key", ["lengths_{}", "{}_lengths", "Seq_Len_{}"])
def test_lengths_are_found_under_their_usual_names(key, tmp_path):
    read = read_npz(saved(tmp_path, **{key.format("train"): [3, 2, 1, 3], key.format("test"): [1, 2], "silence": 0}))
    assert (read.lengths[1].tolist(), read.other_keys) == ([1, 2], ["silence"])


def test_padding_may_hold_nan_where_lengths_are_given(tmp_path):
    padded = X.copy()
    padded[1, 2:] = np.nan
    assert read_npz(saved(tmp_path, x_train=padded, length_train=[3, 2, 1, 3], length_test=[3, 3])).lengths[
        0
    ].tolist() == [3, 2, 1, 3]
    with pytest.raises(ValueError, match=re.escape("x_train[1, 2, 0] is nan")):
        read_npz(saved(tmp_path, x_train=padded.astype(np.float16)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_test": None}, "lacks y_test; it holds x_train, y_train, x_test"),
        ({"y_train": np.arange(3)}, "one target for each of the 4 sequences"),
        ({"x_test": X[:2, :, :1]}, "x_test has steps of shape (1,), expected (2,)"),
        ({"x_train": np.array([X[0], X[0, :1]], object)}, "pad sequences of unequal length"),
        ({"x_test": X[:0]}, "x_test is float64 (0, 3, 2)"),
        ({"length_train": [3] * 4, "length_test": [0, 4]}, "2 whole numbers from 1 to 3"),
        ({"length_train": [3] * 4}, "has length_train alone"),
        ({"lengths": [3] * 6}, "has lengths, expected the sequences' lengths as length_train and length_test"),
        ({"y_train": X[..., 0], "y_test": X[:2, :, 0]}, "a target at each step"),
        ({"y_train": list("abca"), "y_test": ["b", "A "]}, "y_test has the label 'A ', expected 'a'"),
        ({"y_test": ["1", "2"]}, "expected text in both or in neither"),
        ({"y_test": [7, 8]}, "expected some of y_train's"),
        ({"y_train": np.ones((4, 3), int), "y_test": np.ones((2, 3), int)}, "has 3 labels, expected one"),
    ],
)
def test_a_wrong_array_is_named_with_its_file(changes, message, tmp_path):
    with pytest.raises(ValueError, match=r"set\.npz.*" + re.escape(message)):
        read_npz(saved(tmp_path, **changes))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:500], lambda b: b[:200] + bytes(50) + b[250:]])
def test_a_damaged_file_is_named(damage, tmp_path):
    path = saved(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"set\.npz(: it)? is (empty, cut short|cut short or damaged)"):
        read_npz(path)


def waves_file(folder, form=lambda x: x, **others):
    (x_train, y_train), (x_test, y_test) = waves(60), waves(90, seed=1)
    return saved(folder, x_train=form(x_train), y_train=y_train, x_test=form(x_test), y_test=y_test, **others)


def test_the_command_fits_the_estimators_model_and_says_how_it_read_the_file(command, tmp_path):
    path = waves_file(tmp_path, notes=0)
    outcome = command.run("train", "npz", "--data", path, "--save", tmp_path / "model", "--plot", tmp_path / "a.png")
    for words in ("60 training and 90 test sequences: 30 steps, 2 channels", "3 classes", "notes", "resonators"):
        assert words in outcome.stderr
    assert command.result("evaluate", tmp_path / "model", "--data", path)["score"] == 1
    unseen = waves(9, seed=2)[0]
    expected = SequenceClassifier(random_state=0).fit(*waves(60)).predict_proba(unseen)
    np.testing.assert_array_equal(ck.load(tmp_path / "model").predict(unseen), expected)


def with_a_glitch(x):
    x[0, 0] = 1e6
    return x


@pytest.mark.parametrize("options", [(), ("--hidden", 16, "--epochs", 20)], ids=["resonators", "trained"])
@pytest.mark.parametrize(
    "form",
    [with_a_glitch, lambda x: np.dstack([1000 + 3 * x[..., 0], 0 * x[..., 1] + np.arange(30)]).astype(int)],
    ids=["glitch", "whole numbers from 0"],
)
def test_the_command_scales_as_the_estimators_do(command, form, options, tmp_path):
    assert command.result("train", "npz", "--data", waves_file(tmp_path, form), *options)["score"] > 0.9


def test_channels_before_steps_are_refused_until_the_file_says_so(command, tmp_path):
    def swap(x):
        return x.swapaxes(1, 2)

    assert "save channels_first=True" in command.error("train", "npz", "--data", waves_file(tmp_path, swap))
    assert command.result("train", "npz", "--data", waves_file(tmp_path, swap, channels_first=True))["score"] == 1


def test_a_released_model_keeps_its_score(command):
    folder = Path(__file__).parents[1] / "checkpoints" / "format-1"
    assert command.result("evaluate", folder / "npz-task.model", "--data", folder / "npz-task.npz")["score"] == 0.75
