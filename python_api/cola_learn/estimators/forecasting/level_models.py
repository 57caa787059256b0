"""Fits the models of a channel's level to its history: a baseline, plus an autoregression of the deviations from it.

The baseline is the mean, the season, or the effect of the outside inputs. The kernel runs the models between fits.
"""

import numpy as np
from scipy import linalg, signal

from cola_kernels.spec import forecast as spec
from cola_learn.estimators.forecasting.outside import fit_outside
from cola_learn.estimators.forecasting.season import find_period, seasonal_baseline
from cola_learn.estimators.forecasting.series import Deviations, autocorrelation, bounds, centred

LEAST_SAMPLES = 48
LEAST_SAMPLES_WITH_OUTSIDE = 16
SAMPLES_PER_LAG = 10
SEASONAL_ORDER = 64
SEASONAL_SAMPLES = 8192
FAR_BETTER = 0.7  # a ratio of mean deviations


def next_refit(state: spec.State) -> int:
    """The number of samples at which to fit again. Outside inputs have few weights, which are worth keeping fresh."""
    if state.sizes.outside:
        return state.seen + min(max(state.seen // 4, LEAST_SAMPLES_WITH_OUTSIDE), 2048)
    return state.seen + min(max(state.seen // 3, LEAST_SAMPLES), 4096)


def refit(state: spec.State) -> None:
    history, outputs = state.history(), state.sizes.outputs
    models = state.live["models"]
    if state.sizes.lags:
        for channel in range(outputs):
            _fit_own_past(state, channel, history[channel])
    if state.sizes.outside:
        for channel, residuals in fit_outside(state, history).items():
            model, deviations = models[channel, spec.OUTSIDE], centred(residuals)
            # The residuals of a good regression are often white, and then an autoregression only adds noise.
            _fit_autoregression(model, deviations, spec.MOST_ORDER if state.sizes.lags else 0, unless_white=True)
            # A lasting shift must reach the regression's own lags, so only a far outlier counts as a gap.
            model["low"], model["high"] = 4 * model["low"], 4 * model["high"]


def error_growth(weights: np.ndarray, steps: int) -> np.ndarray:
    """An autoregression's error at each horizon over that at the first, from its impulse response."""
    impulse = np.zeros(steps)
    impulse[0] = 1
    response = signal.lfilter([1], np.concatenate([[1], -weights[:steps]]), impulse)
    return np.sqrt(np.cumsum(response**2))


def far_growth(state: spec.State, steps: int) -> np.ndarray:
    """[outputs, level models, steps]: the `growth` of each model, for more steps than the state holds."""
    models = state.live["models"]
    growth = [error_growth(model["weights"][: max(1, int(model["order"]))], steps) for model in models.flat]
    return np.reshape(growth, (*models.shape, steps))


def _fit_own_past(state: spec.State, channel: int, y: np.ndarray) -> None:
    known, models = y[~np.isnan(y)], state.live["models"][channel]
    if len(known) < LEAST_SAMPLES or known.min() == known.max():
        return
    # The root of a count or a load varies about as much at any level, and its mean is near the median.
    rooted = state.live["channels"]["nonnegative"][channel] = _stays_nonnegative(known)
    z = np.copysign(np.sqrt(np.abs(y)), y) if rooted else y
    plain = centred(z)
    _fit_autoregression(models[spec.PLAIN], plain, spec.MOST_ORDER)
    models[spec.PLAIN]["rooted"] = rooted
    _fit_season(state, channel, z, plain, rooted)


def _fit_season(state: spec.State, channel: int, z: np.ndarray, plain: Deviations, rooted: bool) -> None:
    model, period = state.live["models"][channel, spec.SEASONAL], find_period(z, plain)
    count = min(SEASONAL_SAMPLES, len(z) - period)
    if np.isnan(z[-count:]).all():
        return
    deviations = centred(z[-count:] - seasonal_baseline(z, count, period, plain.mean))
    if model["fitted"] and (former_period := int(model["period"])) != period:
        former = centred(z[-count:] - seasonal_baseline(z, count, former_period, plain.mean))
        size, former_size = np.abs(deviations.cleaned).mean(), np.abs(former.cleaned).mean()
        if former_size < FAR_BETTER * size:  # two outliers have passed for a season
            period, deviations = former_period, former
        elif size < FAR_BETTER * former_size:
            # The former season's long record says nothing of this one, which starts ahead of the plain model.
            errors = state.parts["bands"]["errors"][channel, :, 1:, :, spec.FIRST_MODEL :]
            errors[..., spec.SEASONAL] = errors[..., : spec.OUTSIDE].min(axis=-1) * size / former_size
    _fit_autoregression(model, deviations, SEASONAL_ORDER)
    model["period"], model["rooted"] = period, rooted
    model["drift"] = (plain.cleaned[period:] - plain.cleaned[:-period])[-count:].mean()
    model["centre"] = plain.mean * abs(plain.mean) if rooted else plain.mean


def _stays_nonnegative(y: np.ndarray) -> bool:
    """Whether no sample but a glitch was below 0, and the stream is not on its way down there."""
    low, high = bounds(y)
    if low < high:
        y = y[(y >= low) & (y <= high)]
    earlier, later = y[: len(y) // 2].min(), y[len(y) // 2 :].min()
    return min(earlier, later) >= 0 and earlier - later <= (y.max() - later) / 4


def _fit_autoregression(model: np.void, deviations: Deviations, most_order: int, unless_white: bool = False) -> None:
    """By the Yule-Walker equations, whose solution is always stable."""
    x = deviations.cleaned
    order = min(most_order, len(x) // SAMPLES_PER_LAG)
    correlation = autocorrelation(x, order)
    # Box and Pierce's statistic is chi-squared for white noise.
    if not correlation[0] or (unless_white and len(x) * (correlation[1:] ** 2).sum() < order + 3 * np.sqrt(2 * order)):
        order = 0
    weights = np.zeros(spec.MOST_ORDER)
    if order:
        # Bridges are smoother than the stream, and the fit must not count on that.
        correlation[0] += 1e-9 + deviations.bridged * (1 - correlation[1])
        weights[:order] = linalg.solve_toeplitz(correlation[:order], correlation[1:], check_finite=False)
    model["weights"] = weights
    model["deviations"] = 0
    model["deviations"][:order] = x[: -order - 1 : -1]
    model["growth"] = error_growth(weights, spec.REHEARSED)
    model["order"], model["fitted"], model["strays"] = order, True, 0
    model["mean"], model["low"], model["high"] = deviations.mean, deviations.low, deviations.high
