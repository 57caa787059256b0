"""Reads y or X as people have them: numbers, arrays, data frames, and single rows with names."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cola_learn.estimators.common import check_range, numbers

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d|$)")


class Table(NamedTuple):
    values: np.ndarray  # [T, width], in the model's order of columns
    shape: tuple[int, ...]  # of the numbers as they were given
    names: list[Any] | None = None  # of the columns as they were given
    times: Any = None  # a pandas index
    order: list[int] | None = None  # the given column of each of the model's, where they differ

    def as_given(self, values: np.ndarray) -> np.ndarray:
        """Values like this table's, in the caller's shape and order of columns."""
        return (values if self.order is None else values[:, np.argsort(self.order)]).reshape(self.shape)


def read(name: str, data: Any, width: int | None, names: list[Any] | None, one_step: bool = False) -> Table:
    """`width` and `names` are those of the first call, if there was one. With `one_step`, a flat array is a row."""
    found, times = None, None
    if not isinstance(data, np.ndarray):
        data, found, times = _unlabelled(name, data, names, one_step)
    values = numbers(name, data)
    is_row = values.ndim < 2 and (one_step or found is not None or values.size == width != 0)
    table = values if values.ndim > 1 else values.reshape(1, -1) if is_row else values.reshape(-1, 1)

    order = None
    if found is not None and names is not None and found != names:
        if len(found) != len(names) or set(found) != set(names) or len(set(names)) < len(names):
            raise ValueError(f"{name} has the columns {found}, expected {names} as before")
        places = {column: place for place, column in enumerate(found)}
        order = [places[column] for column in names]
    if table.ndim > 2 or width not in (None, table.shape[1]):
        expected = "[T] or [T, D]" if width is None else f"[T, {width}] as before"
        raise ValueError(f"{name} has shape {list(values.shape)}, expected {expected}")
    check_range(name, values)
    table = table if order is None else table[:, order]
    return Table(values=table, shape=values.shape, names=found, times=times, order=order)


def _unlabelled(name: str, data: Any, names: list[Any] | None, one_step: bool) -> tuple[Any, list[Any] | None, Any]:
    """The values, the names of their columns, and their times."""
    pandas: Any = sys.modules.get("pandas")  # whoever has its objects has imported it
    if isinstance(data, Mapping):
        return _with_gaps(list(data.values()), pandas), list(data), None
    if pandas and isinstance(data, pandas.DataFrame):
        dated = [place for place, dtype in enumerate(data.dtypes) if _is_dated(dtype, pandas)]
        times = _as_times(data.index, pandas)
        if dated:
            _check_one_time(name, list(data.columns[dated]), times)
            times = _as_times(pandas.Index(data.iloc[:, dated[0]]), pandas)
            data = data.drop(columns=data.columns[dated])
        _check_no_durations(name, data.columns, data.dtypes)
        return data, list(data.columns), times if len(data) else None
    if pandas and isinstance(data, pandas.Series):
        if (times := _as_times(data.index, pandas)) is not None:
            return data, None, times if len(data) else None
        return _row(name, data, pandas) if _is_row(data, names, one_step) else (data, None, None)
    if hasattr(data, "columns"):
        _check_no_durations(name, data.columns, [np.asarray(data[column][:1]).dtype for column in data.columns])
        return data, list(data.columns), None
    return _with_gaps(data, pandas), None, None


def _is_row(series: Any, names: list[Any] | None, one_step: bool) -> bool:
    """Whether a Series' index names columns, and not steps."""
    labelled = series.index.inferred_type == "string"
    if names is not None:
        return len(names) > 1 or (labelled and names[0] in series.index)
    # A frame's column is named by text, and its row by a number or a time.
    return labelled and (one_step or not isinstance(series.name, str | None))


def _row(name: str, row: Any, pandas: Any) -> tuple[Any, list[Any], Any]:
    stamp = pandas.Timestamp | pandas.Period
    times = _as_times(pandas.Index([row.name]), pandas) if isinstance(row.name, stamp) else None
    if row.dtype == object and (dated := [label for label, value in row.items() if isinstance(value, stamp)]):
        _check_one_time(name, dated, times)
        times, row = _as_times(pandas.Index([row[dated[0]]]), pandas), row.drop(dated)
    return row, list(row.index), times


def _is_dated(dtype: Any, pandas: Any) -> bool:
    return dtype.kind == "M" or isinstance(dtype, pandas.PeriodDtype)


def _as_times(index: Any, pandas: Any) -> Any:
    """An index of times or durations, or None."""
    if isinstance(index, pandas.PeriodIndex):
        return index.to_timestamp()
    if isinstance(index, pandas.DatetimeIndex | pandas.TimedeltaIndex):
        return index
    if index.dtype.kind == "M" or index.inferred_type in ("date", "datetime"):
        return pandas.DatetimeIndex(pandas.to_datetime(index, utc=True))
    if index.inferred_type == "string" and len(index) and _ISO_DATE.match(str(index[0])):
        return pandas.to_datetime(index, format="ISO8601", utc=True)
    return None


def _check_one_time(name: str, dated: list[Any], times: Any) -> None:
    if len(dated) + (times is not None) > 1:
        raise ValueError(f"{name} has dates in {dated} and in one more place at least, expected one time for each row")


def _check_no_durations(name: str, columns: Any, dtypes: Any) -> None:
    for column, dtype in zip(columns, dtypes, strict=True):
        if dtype.kind in "mM":
            raise ValueError(
                f"{name}'s column {column!r} holds dates or durations, expected numbers; drop or encode it"
            )


def _with_gaps(data: Any, pandas: Any) -> Any:
    """NumPy drops the masks of a list's items, and cannot read pandas' mark of a gap."""
    if pandas and data is pandas.NA:
        return np.nan
    if isinstance(data, list | tuple) and not set(map(type, data)) <= {float, int, np.float64}:
        return [_with_gaps(item, pandas) for item in data]
    return np.ma.filled(data.astype(float), np.nan) if np.ma.isMaskedArray(data) else data
