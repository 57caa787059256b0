import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.utils.estimator_checks import check_estimator

import cola_kernels as ck
from cola_learn import SLPClassifier
from cola_learn.slp.data import Data, Samples, load
from cola_learn.slp.figures import FIGURES
from cola_learn.slp.runs import Run
from tests.learn import event_files
from tests.support import data_folder

ENGINES = ["spiking", "rate", "gradient"]
NAMES = np.array(["zero", "=one", "zwei", "très", *"456789"])


def small_digits():
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return X[order] / 16, NAMES[y[order]]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_classifier_learns_labels_of_any_type(engine):
    X, y = small_digits()
    model = SLPClassifier(100, engine=engine, epochs=10, random_state=0).fit(X[300:], y[300:])
    assert model.score(X[:300], y[:300]) > 0.9
    probabilities = pickle.loads(pickle.dumps(model)).predict_proba(X[:300])
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(model.classes_[probabilities.argmax(1)], model.predict(X[:300]))


def test_the_classifier_learns_in_parts_from_a_table():
    X, y = small_digits()
    X, model = pd.DataFrame(X).add_prefix("pixel"), SLPClassifier(100, random_state=0)
    for first in list(range(300, len(y), 7)) * 3:
        model.partial_fit(X[first : first + 7], y[first : first + 7], classes=NAMES)
    assert model.score(X[:300], y[:300]) > 0.8


@pytest.mark.parametrize(
    "change",
    [lambda X: X / 16, lambda X: 255 * X - 1000, lambda X: X * np.logspace(-4, 4, 64)],
    ids=["dim", "offset", "mixed"],
)
def test_the_classifier_learns_at_any_scale_and_after_a_glitch(change):
    X, y = small_digits()
    X = change(X)
    X[300] = -9999
    assert SLPClassifier(100, epochs=10, random_state=0).fit(X[300:], y[300:]).score(X[:300], y[:300]) > 0.9


def test_a_value_beyond_the_training_range_is_clipped():
    X, y = small_digits()
    model = SLPClassifier(20, epochs=1).fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(np.where(X == 1, 1.07, X)), model.predict_proba(X))


def test_a_missing_value_is_refused_and_changes_nothing():
    X, y = small_digits()
    model = SLPClassifier(20, epochs=1).partial_fit(X[:50], y[:50], classes=NAMES)
    before = model.predict_proba(X[:5])
    for call in (model.fit, model.partial_fit, model.score):
        with pytest.raises(ValueError, match="contains NaN"):
            call(np.ma.masked_equal(X, 1), y)
    with pytest.raises(ValueError, match="y has masked values"):
        model.partial_fit(X, np.ma.masked_equal(y, "zero"))
    np.testing.assert_array_equal(model.predict_proba(X[:5]), before)


def test_a_changed_setting_takes_effect_or_is_refused():
    X, y = small_digits()
    model = SLPClassifier(20, epochs=1).fit(X, y)
    before = model.predict_proba(X[:5])
    model.set_params(lr=0, options={"batch_size": 7}).partial_fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(X[:5]), before)
    assert model.net_.batch_size == 7
    with pytest.raises(ValueError, match="hidden_size changed after the net was built"):
        model.set_params(hidden_size=30).partial_fit(X, y)


def test_calls_from_several_threads_all_count():
    (X, y), model = small_digits(), SLPClassifier(20)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.partial_fit(X, y), range(8)))
    assert model.net_.seen == 8 * len(X)


def test_a_saved_classifier_goes_on_as_it_would_have(tmp_path):
    X, y = small_digits()
    X = pd.DataFrame(X).add_prefix("pixel")
    model = SLPClassifier(20, options={"leak": 0.7}).partial_fit(X[:99], y[:99])
    ck.save(model, tmp_path / "model")
    assert b"slp.classifier" not in pickle.dumps(model) and b"slp.options" not in pickle.dumps(model)
    copies = ck.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    expected = model.partial_fit(X, y).predict_proba(X)
    for each in copies:
        np.testing.assert_array_equal(each.partial_fit(X, y).predict_proba(X.iloc[:, ::-1]), expected)


def test_a_classifier_that_the_first_release_pickled_gives_its_old_answers():
    model, X, y, expected = pickle.loads(Path(__file__).with_name("slp-classifier-1.pickle").read_bytes())
    np.testing.assert_allclose(model.predict_proba(X), expected, rtol=1e-4)
    assert model.partial_fit(X, y).net_.seen == 3 * len(X)


@pytest.mark.filterwarnings("ignore")
def test_the_classifier_passes_scikit_learns_own_checks():
    check_estimator(SLPClassifier(32, engine="rate", epochs=60))


@pytest.mark.parametrize(
    "options",
    [
        ["--engine", "spiking", "--form", "gain", "--refractory", 1, "--density", 0.8],
        ["--engine", "rate", "--form", "none", "--stdp", "symmetric", "--lr", 0.3, "--lr", 0.1],
        ["--engine", "gradient", "--form", "copy", "--strength", 0.001, "--layers", 2, "--epochs", 30],
    ],
    ids=lambda options: options[1],
)
def test_the_command_trains_and_its_model_scores_the_same_later(command, digits, tmp_path, options):
    model = tmp_path / "model.safetensors"
    result = command.result("train", "slp-mnist", "--data", digits, "--hidden", 64, "--save", model, *options)
    assert result["score"] > 0.9 and result["engine"] == options[1]
    assert command.result("evaluate", model, "--data", digits)["score"] == result["score"]


def test_one_command_draws_every_figure(command, digits, tmp_path):
    folder = tmp_path / "new" / "figures"
    result = command.result("train", "slp-mnist", "--data", digits, "--hidden", 32, "--validate", "--figures", folder)
    assert {path.stem for path in folder.iterdir() if path.stat().st_size > 10_000} == set(FIGURES)
    assert result["split"] == "validation" and result["without_slp"]["hidden_rate"] != result["hidden_rate"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--dataset", "shd"], "dataset is 'shd'"),
        (["--form", "spread"], "form is 'spread'"),
        (["--layers", 2], "only the gradient engine"),
        (["--strength", -1], "none negative"),
        (["--dataset", "n-mnist"], "n-mnist"),
    ],
)
def test_a_bad_option_is_one_plain_line(command, digits, options, message):
    assert message in command.error("train", "slp-mnist", "--data", digits, *options)


@pytest.mark.parametrize(
    ("name", "write", "side"), [("n-mnist", event_files.n_mnist, 34), ("dvs-gesture", event_files.ibm_gesture, 32)]
)
def test_it_learns_from_event_counts(command, tmp_path, name, write, side):
    write(tmp_path, [(sample < 20, sample % 2) for sample in range(26)])
    data = load(name, tmp_path, False)
    assert data.train.inputs.shape == (20, side**2) and (data.train.inputs.max(1) == 1).all()
    assert command.result("train", "slp-mnist", "--dataset", name, "--data", tmp_path, "--epochs", 30)["score"] == 1


def test_shifted_images_keep_their_shape_and_move_within_reach():
    images = np.zeros((200, 5, 7), np.float32)
    images[:, 2, 3] = 1
    shifted = Data(Samples(images.reshape(200, -1), None), None, (5, 7), 2).shifter(1)(None, np.random.default_rng(0))
    places = {tuple(place) for place in np.argwhere(shifted.reshape(images.shape))[:, 1:]}
    assert places == {(row, column) for row in (1, 2, 3) for column in (2, 3, 4)} and shifted.sum() == 200


def test_the_measures_match_a_case_worked_out_by_hand():
    net = ck.slp.Network((2, 2, 2), steps=10)
    net.weights[0].copy_(torch.tensor([[1.0, 0], [0, 0]]))  # neuron 0 fires at every step, and neuron 1 never
    net.weights[1].copy_(torch.tensor([[0.0, 1], [0, 0]]))
    samples = Samples(np.float32([[1, 0]] * 4), np.array([1, 1, 1, 0]))
    run = Run(net, Data(samples, samples, (1, 2), 2), correct=[np.arange(3000) >= 500])
    assert run.confusion().tolist() == [[0, 1], [0, 3]]
    per_sample = (2 * 0.5 * 2 + 2 * 0.5 * 2) * 0.9 * 10
    assert run.measures() == pytest.approx(
        {
            "hidden_rate": 0.5,
            "incoming_weight_spread": 1,
            "outgoing_weight_spread": 1,
            "confusion_evenness": 0,
            "samples_to_90_percent": 1400,
            "picojoules_per_sample": per_sample,
            "conventional_picojoules_per_sample": 8 * 4.6,
            "picojoules_to_90_percent": 1400 * per_sample,
        }
    )


@pytest.mark.parametrize("engine", ["spiking", *(pytest.param(name, marks=pytest.mark.full) for name in ENGINES[1:])])
def test_one_epoch_of_mnist_reaches_95_percent(command, engine):
    result = command.result("train", "slp-mnist", "--data", data_folder("mnist"), "--engine", engine, "--epochs", 1)
    assert result["score"] > 0.95
