import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cola_kernels as ck
from cola_learn import Forecaster
from tests.learn.forecast_streams import messy, wave

RELEASED = Path(__file__).parents[1] / "checkpoints" / "format-1"


def through_a_file(model, path):
    ck.save(model, path / "model")
    return ck.load(path / "model")


def through_a_pickle(model, _):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("copied", [through_a_file, through_a_pickle])
def test_a_copy_goes_on_as_the_model_does(copied, tmp_path):
    y = pd.DataFrame({"a": messy(900), "b": wave(900)}, pd.date_range("2024", periods=900))
    X, model = wave(900, 7), Forecaster(8, random_state=np.random.RandomState(0))
    assert copied(model, tmp_path).hidden_size == 8
    copy = copied(model.fit(y[:500], X[:500]), tmp_path)
    with pytest.raises(ValueError, match="not after"):
        copy.update(y[499:], X[499:])
    np.testing.assert_array_equal(copy.update(y[510:][["b", "a"]], X[510:])[:, ::-1], model.update(y[510:], X[510:]))
    np.testing.assert_array_equal(copy.predict_interval(99), model.predict_interval(99))


def test_a_pickle_names_only_the_public_class():
    pickled = pickle.dumps(Forecaster(8).fit(wave(99)))
    assert [text for _, text, _ in pickletools.genops(pickled) if str(text).startswith("cola_")] == ["cola_learn"]


def test_a_released_pickle_gives_its_old_forecasts_and_goes_on(tmp_path):
    """It had seen 2,000 steps of a driven wave and a chaotic map. The arrays are its forecasts and the next samples."""
    model = through_a_file(pickle.loads((RELEASED / "forecaster.pkl").read_bytes()), tmp_path)
    old = np.load(RELEASED / "forecaster.npz")
    y, X = old["y"], old["X"]
    np.testing.assert_allclose(model.predict(80)[:12], old["held"][:12], atol=1e-4)  # then the map amplifies rounding
    np.testing.assert_allclose(model.predict(12, X[:12]), old["given"], atol=1e-4)
    predicted = model.update(pd.DataFrame(y, columns=["wave", "map"]), X)
    np.testing.assert_allclose(predicted[0], old["next"][0], atol=1e-5)
    for steps in (40, 400):
        assert (np.abs(predicted - y)[:steps].mean(0) < 1.1 * np.abs(old["next"] - y)[:steps].mean(0)).all()
