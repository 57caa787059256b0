"""Named columns and time indexes."""

import copy

import numpy as np
import pandas as pd
import pytest

from cola_learn import Forecaster
from tests.learn.forecast_streams import forecasts, wave

FRAME = pd.DataFrame({"a": wave(100), "b": pd.array([None, *range(99)], "Int64"), "c": 9 + wave(100, 7)})
VALUES = FRAME.to_numpy(float, na_value=np.nan)
HOURS = pd.date_range("2024-03-29", periods=100, freq="h", tz="Europe/Paris")


@pytest.mark.parametrize(
    "form",
    [lambda row: row, lambda row: row.iloc[0], lambda row: row.iloc[0].to_dict()],
    ids=["frame", "series", "dict"],
)
def test_names_decide_going_in_and_coming_out(form):
    model = Forecaster(random_state=0).fit(FRAME[:99])
    assert model.columns_ == ["a", "b", "c"]
    predicted = copy.deepcopy(model).update(form(FRAME[99:][["c", "a", "b"]]))
    np.testing.assert_array_equal(predicted.ravel(), forecasts(VALUES)[99, [2, 0, 1]])
    with pytest.raises(ValueError, match="columns"):
        model.update(form(FRAME[99:].rename(columns={"a": "d"})))


def test_rows_name_the_columns_from_the_first_call():
    model = Forecaster(random_state=0)
    for t, row in FRAME.iterrows():
        model.update(row[["a"]], row[["c", "b"] if t % 2 else ["b", "c"]])
    expected = Forecaster(random_state=0).fit(VALUES[:, :1], VALUES[:, 1:]).predict(3, VALUES[:3, 1:])
    np.testing.assert_array_equal(model.predict(3, FRAME[["c", "b"]][:3]), expected)


def test_a_date_column_becomes_the_index():
    dated = FRAME.assign(when=HOURS).drop(index=[50, 51])
    model = Forecaster(random_state=0)
    predicted = [*model.update(dated[:-1]), model.update(dated.iloc[-1])]
    gappy = np.where(np.isin(np.arange(100), [50, 51])[:, None], np.nan, VALUES)
    np.testing.assert_array_equal(predicted, forecasts(gappy)[dated.index])
    with pytest.raises(ValueError, match="not after"):
        model.update(dated.iloc[-1])
    for wrong in (dated.assign(again=dated["when"]), FRAME.assign(age=HOURS - HOURS[0])):
        with pytest.raises(ValueError, match="dates"):
            Forecaster().fit(wrong)


INDEXES = {
    "hours across daylight saving": HOURS,
    "days across daylight saving": pd.date_range("2024-03-01", periods=100, tz="Europe/Paris"),
    "jitter": HOURS + pd.to_timedelta(np.random.default_rng(0).integers(-200, 200, 100), "s"),
    "months": pd.date_range("2001", periods=100, freq="ME"),
    "quarters": pd.period_range("2001", periods=100, freq="Q"),
    "business days": pd.DatetimeIndex(pd.bdate_range("2024", periods=100).values),
    "dates": pd.Index(pd.date_range("2024", periods=100).date),
    "text": pd.Index(HOURS.astype(str)),
    "durations": pd.to_timedelta(np.arange(100) * 250, "ns"),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_missing_rows_are_gaps(kind):
    y = wave(100)
    y[[20, 21, 22, 60, *range(70, 95)]] = np.nan
    series, model = pd.Series(y, INDEXES[kind]).dropna(), Forecaster(random_state=0)
    parts = [model.update(series.iloc[:57]), *(model.update(series.iloc[t : t + 1]) for t in range(57, len(series)))]
    np.testing.assert_array_equal(np.concatenate(parts), forecasts(y)[~np.isnan(y)])


def test_rows_without_times_move_the_clock_on():
    series, model = pd.Series(wave(100), HOURS), Forecaster(random_state=0)
    model.partial_fit(series[:1]).partial_fit(series.iloc[1]).partial_fit(series[2:50]).partial_fit(
        series.values[50:60]
    )
    with pytest.raises(ValueError, match="already passed"):
        model.update(series[55:])
    np.testing.assert_array_equal(model.update(series[60:]), forecasts(series.values)[60:])


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (HOURS[40:60], "not after"),
        (HOURS[50:70][::-1], "not after"),
        (HOURS[[50, 51, 51]], "row 2, which is not after"),
        (HOURS[50:52] + pd.Timedelta("30min"), "off the stream's steps of 1:00:00"),
        (HOURS[50:51] + pd.DateOffset(years=200), "missing"),
        (pd.DatetimeIndex([HOURS[50], None]), "no time in row 1"),
    ],
)
def test_wrong_times_are_refused_and_change_nothing(times, message):
    series = pd.Series(wave(100), HOURS)
    model = Forecaster(random_state=0).fit(series[:50])
    with pytest.raises(ValueError, match=message):
        model.update(pd.Series(1.0, times))
    np.testing.assert_array_equal(model.update(series[50:]), forecasts(series)[50:])


def test_the_outside_inputs_times_must_agree():
    y, X = pd.Series(wave(100), HOURS), FRAME.set_index(HOURS)
    with pytest.raises(ValueError, match="different times"):
        Forecaster().fit(y[1:], X[:-1])
    model = Forecaster().fit(y[:90], X[:90])
    np.testing.assert_array_equal(model.predict(5, X[90:95]), model.predict(5, VALUES[90:95]))
    for wrong in (X[80:85], X[91:96]):
        with pytest.raises(ValueError, match="time"):
            model.predict(5, wrong)
