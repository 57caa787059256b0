"""Forecasts of many steps, their intervals, and outside inputs."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter

from cola_learn import Forecaster
from tests.learn.forecast_streams import forecasts, wave
from tests.support import data_folder

HORIZONS = np.array([1, 24, 48])


def rolling(y, start, X=None, known=False, level=0.9, stride=7):
    """The origins' truths, forecasts, lows and highs, each [origins, 3]."""
    part = (lambda *_: None) if X is None else (lambda first, end: X[first:end])
    model, rows = Forecaster(random_state=0).fit(y[:start], part(0, start)), []
    for t in range(start, len(y) - 48, stride):
        future = part(t, t + 48) if known else None
        rows.append([y[t : t + 48], model.predict(48, future), *model.predict_interval(48, future, level=level)])
        model.update(y[t : t + stride], part(t, t + stride))
    return np.array(rows)[..., HORIZONS - 1].swapaxes(0, 1)


def coverage(truth, _, low, high):
    return ((low <= truth) & (truth <= high)).mean(axis=0)


def test_beats_last_week_on_taxi_rides_and_forecasts_no_negative_passengers():
    y = pd.read_csv(data_folder("streams") / "nyc_taxi.csv.gz")["value"].to_numpy(float)
    start = int(0.7 * len(y))
    truth, predicted, low, high = rolling(y, start, stride=5)
    last_week = y[np.arange(start, len(y) - 48, 5)[:, None] + HORIZONS - 1 - 336]
    assert (np.abs(predicted - truth).mean(axis=0) < 0.8 * np.abs(last_week - truth).mean(axis=0)).all()
    assert low.min() >= 0
    np.testing.assert_allclose(coverage(truth, predicted, low, high), 0.9, atol=0.03)


@pytest.mark.parametrize(
    ("poles", "level"), [([1, -0.9], 0.9), ([1, -1], 0.9), ([1], 0.75)], ids=["reverting", "walk", "white"]
)
def test_intervals_cover_their_level_under_heavy_tails(poles, level):
    y = lfilter([1], poles, np.random.default_rng(0).standard_t(4, 12_000))
    np.testing.assert_allclose(coverage(*rolling(y, 4000, level=level)), level, atol=0.03)


def test_intervals_nest_around_the_forecast_and_widen_as_a_random_walks_do():
    y = np.random.default_rng(0).standard_normal((8000, 2)).cumsum(axis=0)
    model = Forecaster(random_state=0).fit(y)
    before = pickle.dumps(model)
    lows, highs = np.swapaxes([model.predict_interval(200, level=level) for level in (0.1, 0.9, 0.9999)], 0, 1)
    assert (np.diff([*lows[::-1], model.predict(200), *highs], axis=0) > 0).all()
    steps = np.array([1, 10, 50, 200])
    np.testing.assert_allclose((highs - lows)[1, steps - 1] / np.sqrt(steps)[:, None], 2 * 1.645, rtol=0.4)
    assert pickle.dumps(model) == before


def test_a_trend_goes_on_through_zero():
    y = 150 - 0.1 * np.arange(1400) + wave(1400)
    assert Forecaster(random_state=0).fit(y).predict(200)[-1] < -5


@pytest.mark.parametrize("day", [24, 288, pytest.param(1440, marks=pytest.mark.full)])
@pytest.mark.parametrize("days_seen", [27, 28])
def test_a_load_that_is_zero_at_weekends_comes_back_next_week(day, days_seen):
    t = np.arange((days_seen + 7) * day)
    clean = np.where(t // day % 7 < 5, 60 - 40 * np.cos(2 * np.pi * t / day), 0)
    y = clean * (1 + 0.03 * np.random.default_rng(0).standard_normal(len(t)))
    week = Forecaster(random_state=0).fit(y[: days_seen * day]).predict(7 * day)
    assert week.min() >= 0 and np.abs(week - clean[days_seen * day :]).mean() < 2


@pytest.mark.parametrize("period", [24, 168, 2016])
def test_a_peak_of_one_step_in_each_season_is_learnt(period):
    t = np.arange(13 * period)
    y = 50 * (t % period == 5) + np.random.default_rng(0).standard_normal(len(t))
    model = Forecaster(random_state=0).fit(y[: 12 * period])
    assert model.predict(period)[5] == pytest.approx(50, abs=5)
    np.testing.assert_allclose(model.update(y[-period:])[5:7], [50, 0], atol=5)


def linear(steps, inputs=3, seed=0):
    rng = np.random.default_rng(seed)
    X = 1000 + 50 * rng.standard_normal((steps, inputs))
    noise = 5 * rng.standard_normal(steps)
    return np.roll(X @ rng.standard_normal(inputs), 1) + noise, X, noise


@pytest.mark.parametrize("inputs", [1, 10])
def test_outside_inputs_near_least_squares_within_200_rows(inputs):
    y, X, noise = linear(400, inputs)
    assert np.std((y - forecasts(y, X))[200:]) < 1.08 * np.std(noise[200:])


def test_predict_takes_the_outside_inputs_future_and_the_intervals_know_whether_it_has():
    y, X, noise = linear(6000)
    known, blind = rolling(y, 2000, X, known=True), rolling(y, 2000, X)
    assert np.std(known[0] - known[1]) < 1.1 * np.std(noise)
    assert np.std((blind[0] - blind[1])[:, 1:]) < 1.1 * np.std(y)
    np.testing.assert_allclose([coverage(*known), coverage(*blind)], 0.9, atol=0.03)
    model = Forecaster(random_state=0).fit(y[:-1], X[:-1])
    assert model.predict(1)[0] == model.update(y[-1], X[-1])


@pytest.mark.parametrize("share", [0.02, 0.002])
def test_a_rare_flag_is_learnt_whole(share):
    flag = np.random.default_rng(1).random(8000) < share
    y = 5 * wave(8000, 24) + 50 * np.roll(flag, 1)
    errors = np.abs(y - forecasts(y, flag))[4000:]
    assert errors[np.roll(flag, 1)[4000:]].mean() < 1 and errors.mean() < 0.3


@pytest.mark.parametrize("at", [0, 150, np.random.default_rng(0).choice(1000, 10)])
@pytest.mark.parametrize("column", ["y", "X"])
def test_glitches_and_gaps_leave_the_outside_inputs_effect_whole(column, at):
    clean, X, noise = linear(1000)
    y = clean.copy()
    (y if column == "y" else X[:, 0])[at] = -9999e3
    y[20:30] = X[40:45] = np.nan
    errors = np.abs(clean - forecasts(y, X))[300:]
    assert np.median(errors) < 1.15 * np.median(np.abs(noise[300:])) and errors.max() < 5 * np.std(clean)
