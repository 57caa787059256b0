"""Sequences as people have them, faults and all."""

import numpy as np
import pandas as pd
import pytest
import torch

from cola_learn import SequenceClassifier, SequenceRegressor
from cola_learn.estimators.sequences import in_windows, read_sequences
from tests.learn.waves import NAMES, small, waves

BOTH = pytest.mark.parametrize(
    "new", [lambda: SequenceClassifier(random_state=0), small], ids=["resonators", "trained"]
)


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
    "masked": lambda X: np.ma.masked_equal(np.nan_to_num(with_gaps(X), nan=-9999), -9999),
    "tensor": lambda X: torch.tensor(X, dtype=torch.bfloat16, requires_grad=True),
    "a glitch": with_a_glitch,
    "ragged frames": lambda X: [pd.DataFrame(each[: 15 + i % 16], columns=["x", "y"]) for i, each in enumerate(X)],
    "one wide frame": lambda X: pd.DataFrame(X[..., 0]),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_defaults_learn_from_forty_sequences_as_people_have_them(form):
    (X, y), (unseen, labels) = waves(40), waves(150, seed=1)
    assert SequenceClassifier(random_state=0).fit(form(X), y).score(form(unseen), labels) > 0.9


GLITCHES = {
    "the first sequences": lambda X: X[:3].fill(-9999),
    "the first sample": lambda X: X[0, 0].fill(1e99),
    "in most sequences": lambda X: np.putmask(X, np.random.default_rng(0).random(X.shape) < 0.01, -9999),
}


@BOTH
@pytest.mark.parametrize("spoil", GLITCHES.values(), ids=GLITCHES)
def test_glitches_do_not_ruin_a_stream(new, spoil):
    X, y = waves(600)
    spoil(X)
    model = new()
    for batch in [[0], [1, 2], *np.array_split(np.arange(3, 600), 30)]:
        model.partial_fit(X[batch], y[batch], classes=NAMES)
    assert model.score(*waves(90, seed=1)) > 0.9


@BOTH
def test_a_glitch_in_a_sequence_to_predict_is_a_gap(new):
    X, y = waves(12)
    model, spoilt, gaps = new().fit(X, y), X.copy(), X.copy()
    spoilt[np.arange(12), 2 * np.arange(12), 1], gaps[np.arange(12), 2 * np.arange(12), 1] = 1e6, np.nan
    np.testing.assert_allclose(model.predict_proba(spoilt), model.predict_proba(gaps), atol=1e-6)


@pytest.mark.parametrize(
    ("steps", "heights", "share"), [(50, (5, 10), 2), (1000, (1000, 1200), 2), (100, (0, 1e4), 15)]
)
def test_the_height_of_a_one_step_peak_is_learnt(steps, heights, share):
    rng, y = np.random.default_rng(0), np.arange(200) % share == 0
    X = rng.standard_normal((200, steps))
    X[np.arange(200), rng.integers(steps, size=200)] += np.where(y, *heights[::-1])
    assert SequenceClassifier(random_state=0).fit(X[:100], y[:100]).score(X[100:], y[100:]) > 0.95


@pytest.mark.filterwarnings("ignore:the inputs have a typical size")
def test_a_rare_channel_that_the_scalings_sample_misses_is_still_read():
    X = np.zeros((2000, 16, 128), np.uint8)
    X[0, -1, 1:] = np.arange(127) > 100
    X[np.arange(1, 28), -1, np.arange(1, 28)] = 1
    model = small(epochs=0.1).fit(X, np.arange(2000) % 2)
    assert len(np.unique(model.predict_proba(X[1:29])[:, 0])) == 28


@BOTH
def test_a_prediction_does_not_depend_on_the_other_sequences_or_on_nan_padding(new):
    X, y = waves(12, steps=50)
    ragged = [each[: 1 + 4 * i] for i, each in enumerate(with_gaps(X))]
    padded = np.stack([np.pad(each, ((0, 50 - len(each)), (0, 0)), constant_values=np.nan) for each in ragged])
    padded.flags.writeable = False
    model = new().fit(X, y)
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


def test_a_wide_frame_and_a_frame_of_targets_are_matched_by_column_name():
    X = pd.DataFrame(waves(20)[0][..., 0]).add_prefix("t")
    y = pd.DataFrame({"first": X.t0, "last": 100 * X.t29})
    model, twin = (SequenceRegressor(random_state=0).partial_fit(X, y) for _ in range(2))
    model.partial_fit(X, y)
    twin.partial_fit(X.iloc[:, ::-1], y.iloc[:, ::-1])
    np.testing.assert_array_equal(twin.predict(X.iloc[:, ::-1]), model.predict(X))
    assert model.score(X, y.iloc[:, ::-1]) == model.score(X, y)


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024-03-31", periods=5, freq="h", tz="Europe/Berlin"),
        pd.period_range("2024", periods=5, freq="M"),
    ],
    ids=["times", "periods"],
)
def test_rows_that_a_time_index_lacks_are_gaps(times):
    frame = pd.DataFrame({"x": [1, 2, 3, 4, 5]}, index=times).drop(times[2])
    for X in ([frame], [frame.x], frame.T):
        assert read_sequences(X)[0].steps.ravel().tolist() == [1, 2, 2, 4, 5]


def test_channels_before_steps_are_refused_until_the_argument_says_which_is_meant():
    X, y = waves(30)
    swapped = X.swapaxes(1, 2)
    for form in (swapped, swapped[:, :1], list(swapped)):
        with pytest.raises(ValueError, match="channels of 30 steps; set channels_first=True"):
            SequenceClassifier().fit(form, y)
    expected = SequenceClassifier(random_state=0).fit(X, y).predict_proba(X)
    model = SequenceClassifier(channels_first=True, random_state=0).fit(swapped, y)
    np.testing.assert_array_equal(model.predict_proba(list(swapped)), expected)
    assert SequenceClassifier(channels_first=False).fit(swapped, y).n_features_in_ == 30
    assert SequenceClassifier().fit(np.random.default_rng(0).random((30, 4, 64)), y).n_features_in_ == 64


def test_labels_in_another_case_are_not_scored_as_wrong():
    X, y = waves(9)
    with pytest.raises(ValueError, match="has the label 'SLOW', expected 'slow'"):
        SequenceClassifier().fit(X, y).score(X[:1], ["SLOW"])


def timed(*hours):
    return [pd.DataFrame(np.ones((len(hours), 2)), index=pd.to_datetime(hours, unit="h"))]


@BOTH
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.full((2, 3, 2), np.inf), NAMES[:2], r"X\[0, 0, 0\] is inf"),
        ([np.ones((3, 2)), [[0, 0], [0, -np.inf]]], NAMES[:2], r"X\[1\]\[1, 1\] is -inf"),
        ([np.ones((3, 2)), np.ones((0, 2))], NAMES[:2], r"X\[1\] has shape \[0, 2\]"),
        (np.ones((2, 2, 30)), NAMES[:2], r"expected \[N, T, 2\].*channels last"),
        ([pd.DataFrame({"x": [1], "y": ["a"]})], NAMES[:1], "real numbers"),
        ([pd.DataFrame({"x": [1.0], "y": pd.to_datetime(["2024"])})], NAMES[:1], "dates or times"),
        (timed(3, 2, 1), NAMES[:1], "at position 1, expected times that rise"),
        (timed(1, 2, 2), NAMES[:1], "at position 2, expected times that rise"),
        (timed(1, 2, 3, 10**5), NAMES[:1], "4 of the 100,000 steps"),
        (np.ones((2, 3, 2)), np.ma.array(NAMES[:2], mask=[0, 1]), "masked"),
        ([], [], "no sequences"),
        (np.ones((2, 3, 2)), NAMES, "2 sequences and y has 3"),
        (np.ones((1, 3, 2)), ["other"], "new labels"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(new, X, y, message):
    good, labels = waves(6)
    model = new().fit(good, labels)
    before = model.predict_proba(good)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(good), before)


@pytest.mark.parametrize(
    ("options", "weight", "message"),
    [
        ({"window": 2**20}, None, "window is 1048576, expected 1 to 1024"),
        ({"hidden_size": 10**7}, None, "hidden_size|memory"),
        ({"epochs": 1e12}, None, "epochs is"),
        ({"cell": "gruu"}, None, "gruu"),
        ({"class_weight": {"Slow": 2}}, None, "class_weight has the keys"),
        ({}, [1, -1, 1], r"sample_weight\[1\] is -1"),
        ({}, [0, 0, 0], "weight of zero"),
    ],
)
def test_a_bad_setting_is_refused_and_the_estimator_stays_unfitted(options, weight, message):
    model = SequenceClassifier(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(*waves(3), sample_weight=weight)
    assert not hasattr(model, "classes_")
