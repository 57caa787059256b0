import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from cola_learn import SequenceClassifier
from cola_learn.estimators.sequences import in_windows, read_sequences

NAMES = np.array(["slow", "=fast", "schnäller"])


def waves(count, seed=0, steps=30):
    """[count, steps, 2], in three classes that differ in frequency alone."""
    rng, ids = np.random.default_rng(seed), np.arange(count) % 3
    phase = (0.2 + 0.35 * ids)[:, None] * np.arange(steps) + rng.uniform(0, 7, (count, 1))
    return np.stack([np.sin(phase), np.cos(phase)], -1) + 0.1 * rng.standard_normal((count, steps, 2)), NAMES[ids]


def small(**options):
    return SequenceClassifier(**{"hidden_size": 16, "epochs": 5, "random_state": 0} | options)


def with_gaps(X):
    return np.where(np.random.default_rng(1).random(X.shape) < 0.15, np.nan, X)


def with_a_glitch(X):
    X = X.copy()
    X[3, 4, 0] = 1e9
    return X


FORMS = {
    "clean": lambda X: X,
    "unscaled": lambda X: X * [1e-12, 1e3] + [0, 1e13],
    "bytes": lambda X: (128 + 80 * X).astype(np.uint8),
    "time stamps": lambda X: (1000 * X).astype(np.int64) + 2**50,
    "constant and empty channels": lambda X: np.dstack([X, X * 0 + [0.1, np.nan]]).astype(np.float32),
    "gaps": with_gaps,
    "a glitch": with_a_glitch,
    "ragged frames": lambda X: [pd.DataFrame(each[: 15 + i % 16], columns=["x", "y"]) for i, each in enumerate(X)],
    "one wide frame": lambda X: pd.DataFrame(X[..., 0]),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_defaults_learn_from_forty_sequences_as_people_have_them(form):
    (X, y), (unseen, labels) = waves(40), waves(150, seed=1)
    assert SequenceClassifier(random_state=0).fit(form(X), y).score(form(unseen), labels) > 0.9


def test_the_defaults_learn_real_digits():
    X, y = load_digits().images, load_digits().target
    assert SequenceClassifier(64, random_state=0).fit(X[::3], y[::3]).score(X[1::3], y[1::3]) > 0.88


def test_the_defaults_learn_long_sequences():
    (X, y), (unseen, labels) = waves(150, steps=1000), waves(60, seed=1, steps=1000)
    assert SequenceClassifier(32, random_state=0).fit(X, y).score(unseen, labels) > 0.9


def test_a_million_sequences_get_about_one_pass():
    X = np.random.default_rng(0).integers(100, size=(1_000_000, 4), dtype=np.int8)
    y = X[:, 1] > X[:, 2]
    model = SequenceClassifier(8, random_state=0).fit(X, y)
    assert model.n_updates_ == 1_000_000 * 4 / 32
    assert model.score(X[:5000], y[:5000]) > 0.95


def test_a_spiking_cell_learns():
    assert small(cell="radlif", hidden_size=64, epochs=20).fit(*waves(150)).score(*waves(90, seed=1)) > 0.9


def test_a_rare_channel_that_the_scalings_sample_misses_is_still_read():
    X = np.zeros((2000, 16, 128), np.uint8)
    X[0, -1, 1:] = np.arange(127) > 100
    X[np.arange(1, 28), -1, np.arange(1, 28)] = 1
    model = small(epochs=0.1).fit(X, np.arange(2000) % 2)
    assert len(np.unique(model.predict_proba(X[1:29])[:, 0])) == 28


def test_a_prediction_does_not_depend_on_the_other_sequences_or_on_nan_padding():
    X, y = waves(12, steps=50)
    ragged = [each[: 1 + 4 * i] for i, each in enumerate(with_gaps(X))]
    padded = np.stack([np.pad(each, ((0, 50 - len(each)), (0, 0)), constant_values=np.nan) for each in ragged])
    padded.flags.writeable = False
    model = small().fit(X, y)
    alone = np.concatenate([model.predict_proba([each]) for each in ragged])
    for form in (ragged, pd.Series(ragged), padded):
        np.testing.assert_allclose(model.predict_proba(form), alone, atol=1e-5)


def test_gaps_take_the_value_before_and_windows_end_with_the_sequence():
    nan = np.nan
    data = in_windows(read_sequences([[1, nan, 3, nan], [nan, 5, 6, 7], [nan]])[0], 2)
    np.testing.assert_array_equal(data.steps, [[1, 1], [1, 3], [nan, 5], [6, 7], [nan, nan]])
    assert data.lengths.tolist() == [2, 2, 1]


def test_frames_are_matched_by_column_name():
    X, y = waves(9)
    frames = [pd.DataFrame(each, columns=["x", "y"]) for each in X]
    model = small().fit(frames, pd.Series(y, dtype="category"))
    np.testing.assert_array_equal(model.predict_proba([each[["y", "x"]] for each in frames]), model.predict_proba(X))


def test_partial_fit_learns_from_a_poor_first_batch_and_goes_on_after_pickling():
    model = small(hidden_size=32).partial_fit(np.zeros((1, 30, 2)), ["slow"], classes=NAMES)
    for seed in range(1, 40):
        model.partial_fit(*waves(33, seed))
    twin = pickle.loads(pickle.dumps(model))
    X, y = waves(90)
    assert model.score(X, y) > 0.95
    np.testing.assert_array_equal(twin.partial_fit(X, y).predict_proba(X), model.partial_fit(X, y).predict_proba(X))


def test_works_in_a_pipeline_and_a_grid_search():
    X, y = waves(90)
    pipeline = make_pipeline(StandardScaler(), small(epochs=40))
    search = GridSearchCV(pipeline, {"sequenceclassifier__lr": [0, 0.04]}, cv=2).fit(X[..., 0], y)
    assert search.best_params_ == {"sequenceclassifier__lr": 0.04} and search.best_score_ > 0.8
    ragged = [each[: 20 + i % 7] for i, each in enumerate(X)]
    assert GridSearchCV(small(epochs=40), {"window": [1, 2]}, cv=2).fit(ragged, y).best_score_ > 0.8


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.full((2, 3, 2), np.inf), NAMES[:2], r"X\[0, 0, 0\] is inf"),
        ([np.ones((3, 2)), [[0, 0], [0, -np.inf]]], NAMES[:2], r"X\[1\]\[1, 1\] is -inf"),
        ([np.ones((3, 2)), np.ones((0, 2))], NAMES[:2], r"X\[1\] has shape \[0, 2\]"),
        (np.ones((2, 2, 30)), NAMES[:2], r"expected \[N, T, 2\].*channels last"),
        ([pd.DataFrame({"x": [1], "y": ["a"]})], NAMES[:1], "real numbers"),
        ([], [], "no sequences"),
        (np.ones((2, 3, 2)), NAMES, "2 sequences and y has 3"),
        (np.ones((1, 3, 2)), ["other"], "new labels"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(X, y, message):
    good, labels = waves(6)
    model = small().fit(good, labels)
    before = model.predict_proba(good)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(good), before)


@pytest.mark.filterwarnings("ignore")
def test_passes_scikit_learns_own_checks():
    width = "n_features_in", "n_features_in_after_fitting", "estimators_partial_fit_n_features", "classifiers_train"
    wording = "complex_data", "dtype_object", "estimators_empty_data_messages", "fit2d_predict1d"
    wording += "estimator_sparse_tag", "estimator_sparse_array", "estimator_sparse_matrix"
    exempt = {f"check_{name}": "a table's width is the number of steps, which may vary" for name in width}
    exempt |= {f"check_{name}": "the input is refused in other words" for name in wording}
    check_estimator(small(epochs=30), expected_failed_checks=exempt)
