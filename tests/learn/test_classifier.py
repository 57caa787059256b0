"""SequenceClassifier and SequenceRegressor: what they learn."""

import pickle
import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import cola_kernels as ck
from cola_learn import ResonatorNet, SequenceClassifier, SequenceRegressor
from cola_learn.estimators import defaults, resonator_net, resonators
from tests.learn.waves import NAMES, overlapping, small, ucr, waves


def test_the_defaults_learn_real_digits():
    X, y = load_digits().images, load_digits().target
    assert SequenceClassifier(random_state=0).fit(X[::3], y[::3]).score(X[1::3], y[1::3]) > 0.93


def test_a_trained_net_learns_long_sequences():
    (X, y), (unseen, labels) = waves(150, steps=1000), waves(60, seed=1, steps=1000)
    assert SequenceClassifier(32, epochs=60, random_state=0).fit(X, y).score(unseen, labels) > 0.9


@pytest.mark.parametrize(("name", "least"), [("Adiac", 0.8), ("Car", 0.88), ("ToeSegmentation1", 0.92)])
def test_the_defaults_are_accurate_and_calibrated_on_real_series(name, least):
    X, y, unseen, labels = ucr(name)
    model = SequenceClassifier(random_state=0).fit(X, y)
    accuracy = model.score(unseen, labels)
    assert accuracy > least
    assert abs(model.predict_proba(unseen).max(1).mean() - accuracy) < 0.06


def test_the_model_is_chosen_by_the_data_and_the_arguments():
    X, y = waves(12)
    assert isinstance(SequenceClassifier().fit(X, y).net_, ResonatorNet)
    assert SequenceClassifier(epochs=1).fit(X, y).net_.cell == "tanh"
    assert isinstance(SequenceClassifier(cell="rlif", epochs=1).fit(X, y).net_, ck.OnlineRNN)
    with pytest.raises(ValueError, match="lr would have no effect on the resonators"):
        SequenceClassifier(cell="resonators", lr=0.1).fit(X, y)


def test_very_many_sequences_get_one_pass_of_a_gated_net():
    X = np.random.default_rng(0).integers(100, size=(800_000, 4), dtype=np.int8)
    y = X[:, 1] > X[:, 2]
    model = SequenceClassifier(8, random_state=0).fit(X, y)
    assert (model.cell_, model.n_updates_) == (defaults.GATED, 800_000 * 4 / 32)
    assert model.score(X[:5000], y[:5000]) > 0.95


def test_a_spiking_cell_learns():
    assert small(cell="radlif", hidden_size=64, epochs=20).fit(*waves(150)).score(*waves(90, seed=1)) > 0.9


def test_one_example_of_each_class_is_enough():
    assert SequenceClassifier(random_state=0).fit(*waves(3)).score(*waves(90, seed=1)) > 0.9


@pytest.mark.parametrize("options", [{}, {"hidden_size": 64, "epochs": 30}], ids=["resonators", "trained"])
def test_confidence_follows_accuracy_where_classes_overlap(options):
    unseen, labels = overlapping(2000, seed=1)
    model = SequenceClassifier(random_state=0, **options).fit(*overlapping(1000))
    assert abs(model.predict_proba(unseen).max(1).mean() - model.score(unseen, labels)) < 0.05


@pytest.mark.parametrize("options", [{}, {"hidden_size": 16, "epochs": 5}], ids=["resonators", "trained"])
def test_weights_raise_a_rare_classs_recall(options):
    (X, y), (unseen, labels) = overlapping(400, share=0.1), overlapping(1000, seed=1, share=1)

    def recall(class_weight=None, sample_weight=None):
        model = SequenceClassifier(class_weight=class_weight, random_state=0, **options)
        return model.fit(X, y, sample_weight).score(unseen, labels)

    assert recall("balanced") > recall() + 0.2
    assert recall({1: 9}) == recall(sample_weight=1 + 8 * y)


def test_a_weight_of_zero_leaves_a_sequence_out():
    X, y = waves(30)
    spoilt = SequenceClassifier(random_state=0).fit(np.vstack([X, 9 * X]), [*y, *y[::-1]], [1] * 30 + [0] * 30)
    np.testing.assert_array_equal(
        spoilt.predict_proba(X), SequenceClassifier(random_state=0).fit(X, y).predict_proba(X)
    )


@pytest.mark.parametrize("rows", [1024, 128], ids=["kept", "summed"])
def test_one_pass_of_partial_fit_learns_from_sorted_labels(monkeypatch, rows):
    monkeypatch.setattr(resonator_net, "ROWS_IN_STREAM", rows)
    X, y = load_digits().images, load_digits().target
    model = SequenceClassifier(random_state=0)
    for batch in np.array_split(3 * np.argsort(y[::3]), 30):
        model.partial_fit(X[batch], y[batch], classes=range(10))
    assert model.score(X[1::3], y[1::3]) > 0.93


def test_a_channel_that_wakes_up_late_in_a_stream_is_learnt(monkeypatch):
    monkeypatch.setattr(resonator_net, "ROWS_IN_STREAM", 128)
    model = SequenceClassifier(random_state=0).partial_fit(np.zeros((150, 30, 2)), ["slow"] * 150, classes=NAMES)
    assert model.partial_fit(*waves(150)).score(*waves(90, seed=1)) > 0.95


def test_an_endless_stream_takes_constant_memory(monkeypatch):
    monkeypatch.setattr(resonator_net, "ROWS_IN_STREAM", 64)
    model, sizes = SequenceClassifier(random_state=0), []
    tracemalloc.start()
    for seed in range(12):
        model.partial_fit(*waves(99, seed, steps=8))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes[8:]) < 1.02 * max(sizes[2:5])


def test_memory_does_not_grow_with_the_series_length(monkeypatch):
    monkeypatch.setattr(resonators, "CHUNK_VALUES", 2**12)
    peaks = []
    for steps in (1000, 10_000):
        X, y = waves(6, steps=steps)
        tracemalloc.start()
        SequenceClassifier(random_state=0).fit(X, y).predict(X)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0]


def test_a_trained_net_learns_from_a_poor_first_batch_and_goes_on_after_pickling():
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


@pytest.mark.parametrize("options", [{}, {"hidden_size": 32, "epochs": 100}], ids=["resonators", "trained"])
def test_the_regressor_fits_a_vector_in_any_units(options):
    def amplitudes(count, seed):
        size = np.random.default_rng(seed).uniform(1, 3, (count, 1, 2))
        return waves(count, seed)[0] * size, size[:, 0] * [1e-9, 1e3] + [0, 1e8]

    assert SequenceRegressor(random_state=0, **options).fit(*amplitudes(150, 0)).score(*amplitudes(90, 1)) > 0.9


def test_the_regressor_learns_rare_flags_in_one_pass():
    rng = np.random.default_rng(0)
    X = np.stack([rng.standard_normal((300, 100)), rng.random((300, 100)) < 0.02], -1)
    y = X[..., 0].sum(1) + 50 * X[..., 1].sum(1)
    model = SequenceRegressor(random_state=0)
    for batch in np.split(np.arange(200), 5):
        model.partial_fit(X[batch], y[batch])
    assert model.predict(X).shape == (300,)
    assert model.score(X[200:], y[200:]) > 0.98


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    [
        SequenceClassifier(),
        pytest.param(small(epochs=30), marks=pytest.mark.full),
        pytest.param(SequenceRegressor(), marks=pytest.mark.full),
    ],
    ids=str,
)
def test_passes_scikit_learns_own_checks(model):
    width = "n_features_in", "n_features_in_after_fitting", "estimators_partial_fit_n_features", "classifiers_train"
    wording = "complex_data", "dtype_object", "estimators_empty_data_messages", "fit2d_predict1d"
    wording += "estimator_sparse_tag", "estimator_sparse_array", "estimator_sparse_matrix"
    wording += ("sample_weight_equivalence_on_sparse_data",)  # scikit-learn 1.6 runs it on every estimator
    exempt = {f"check_{name}": "a table's width is the number of steps, which may vary" for name in width}
    exempt |= {f"check_{name}": "the input is refused in other words" for name in wording}
    exempt["check_regressors_train"] = exempt["check_classifiers_train"]
    exempt["check_sample_weight_equivalence_on_dense_data"] = "leaving out one copy of a row is not leaving out the row"
    check_estimator(model, expected_failed_checks=exempt)
