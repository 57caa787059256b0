"""Statistics of a history that has gaps and outliers."""

from typing import NamedTuple

import numpy as np
from scipy import fft

TAIL_SHARE = 0.03


def bounds(x: np.ndarray) -> tuple[float, float]:
    """The range of all but the tails, widened by twice its span on each side. `x` holds at least one number."""
    known = np.sort(x[~np.isnan(x)])
    tail = min(1 + int(TAIL_SHARE * len(known)), (len(known) - 1) // 2)
    low, high = known[tail], known[-1 - tail]
    return low - 2 * (high - low), high + 2 * (high - low)


def interpolated(x: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """`x` with straight lines between the kept values."""
    if kept.all():
        return x
    places = np.flatnonzero(kept)
    return np.interp(np.arange(len(x)), places, x[places])


def held(x: np.ndarray) -> np.ndarray:
    """[channels, steps] with the value before each gap in its place. Leading gaps take the first value, or 0."""
    known = ~np.isnan(x)
    if known.all():
        return x
    places = np.where(known, np.arange(x.shape[1]), known.argmax(axis=1)[:, None])
    return np.nan_to_num(np.take_along_axis(x, np.maximum.accumulate(places, axis=1), axis=1))


class Deviations(NamedTuple):
    cleaned: np.ndarray  # less their mean, with gaps and outliers bridged
    mean: float
    low: float
    high: float
    bridged: float  # the share of the values


def centred(x: np.ndarray) -> Deviations:
    low, high = bounds(x)
    kept = (x >= low) & (x <= high)
    cleaned = interpolated(x, kept)
    mean = cleaned.mean()
    return Deviations(cleaned=cleaned - mean, mean=mean, low=low - mean, high=high - mean, bridged=1 - kept.mean())


def autocorrelation(x: np.ndarray, lags: int) -> np.ndarray:
    """At lags 0 to `lags`, of a series with mean 0. All zeros for a constant one."""
    size = fft.next_fast_len(len(x) + lags, real=True)
    spectrum = np.fft.rfft(x, size)
    covariance = np.fft.irfft(spectrum.real**2 + spectrum.imag**2, size)[: lags + 1]
    return covariance / covariance[0] if covariance[0] > 0 else covariance
