"""A fitted estimator in files, threads and forked processes, and after set_params."""

import multiprocessing
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cola_kernels as ck
from cola_learn import SequenceClassifier, SequenceRegressor
from tests.learn.waves import NAMES, small, waves

RELEASED = Path(__file__).parents[1] / "checkpoints" / "format-1" / "classifier.pickle"
X, Y = waves(30)
VALUES = X[:, 0, 0]
MODELS = {
    "resonators": lambda: (SequenceClassifier(class_weight={"slow": 2}, random_state=0).fit(X, Y), Y),
    "waiting": lambda: (SequenceClassifier(random_state=np.random.RandomState(0)).partial_fit(X, pd.Series(Y)), Y),
    "trained": lambda: (small(cell=ck.cells.LIF(threshold=0.5)).fit(X, Y), Y),
    "regressor": lambda: (SequenceRegressor(random_state=0).fit(X, VALUES), VALUES),
    "trained regressor": lambda: (SequenceRegressor(8, epochs=2, random_state=0).fit(X, VALUES), VALUES),
}


def outputs(model):
    return getattr(model, "predict_proba", model.predict)(waves(9, seed=1)[0])


@pytest.mark.parametrize("fitted", MODELS.values(), ids=MODELS)
def test_a_saved_or_pickled_estimator_goes_on_as_the_original_does(fitted, tmp_path):
    model, y = fitted()
    ck.save(model, tmp_path / "model")
    twins = ck.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    before, after = outputs(model), outputs(model.partial_fit(2 * X, y))
    assert not np.array_equal(before, after)
    for twin in twins:
        np.testing.assert_array_equal(outputs(twin), before)
        np.testing.assert_array_equal(outputs(twin.partial_fit(2 * X, y)), after)


@pytest.mark.parametrize("name", ["resonators", "trained regressor"])
def test_a_pickle_names_only_public_classes(name):
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(MODELS[name]()[0])) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("cola_")} <= {"cola_learn", "cola_kernels"}


@pytest.mark.parametrize("cell", ["tanh", "radlif"])
def test_a_released_pickle_gives_its_old_outputs_and_goes_on_learning(cell, tmp_path):
    saved = pickle.loads(RELEASED.read_bytes())
    model, probabilities = saved[cell]
    ck.save(model, tmp_path / "model")
    for each in (model, ck.load(tmp_path / "model")):
        np.testing.assert_allclose(each.predict_proba(saved["X"]), probabilities, atol=1e-5)
    assert saved["unfitted"].get_params()["hidden_size"] == 7

    def batch(seed):
        inputs, labels = waves(60, seed, steps=20)
        frames = [pd.DataFrame({"b": each[:, 1], "a": 5 * each[:, 0] + 100}) for each in inputs[labels != NAMES[2]]]
        return frames, np.where(labels[labels != NAMES[2]] == "slow", "slow", "fast")

    def loss():
        frames, labels = batch(0)
        return -np.log(model.predict_proba(frames)[model.classes_ == labels[:, None]]).mean()

    before = loss()
    for seed in range(1, 30):
        model.partial_fit(*batch(seed))
    assert loss() < 0.97 * before


def test_a_changed_setting_takes_effect_or_is_refused():
    model = small().fit(X, Y)
    weights = model.net_.readout.clone()
    assert model.set_params(lr=0, mu_max=0.5).partial_fit(X, Y).net_.mu_max == 0.5
    assert model.net_.lr == 0
    np.testing.assert_allclose(model.net_.readout, weights, atol=0.05)
    with pytest.raises(ValueError, match="window changed after the model was built"):
        model.set_params(window=5).partial_fit(X, Y)
    with pytest.raises(ValueError, match="lr changed after the model was built"):
        SequenceClassifier().fit(X, Y).set_params(lr=0.1).partial_fit(X, Y)


def test_each_threads_call_counts():
    model, alone = (SequenceClassifier(random_state=0).fit(X, Y) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.partial_fit(X, Y).predict(X), range(4)))
    for _ in range(4):
        alone.partial_fit(X, Y)
    np.testing.assert_array_equal(outputs(model), outputs(alone))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_fit_and_predict():
    with ck.cpu.forced(threads=2):
        model = SequenceClassifier().fit(X, Y)
    child = multiprocessing.get_context("fork").Process(target=lambda: model.partial_fit(X, Y).predict(X), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
