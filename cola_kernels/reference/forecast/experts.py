"""How the regressions learn, how the level models run, and how their forecasts are weighed."""

import numpy as np

from cola_kernels.reference.forecast.channel import CLIP, push
from cola_kernels.spec import forecast as spec


def takes_lesson(lessons: float, share: float) -> bool:
    """A mature regression learns from some of the steps, which the golden ratio picks."""
    return lessons * 0.6180339887498949 % 1 < max(1 / 16, 2048 / lessons, share)


def regress(
    weights: np.ndarray, covariance: np.ndarray, totals: np.void, u: np.ndarray, error: float, noise: float
) -> None:
    """Recursive least squares with Huber's weights. Forgetting pauses at the prior's trace."""
    memory = 0.997 if sum(covariance.diagonal()) < totals["first_trace"] else 1
    gain = covariance @ u
    variance = noise * max(1, abs(error) / totals["mean_error"]) + gain @ u
    totals["mean_error"] += 0.02 * (abs(error) + 1e-6 - totals["mean_error"])
    weights += gain * error / variance
    covariance[:] = (covariance - np.outer(gain, gain) / variance) / memory


def to_model(model: np.void, y: float) -> float:
    return np.sign(y) * np.sqrt(abs(y)) if model["rooted"] else y


def from_model(model: np.void, z: float) -> float:
    return z * abs(z) if model["rooted"] else z


def seasonal_baseline(model: np.void, history: np.ndarray, seen: int, ahead: int) -> float:
    """The median of the last samples in the same phase. The stream's centre breaks a tie."""
    period, oldest = int(model["period"]), max(0, seen + spec.REHEARSED - spec.HISTORY)
    times = seen + (ahead - 1) % period - period * np.arange(1, spec.MOST_CYCLES + 1)
    values = [value for value in history[times[times >= oldest] % spec.HISTORY] if not np.isnan(value)]
    if not values:
        return np.nan
    median = np.median(values if len(values) % 2 else [*values, model["centre"]])
    return to_model(model, float(median)) + (ahead - 1) // period * model["drift"]


def advance_model(model: np.void, baseline: float, y: float) -> None:
    """In a gap, and for a deviation beyond its bounds, a model goes on from its own guess."""
    deviation = to_model(model, y) - baseline
    within = model["low"] <= deviation <= model["high"]
    if not np.isnan(y):
        model["strays"] = 0 if within else model["strays"] + 1
    if not within:
        deviation = model["weights"] @ model["deviations"]
    push(model["deviations"][: int(model["order"])], deviation)
    if within and model["guessed"] in (1, 2) and model["order"] > 3:  # a short gap is bridged as in the fit
        steps = int(model["guessed"]) + 1
        model["deviations"][: steps + 1] = np.linspace(deviation, model["deviations"][steps], steps + 1)
    model["guessed"] = 0 if within else model["guessed"] + 1
    push(model["recent"], baseline + deviation)


def calm_or_event(values: np.ndarray, present: np.ndarray, band: np.void, typical_error: float) -> int:
    """An event is where an expert is far from the best one, even allowing for how much worse it usually is."""
    values, calm = values[1:][present[1:]], band["errors"][spec.CALM, 1:][present[1:]] + 1e-9
    far = abs(values - values[calm.argmin()]) > 8 * typical_error * np.sqrt(calm / calm.min())
    return spec.EVENT if far.any() else spec.CALM


def shares(errors: np.ndarray, present: np.ndarray) -> np.ndarray:
    """They go with the recent error to the power -16."""
    errors = np.where(present, errors + 1e-9, np.inf)
    weights = (errors.min() / errors) ** 16
    return weights / weights.sum()


def losses(errors: np.ndarray) -> np.ndarray:
    """The least error and each one's excess over it are clipped apart."""
    return min(errors.min(), CLIP) + np.minimum(errors - errors.min(), CLIP)


def calibrate(
    band: np.void, reaches: np.ndarray, error: float, pace: float, width_rate: float, typical_rate: float
) -> None:
    """Adaptive conformal intervals: a miss widens an interval and a hit narrows it, in balance at its miss rate."""
    band["lessons"] += pace
    rate = pace * max(width_rate, 1 / (4 + band["lessons"]))
    missed = error > reaches
    band["widths"] = np.clip(band["widths"] * (1 + rate * (missed - np.array(spec.MISS_RATES))), 0.01, 100)
    clipped = min(error, 2 * CLIP * band["typical_error"]) + 1e-6
    band["typical_error"] += pace * max(typical_rate, 1 / (1 + band["lessons"])) * (clipped - band["typical_error"])
