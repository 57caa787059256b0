"""Sequences in .npz files, as people save them."""

import re

import numpy as np
import pytest

from cola_learn.data.npz import read_npz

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
        lambda y: y.astype(float),
        lambda y: y[:, None].astype(np.uint8),
        lambda y: np.eye(3)[y],
        lambda y: np.array(["cat", "dog", "émeu"])[y],
        lambda y: np.array([b"a", b"b", b"c"])[y],
    ],
    ids=["from-1", "sparse", "floats", "column", "one-hot", "text", "bytes"],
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


def test_padding_may_hold_nan_where_lengths_are_given(tmp_path):
    padded = X.copy()
    padded[1, 2:] = np.nan
    assert read_npz(saved(tmp_path, x_train=padded, length_train=[3, 2, 1, 3])).lengths[0].tolist() == [3, 2, 1, 3]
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
        ({"length_test": [0, 4]}, "2 whole numbers from 1 to 3"),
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
