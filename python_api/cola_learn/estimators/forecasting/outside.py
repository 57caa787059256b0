"""Regresses each channel on the outside inputs, in their own units and with no value clipped."""

from typing import NamedTuple

import numpy as np

from cola_kernels.spec import forecast as spec
from cola_learn.estimators.common import LIMIT
from cola_learn.estimators.forecasting.series import bounds, held

ROWS = 8192
LEAST_ROWS = 8
MOST_INPUTS_WITH_LAGS = 32
CAUCHY_WIDTH = 5  # in median errors
ROUNDS = 4


class Fit(NamedTuple):
    weights: np.ndarray  # the intercept's, then the columns'
    residuals: np.ndarray
    trusted: np.ndarray  # the rows that it explains


def fit_outside(state: spec.State, history: np.ndarray) -> dict[int, np.ndarray]:
    """Writes the weights and the inputs' bounds to the state. Returns the residuals of the channels that it fitted."""
    outputs, lags = state.sizes.outputs, spec.OUTSIDE_LAGS
    history = history[:, -ROWS:]
    filled = held(history)
    low, high = np.array([bounds(row) for row in filled]).T[..., None]
    # A flag's bulk is one value, and its other value is no outlier.
    far = ((filled < low) | (filled > high)) & (low < high)

    def lagged(rows: np.ndarray, count: int) -> np.ndarray:
        """[channels * count, steps - lags]: each channel's last values before each target, newest first."""
        return np.stack([rows[:, lags - lag : -lag] for lag in range(1, count + 1)], axis=1).reshape(-1, steps)

    steps = history.shape[1] - lags
    inputs, far_inputs = lagged(filled[outputs:], lags), lagged(far[outputs:], lags).any(axis=0)
    latest = spec.OWN_LAGS + lags * np.arange(state.sizes.outside)
    residuals, trusted = {}, np.zeros(steps, bool)
    for channel in range(outputs):
        target, own = history[channel, lags:], slice(channel, channel + 1)
        usual = ~(np.isnan(target) | far[channel, lags:] | far_inputs | lagged(far[own], spec.OWN_LAGS).any(axis=0))
        if usual.sum() < LEAST_ROWS or np.nanmin(target) == np.nanmax(target):
            continue
        columns = np.concatenate([lagged(filled[own], spec.OWN_LAGS), inputs])
        chosen, fit = latest, _fit(columns[latest], target, usual)
        if state.sizes.outside <= MOST_INPUTS_WITH_LAGS and usual.sum() >= 3 * len(columns):
            fuller = _stable_fit(columns, target, usual)
            if _is_worth_it(fit, fuller):
                chosen, fit = np.arange(len(columns)), fuller
        weights = state.live["outside_weights"][channel]
        weights[:] = 0
        weights[0], weights[1 + chosen] = fit.weights[0], fit.weights[1:]
        state.live["models"]["recent"][channel, spec.OUTSIDE] = filled[channel, : -spec.OWN_LAGS - 1 : -1]
        residuals[channel] = fit.residuals
        trusted |= fit.trusted

    if trusted.any():
        seen = inputs[::lags, trusted]
        least, most = seen.min(axis=1), seen.max(axis=1)
        state.live["channels"]["low"][outputs:] = least - 5 * (most - least)
        state.live["channels"]["high"][outputs:] = most + 5 * (most - least)
    return residuals


def _fit(columns: np.ndarray, target: np.ndarray, usual: np.ndarray) -> Fit:
    """Least squares on the usual rows, then on all rows under Cauchy's loss.

    A rare value that the inputs explain comes back in with its full weight, and a glitch stays out.
    """
    centres, level = columns[:, usual].mean(axis=1), target[usual].mean()
    design = np.vstack([np.ones(len(target)), columns - centres[:, None]])
    known = ~np.isnan(target)
    centred = np.where(known, target - level, 0)
    least_error = 1e-9 * np.abs(centred[usual]).max() + 1e-120
    row_weights = usual.astype(float)
    for _ in range(ROUNDS):
        weighted = design * row_weights
        gram = weighted @ design.T
        # In units of each column's size, one small ridge suits all.
        sizes = np.sqrt(np.diagonal(gram))
        sizes[sizes <= 1e-12 * sizes[0] * np.abs([0, *centres])] = np.inf
        scaled = gram / sizes / sizes[:, None] + 1e-10 * np.eye(len(gram))
        weights = np.linalg.solve(scaled, weighted @ centred / sizes) / sizes
        errors = np.abs(centred - weights @ design)
        width = CAUCHY_WIDTH * max(np.median(errors[known]), 0.1 * errors[usual].mean(), least_error)
        row_weights = known * (width / np.hypot(width, errors)) ** 2
    residuals = np.clip(target - level - weights @ design, -LIMIT, LIMIT)
    weights[0] += level - weights[1:] @ centres
    return Fit(weights, residuals, row_weights > 0.1)


def _stable_fit(columns: np.ndarray, target: np.ndarray, usual: np.ndarray) -> Fit:
    """The first columns are the channel's own lags, whose weights must not make a long forecast explode."""
    fit, lags = _fit(columns, target, usual), spec.OWN_LAGS
    own = fit.weights[1 : 1 + lags]
    radius = np.abs(np.roots([1, *-own])).max()
    if radius <= 1:
        return fit
    own = own / radius ** np.arange(1, 1 + lags)
    fit = _fit(columns[lags:], target - own @ columns[:lags], usual)
    return fit._replace(weights=np.insert(fit.weights, 1, own))


def _is_worth_it(simple: Fit, fuller: Fit) -> bool:
    """By Schwarz's criterion, on the rows that both explain."""
    rows = simple.trusted & fuller.trusted
    count, extra = max(1, rows.sum()), len(fuller.weights) - len(simple.weights)
    simple_error, fuller_error = ((fit.residuals[rows] ** 2).sum() for fit in (simple, fuller))
    return fuller_error < simple_error * count ** (-extra / count)
