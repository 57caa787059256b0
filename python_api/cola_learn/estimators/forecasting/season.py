"""Finds a stream's season in its history."""

import numpy as np

from cola_kernels.spec import forecast as spec
from cola_learn.estimators.forecasting.series import Deviations, autocorrelation


def find_period(z: np.ndarray, plain: Deviations) -> int:
    """The peak of the autocorrelation whose season should forecast best, or a multiple that spans the rehearsals."""
    x, steps = plain.cleaned, len(z)
    # Rare peaks may be the season itself, so the outliers come back, but with half the energy of the rest at most.
    outliers = np.flatnonzero(np.abs(z - plain.mean - x) > 1e-6 * (plain.high - plain.low))
    if len(outliers):
        limit = np.sqrt((x * x).sum() / (2 * len(outliers))) or np.inf
        x = x.copy()
        x[outliers] = np.clip(z[outliers] - plain.mean, -limit, limit)
    time = np.arange(steps) - (steps - 1) / 2
    x = x - x.mean() - time * ((time * x).sum() / (time * time).sum())  # a dot product would wake BLAS's threads
    most = steps // 2
    correlation = autocorrelation(x, most) * steps / (steps - np.arange(most + 1))

    # A true period comes round again, so each lag gets the mean over its first multiples.
    total, count = np.zeros(most + 1), np.zeros(most + 1)
    for multiple in range(1, 5):
        again = correlation[::multiple]
        total[: len(again)] += again
        count[: len(again)] += 1
    score = total / count
    rise = correlation - np.minimum.accumulate(correlation)
    peaks = 1 + np.flatnonzero((score[1:-1] > score[:-2]) & (score[1:-1] >= score[2:]) & (rise[1:-1] > 0.02))
    period = 1
    if len(peaks):
        cycles = np.minimum(spec.MOST_CYCLES, steps // peaks)
        period = peaks[np.argmin((1.001 - np.minimum(score[peaks], 1)) * (1 + 1 / cycles))]
    spanning = period * -(-spec.REHEARSED // period)
    return int(spanning if spanning * spec.MOST_CYCLES <= steps else period)


def seasonal_baseline(z: np.ndarray, count: int, period: int, centre: float) -> np.ndarray:
    """For each of the last `count` samples, the median of those whole periods before it, as the kernel takes it.

    Where there are none, it is the centre.
    """
    earlier = np.full((count, spec.MOST_CYCLES + 1), np.nan)
    for cycle in range(spec.MOST_CYCLES):
        cycle_samples = z[: max(0, len(z) - (cycle + 1) * period)][-count:]
        earlier[count - len(cycle_samples) :, cycle] = cycle_samples
    known = (~np.isnan(earlier)).sum(axis=1)
    earlier[known % 2 == 0, -1] = centre
    earlier.sort(axis=1)
    return earlier[np.arange(count), known // 2]
