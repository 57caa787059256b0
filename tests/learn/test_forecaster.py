import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from cola_learn import Forecaster
from tests.learn.forecast_streams import NOISE, forecasts, messy, skill, wave


@pytest.mark.parametrize("lags", [54, 0])
def test_learns_a_noisy_wave_on_a_trend_with_and_without_the_autoregressions(lags):
    y = wave(3000) + 0.05 * np.arange(3000)
    assert skill(y, forecasts(y, lags=lags)) < 0.4


def test_comes_close_to_the_best_possible_forecast_of_an_autoregression():
    noise, y = np.random.default_rng(0).standard_normal(1000), np.zeros(1000)
    for t in range(2, 1000):
        y[t] = 1.2 * y[t - 1] - 0.7 * y[t - 2] + noise[t]
    assert np.std((y - forecasts(y))[200:]) < 1.03 * np.std(noise[200:])


def test_the_net_learns_a_chaotic_map():
    y = np.full(4000, 0.1)
    for t in range(2, len(y)):
        y[t] = 1 - 1.4 * y[t - 1] ** 2 + 0.3 * y[t - 2]
    assert skill(y, forecasts(y, lags=0)) < 0.1


def test_loses_next_to_nothing_on_a_random_walk():
    y = np.random.default_rng(0).standard_normal(3000).cumsum()
    assert skill(y, forecasts(y), 2900) < 1.02


def test_a_forecast_does_not_depend_on_its_own_sample_or_later_ones():
    y, X = messy(), wave(3000, 7)
    whole = forecasts(y, X)
    for t in (3, 200, 500, 1500):
        other_y, other_X = y.copy(), X.copy()
        other_y[t:] = other_X[t:] = -77
        np.testing.assert_array_equal(forecasts(other_y, other_X)[: t + 1], whole[: t + 1])


def test_blocks_single_samples_and_a_pickled_copy_give_the_same_forecasts():
    y, model = messy(9000), Forecaster(random_state=0)
    parts = [[model.update(value) for value in y[:900]], model.update(y[:0]), model.update(y[900:901])]
    parts.append(pickle.loads(pickle.dumps(model)).update(y[901:]))
    np.testing.assert_array_equal(np.concatenate(parts), forecasts(y))


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e15, 0), (1, 1e9)])
def test_units_do_not_matter(scale, offset):
    y = wave(500)
    np.testing.assert_allclose((forecasts(y * scale + offset)[1:] - offset) / scale, forecasts(y)[1:], atol=1e-3)


def test_every_container_of_the_same_numbers_gives_the_same_forecasts():
    y = np.round(100 + 50 * wave(200))
    expected = forecasts(y)
    locked = np.repeat(y, 2)[::2]
    locked.flags.writeable = False
    for form in (y.astype(np.uint8), y.astype(np.float16), y.astype(">f8"), locked, list(y), torch.tensor(y)):
        np.testing.assert_array_equal(forecasts(form), expected)
    y[50] = np.nan
    masked = np.ma.array(np.nan_to_num(y, nan=-9999), mask=np.isnan(y))
    lists = [[*y[:50], gap, *y[51:]] for gap in (None, pd.NA, np.ma.masked)]
    for form in (pd.Series(y).astype("Int64"), masked, list(masked[:, None]), *lists):
        np.testing.assert_array_equal(forecasts(form).ravel(), forecasts(y))
    model = Forecaster(random_state=0)
    np.testing.assert_array_equal([model.update(value) for value in masked], forecasts(y))


def test_channels_keep_their_own_scales_and_a_constant_or_empty_one_does_no_harm():
    y = np.column_stack([1e6 * wave(2000), 1e-3 * wave(2000, 9), np.full(2000, 7), np.full(2000, np.nan)])
    predicted = forecasts(y)
    assert max(skill(y[:, channel], predicted[:, channel]) for channel in (0, 1)) < 0.4
    assert (predicted[1:, 2] == 7).all() and (predicted[:, 3] == 0).all()
    np.testing.assert_allclose(Forecaster(random_state=0).fit(y[:-1]).update(y[-1]), predicted[-1], rtol=1e-4)


def test_predict_continues_a_wave_and_changes_nothing():
    y = wave(2040)
    model = Forecaster(random_state=0).fit(y[:2000])
    ahead = model.predict(40)
    assert np.std(ahead - y[2000:]) < 3 * NOISE
    assert np.abs(model.predict(2000)).max() < 10
    np.testing.assert_allclose(model.update(y[2000:]), forecasts(y)[2000:], atol=1e-4)
    assert ahead[0] == pytest.approx(forecasts(y)[2000], abs=1e-4)
    assert Forecaster().fit(np.ones((5, 1))).predict(3).shape == (3, 1)


@pytest.mark.parametrize("gaps", [slice(None, None, 2), np.random.default_rng(0).random(3000) < 0.3, slice(500, 2400)])
def test_learns_through_gaps(gaps):
    y = wave(3000)
    seen = y.copy()
    seen[gaps] = np.nan
    assert skill(y, forecasts(seen)) < 0.6


def test_survives_a_sensor_stuck_for_100_000_steps():
    y, model = wave(3000), Forecaster(random_state=0)
    model.update(y)
    assert (model.update(np.full(100_000, y[-1]))[40:] == y[-1]).all()
    assert skill(y[:200], model.update(y[:200]), 140) < 0.4


@pytest.mark.parametrize("glitch", [1e6, -9999])
@pytest.mark.parametrize("at", [0, 1, 5, 9, 47, 3000])
def test_a_glitch_is_harmless_wherever_it_falls(at, glitch):
    clean = 3 + wave(at + 240)
    y = np.where(np.arange(len(clean)) == at, glitch, clean)
    model, other = Forecaster(random_state=0), Forecaster(random_state=0)
    assert skill(y[:-40], model.update(y[:-40]), 150) < 1.2 * skill(clean[:-40], other.update(clean[:-40]), 150)
    assert np.abs(model.predict(40) - clean[-40:]).mean() < 3 * NOISE


def test_glitches_that_keep_coming_are_harmless():
    clean = 3 + wave(5048)
    y = clean.copy()
    y[3 * np.random.default_rng(1).choice(1600, 50)] = -9999
    model = Forecaster(random_state=0)
    assert np.abs(model.update(y[:5000]) - clean[:5000])[1000:].mean() < 1.5 * NOISE
    low, high = model.predict_interval(48)
    assert np.abs(model.predict(48) - clean[5000:]).mean() < 1.5 * NOISE and (high - low).max() < 8 * NOISE


def test_a_glitch_is_not_forecast_to_last_but_a_step_is():
    y = wave(1000)
    y[500], y[700:] = -9999, y[700:] + 500
    error = np.abs(y - forecasts(y))
    assert error[501:700].max() < 0.5 and error[702:].max() < 2


def test_learns_that_large_moves_go_on():
    y = 0.1 * wave(3000) + np.convolve(np.arange(3000) % 400 > 380, [8, 8, 4, 2])[:3000]
    assert skill(y, forecasts(y), 2000) < 0.8


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_recovers_from_a_thousandfold_change_of_scale(factor):
    y = wave(9000) * np.where(np.arange(9000) < 6000, 1, factor)
    assert skill(y, forecasts(y)) < 0.4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(12, 120))])
def test_any_patchwork_of_extremes_gives_finite_forecasts(seed):
    rng = np.random.default_rng(seed)

    def patch():
        steps = rng.choice([1, 7, 60, 400])
        shapes = [
            wave(steps),
            np.ones(steps),
            np.full(steps, np.nan),
            np.arange(steps) / steps,
            rng.random(steps) < 0.02,
        ]
        values = shapes[rng.integers(5)] * rng.choice([0, 1e-300, 1e-30, 1, 1, -1, 1e6, 1e99])
        return np.where(rng.random(steps) < rng.choice([0, 0, 0.5, 0.95]), np.nan, values)

    samples = np.column_stack([np.resize(np.concatenate([patch() for _ in range(9)]), 1500) for _ in range(4)])
    model = Forecaster(16, lags=rng.choice([0, 9]), random_state=0)
    for part in np.split(samples, 5):
        assert np.isfinite(model.update(part[:, :2], part[:, 2:] if seed % 2 else None)).all()
        assert np.isfinite(model.predict_interval(300)).all()


def test_follows_a_drifting_period():
    y = np.sin(np.cumsum(np.linspace(0.2, 1.2, 20_000))) + NOISE * np.random.default_rng(0).standard_normal(20_000)
    assert skill(y, forecasts(y)) < 0.2


@pytest.mark.parametrize("clean", [np.arange(300_000.0), np.sin(np.arange(300_000) / 3)], ids=["ramp", "sine"])
def test_a_long_stream_without_noise_stays_exact_in_constant_memory(clean):
    model = Forecaster(8, random_state=0).fit(clean[:10])
    size = len(pickle.dumps(model))
    assert skill(clean[10:], model.update(clean[10:]), 200_000) < 0.01
    assert len(pickle.dumps(model)) == pytest.approx(size, abs=100)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.0] * 9000 + [np.inf],), r"y\[9000\] is inf"),
        ((np.zeros((4, 2)),), r"expected \[T, 1\]"),
        ((["a"],), "real numbers"),
        ((pd.Series(pd.date_range("2020", periods=3)),), "real numbers"),
        (([1, 2], [3, 4]), r"X has shape \[2\], expected \[T, 0\]"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, message):
    model = Forecaster(random_state=0).fit(wave(50))
    before = model.predict(3)
    with pytest.raises(ValueError, match=message):
        model.update(*arguments)
    np.testing.assert_array_equal(model.predict(3), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Forecaster().fit(np.zeros((1, 100_000))), "100000 channels, and the limit is 4096"),
        (lambda: Forecaster().fit([1.0], np.zeros((1, 100_000))), "100001 channels"),
        (lambda: Forecaster(10**6).fit([1.0]), "hidden_size is 1000000, expected 1 to 2048"),
        (lambda: Forecaster(lags=10**6).fit([1.0]), "lags is 1000000"),
        (lambda: Forecaster(lr=np.nan).fit([1.0]), "lr is nan"),
        (lambda: Forecaster().fit([1.0]).predict(10**9), "horizon is 1000000000, expected 1 to"),
        (lambda: Forecaster().fit([1.0]).predict_interval(3, level=90), "level is 90"),
        (lambda: Forecaster().fit([1.0]).update(np.inf), "is inf"),
    ],
)
def test_absurd_sizes_and_settings_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("setting", [{"lags": 168}, {"hidden_size": 9}, {"random_state": 1}])
def test_a_setting_that_needs_a_fresh_start_raises_until_fit(setting):
    model = Forecaster(random_state=0).fit(wave(50)).set_params(**setting)
    for call in (model.update, model.partial_fit, model.predict, model.predict_interval):
        with pytest.raises(ValueError, match="call fit"):
            call(1)
    np.testing.assert_array_equal(model.fit(wave(50)).predict(3), clone(model).fit(wave(50)).predict(3))


def test_a_new_lr_takes_effect_at_once():
    y = wave(1000)
    model = Forecaster(lags=0, lr=0, random_state=0)
    assert skill(y[:500], model.update(y[:500]), 300) == pytest.approx(1)
    assert skill(y[500:], model.set_params(lr=0.08).update(y[500:]), 300) < 0.4


def test_calls_from_several_threads_all_count():
    block, shared = wave(100), Forecaster(random_state=0)

    def work(_):
        shared.update(block)
        shared.predict_interval(5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
    np.testing.assert_array_equal(shared.predict(9), Forecaster(random_state=0).fit(np.tile(block, 40)).predict(9))


def test_a_forked_child_goes_on():
    model = Forecaster(random_state=0).fit(wave(500), wave(500, 7))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: model.partial_fit(wave(500), wave(500, 7)).predict_interval(99), daemon=True
    )
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_follows_scikit_learns_conventions():
    model, y = Forecaster(8, lags=3, random_state=1), wave(100)
    with pytest.raises(NotFittedError):
        model.predict()
    generator = torch.get_rng_state()
    first = model.fit(y).predict(2)
    assert torch.equal(torch.get_rng_state(), generator)
    np.testing.assert_array_equal(model.fit(y).predict(2), first)
    np.testing.assert_array_equal(clone(model).partial_fit(y).predict(2), first)
    assert clone(model).set_params(random_state=2).fit(y).predict() != first[0]


def test_the_package_and_the_command_load_without_scikit_learn():
    program = "import sys; sys.modules['sklearn'] = None; import cola_learn.cli; from cola_learn import Forecaster"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "cola_learn.Forecaster needs scikit-learn: pip install 'cola-kernels[learn]'" in error
