"""Places time stamps on the stream's grid of steps."""

from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np

DAY = 86_400 * 10**9  # times are in nanoseconds
TOLERANCE = 0.25  # of a step: allows for jitter, months of different lengths, and daylight saving
MOST_MISSING = 10**6


class Clock(NamedTuple):
    last: int | None = None  # the last stamp
    untimed: int = 0  # the rows that have come since without one
    step: float | None = None
    weekdays: bool = False  # a step is a business day, and `last` leaves the weekends out

    def skipped(self, rows: int) -> Self:
        return self if self.last is None else self._replace(untimed=self.untimed + rows)

    def place(self, name: str, index: Any) -> tuple[np.ndarray, Self]:
        """Each stamp's step, from 0 for the stream's next one, and the clock after them. `index` is pandas'."""
        if index.hasnans:
            raise ValueError(f"{name} has no time in row {np.argmax(index.isna())}; nothing was changed")
        clock = self._replace(weekdays=_is_of_weekdays(index)) if self.last is None else self
        ticks, tick = (_business_days(index), DAY) if clock.weekdays else _ticks(index)
        start, last = int(ticks[0]) * tick, int(ticks[-1]) * tick
        gaps = np.concatenate([[0.0 if self.last is None else float(start - self.last)], np.diff(ticks) * float(tick)])
        first = int(self.last is None)  # the first row that has a time before it

        def refuse(wrong: np.ndarray, cause: str) -> None:
            if wrong[first:].any():
                row = first + np.argmax(wrong[first:])
                raise ValueError(f"{name} has the time {index[row]} in row {row}, {cause}; nothing was changed")

        if clock.weekdays and (index.day_of_week > 4).any():
            raise ValueError(f"{name} has a time at a weekend, expected weekdays as before; nothing was changed")
        refuse(gaps <= 0, "which is not after the one before it; sort the rows and drop those already seen")
        step = clock.step or (DAY if clock.weekdays else _usual_step(gaps, self.untimed))
        if step is None:
            return np.zeros(1, int), clock._replace(last=last, untimed=0)

        counts = np.rint(gaps / step)
        grid = f"steps of {timedelta(microseconds=step / 1000)}"
        off_grid = np.abs(gaps / step - counts) > TOLERANCE + 0.02 * counts
        refuse(off_grid | (counts < 1), f"which is off the stream's {grid}; resample it, or pass values without times")
        counts[0] = 1 if first else counts[0] - self.untimed
        refuse(counts < 1, "which the rows without times have already passed")
        steps = np.cumsum(counts) - 1
        limit = MOST_MISSING + 10 * len(steps)
        refuse(steps - np.arange(len(steps)) > limit, f"which leaves more than {limit:,} {grid} missing")
        return steps.astype(int), clock._replace(last=last, untimed=0, step=step)


def _ticks(index: Any) -> tuple[np.ndarray, int]:
    """The times in the index's own unit, and that unit's length."""
    universal = index.tz_convert(None) if getattr(index, "tz", None) else index
    return universal.to_numpy().astype(np.int64), int(np.timedelta64(1, index.unit) // np.timedelta64(1, "ns"))


def _business_days(index: Any) -> np.ndarray:
    return np.busday_count(np.datetime64(0, "D"), index.tz_localize(None).to_numpy().astype("M8[D]"))


def _is_of_weekdays(index: Any) -> bool:
    """Whether these are daily stamps that say so, or that pass over two weekends and fall on none."""
    if index.dtype.kind != "M":
        return False
    if len(index) < 10:
        return index.freqstr == "B"
    ticks, tick = _ticks(index)
    return bool((index.day_of_week < 5).all() and abs(np.median(np.diff(ticks)) * tick / DAY - 1) < TOLERANCE)


def _usual_step(gaps: np.ndarray, untimed: int) -> float | None:
    """The shortest distance that is common."""
    gaps = np.concatenate([gaps[:1] / (1 + untimed), gaps[1:]])
    gaps = gaps[gaps > 0]
    if not len(gaps):
        return None
    short = np.quantile(gaps, 0.2, method="lower")
    return float(gaps[np.abs(gaps / short - 1) < 2 * TOLERANCE].mean())
