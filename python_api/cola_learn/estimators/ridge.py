"""A ridge readout that learns in any order and in bounded memory, and is solved in closed form."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from cola_learn.estimators.common import PlainState, product

# Penalties are relative to the mean square length of a row. The search leaves the usual one only for a clear gain.
USUAL_PENALTY, LEAST_PENALTY, MOST_PENALTY, CLEAR_GAIN = 1e-2, 1e-5, 1e4, 0.02
MOST_EMPHASIS = 50  # on a feature that explains all of the targets' variance
LEAST_GROUP_GAIN = 0.2  # over what a group would explain by chance, as a share of that
LEAST_FP32_PENALTY = 5e-4
LEFT_OUT = 768  # rows that tune the penalty
GRAM_BLOCK = 192  # rows
THINNING = 3  # once there are sums, only one feature in so many is read


class Solution(NamedTuple):
    """A prediction is (x - mean) @ weights + bias."""

    mean: np.ndarray
    weights: np.ndarray  # [features, K]
    bias: np.ndarray  # [K]
    held_out: np.ndarray  # [rows, K]: what a fit without that row predicts for it
    rows: np.ndarray  # which of the kept rows those are


# For a penalty: the kept rows' leave-one-out residuals, and a function that gives the weights.
Trial = Callable[[float], tuple[np.ndarray, Callable[[], np.ndarray]]]


class Ridge(PlainState):
    """Keeps its rows while they are few. After that it keeps the sums of their products, and a uniform sample."""

    def __init__(self, features: int, outputs: int, classes: bool, groups: int) -> None:
        self.groups = groups  # runs of features of equal length, which tend to be useful or useless together
        self.classes = classes
        self.x = np.zeros((0, features), np.float32)
        self.y = np.zeros((0, outputs))
        self.weight = np.zeros(0)
        self.tickets = np.zeros(0)  # random; the rows with the lowest are the sample
        self.sample = 0  # its size, once rows have gone
        self.seen = 0
        self.totals = np.zeros((2, outputs))  # of y and of weight * y: each class's count and weight
        self.range = np.full((2, features), np.nan, np.float32)  # each feature's lowest and highest value
        self.origin: np.ndarray | None = None  # subtracted from [x, y] in the sums, which keeps their digits
        self.sums: np.ndarray | None = None  # of weight * z z^T over the rows that are gone, with z = [x, y, 1]

    def add(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray, most_rows: int) -> None:
        x = x if self.sums is None else x[:, ::THINNING]
        self.x = np.concatenate([self.x, x]) if len(self.x) else x
        self.range = np.array([np.fmin(self.range[0], x.min(0)), np.fmax(self.range[1], x.max(0))])
        self.y = np.concatenate([self.y, y])
        self.weight = np.append(self.weight, weight)
        self.tickets = np.append(self.tickets, np.random.default_rng(self.seen).random(len(x)))
        self.seen += len(x)
        self.totals = self.totals + np.array([y.sum(0), (weight[:, None] * y).sum(0)])
        if len(self.x) > most_rows:
            self._fold(keep=most_rows // 2)

    def solve(self) -> Solution:
        """Standardises the features, emphasises those that go with the targets, and tunes the penalty."""
        return self._solve_by_rows() if self.sums is None else self._solve_by_sums()

    def _fold(self, keep: int) -> None:
        if self.sums is None:
            self.x, self.range = self.x[:, ::THINNING], self.range[:, ::THINNING]
            self.origin = np.append(np.median(self.x[:256], axis=0), self.y.mean(0))
            self.sums = np.zeros((len(self.origin) + 1,) * 2)
        self.sample = keep
        kept, gone = np.split(np.argsort(self.tickets), [keep])
        self.sums = self.sums + self._products(gone)
        self.x, self.y, self.weight, self.tickets = self.x[kept], self.y[kept], self.weight[kept], self.tickets[kept]

    def _products(self, rows: np.ndarray) -> np.ndarray:
        assert self.origin is not None
        z = np.ones((len(rows), len(self.origin) + 1), np.float32)
        z[:, :-1] = np.hstack([self.x[rows], self.y[rows]]) - self.origin
        # A power of two brings the weights into fp32's range without rounding.
        unit = 2.0 ** np.frexp(self.weight.max())[1]
        z *= np.sqrt(self.weight[rows, None] / unit).astype(np.float32)
        return unit * _gram(z.T).astype(float)

    def _factors(self, size: np.ndarray, variance: np.ndarray, cross: np.ndarray, y: np.ndarray) -> np.ndarray:
        """What each centred feature is multiplied by: 0 if it is constant, to the rounding of a number of its `size`.

        `cross` is the covariances with the targets, and `y` the targets' means and variances, [2, K].
        """
        variance = np.where(variance > 1e-11 * size**2 + 1e-30, variance, np.inf)
        norm = y[0] if self.classes else len(y[1]) * y[1]
        explained = ((cross**2 / np.where(norm > 1e-20, norm, np.inf)).sum(1) / variance).clip(0, 1)
        by_chance = max(np.count_nonzero(y[0]) - 1 if self.classes else 1, 1) / max(self.seen - 1, 1)
        by_group = np.maximum(explained.reshape(self.groups, -1).mean(1) / by_chance - 1, LEAST_GROUP_GAIN)
        emphasis = np.isfinite(variance) / (1 + 1 / MOST_EMPHASIS - explained)
        emphasis *= np.repeat(by_group**2, len(emphasis) // self.groups)
        return np.sqrt(emphasis / max(emphasis.sum(), 1e-30) / variance)

    def _solve_by_rows(self) -> Solution:
        share = self.weight / self.weight.sum()
        mean, y_mean = np.einsum("n,nf->f", share.astype(np.float32), self.x), np.einsum("n,nk->k", share, self.y)
        root = np.sqrt(len(share) * share)[:, None]
        x, y = self.x - mean, root * (self.y - y_mean)
        if np.ptp(root):
            x *= root.astype(np.float32)
        variance = np.einsum("nf,nf->f", x, x) / len(x)
        cross = product(y.T.astype(np.float32), x).T / len(x)
        factors = self._factors(mean, variance, cross, np.array([y_mean, (y**2).mean(0)]))
        x *= factors.astype(np.float32)
        kernel = _gram(x)
        kernel += np.outer(root, root).astype(np.float32)  # a constant feature: leaving a row out refits the bias
        rows = np.argsort(self.tickets)[:LEFT_OUT]
        picks = (np.arange(len(x))[:, None] == rows).astype(np.float32)

        def trial(penalty: float) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
            dual, diagonal = _solve(kernel, penalty, y, picks)
            return dual[rows] / (diagonal[:, None] * root[rows]), lambda: product(dual.T.astype(np.float32), x).T

        return self._best(trial, rows, factors, mean, y_mean)

    def _solve_by_sums(self) -> Solution:
        assert self.sums is not None and self.origin is not None
        F = self.x.shape[1]
        moments = self.sums + self._products(np.arange(len(self.x)))
        total = moments[-1, -1]
        shift = moments[-1, :-1] / total
        covariance = moments[:-1, :-1] / total - np.outer(shift, shift)
        mean, y_mean = np.split(self.origin + shift, [F])
        variance, y_variance = np.split(np.diag(covariance), [F])
        y_moments = np.array([y_mean.round(7), y_variance])
        # The sums were taken in fp32 about the origin, so a variance far below the shift from there is rounding.
        size = np.abs(mean) + 300 * np.abs(shift[:F])
        factors = self._factors(size, variance, covariance[:F, F:], y_moments)
        gram = covariance[:F, :F] * factors
        gram *= self.seen * factors[:, None]
        cross = covariance[:F, F:] * (self.seen * factors[:, None])

        # Rows that came after the last fold are in the sample only if they would have survived it.
        rows = np.argsort(self.tickets)[: min(self.sample, LEFT_OUT)]
        x, y = (self.x[rows] - mean) * factors, self.y[rows] - y_mean
        relative_weight = self.weight[rows] * self.seen / total

        def trial(penalty: float) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
            weights, spread = _solve(gram, penalty, cross, x.T)
            leverage = relative_weight * (spread + 1 / self.seen)
            return (y - product(x, weights)) / np.maximum(1 - leverage, 1e-6)[:, None], lambda: weights

        return self._best(trial, rows, factors, mean, y_mean)

    def _best(
        self, trial: Trial, rows: np.ndarray, factors: np.ndarray, mean: np.ndarray, y_mean: np.ndarray
    ) -> Solution:
        """Walks from the usual penalty by factors of 10 while the leave-one-out error falls."""

        def error(residuals: np.ndarray) -> float:
            return self.weight[rows] @ (residuals**2).sum(1)

        penalty = USUAL_PENALTY
        residuals, weights = trial(penalty)
        for factor in 10, 0.1:
            while LEAST_PENALTY / 2 < factor * penalty <= MOST_PENALTY:
                other, its_weights = trial(factor * penalty)
                if error(other) >= (1 - CLEAR_GAIN) * error(residuals):
                    break
                penalty, residuals, weights = factor * penalty, other, its_weights
            if penalty != USUAL_PENALTY:
                break
        return Solution(
            mean=mean, weights=factors[:, None] * weights(), bias=y_mean, held_out=self.y[rows] - residuals, rows=rows
        )


def _gram(x: np.ndarray) -> np.ndarray:
    """x x^T. It is symmetric, so only the blocks from the diagonal on are multiplied."""
    gram = np.empty((len(x), len(x)), x.dtype)
    for first in range(0, len(x), GRAM_BLOCK):
        rows = slice(first, first + GRAM_BLOCK)
        gram[rows, first:] = block = product(x[rows], x[first:].T)
        gram[first:, rows] = block.T
    return gram


def _solve(matrix: np.ndarray, penalty: float, right: np.ndarray, probes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With A = matrix + penalty I: A^-1 right, and p^T A^-1 p for each column p of `probes`."""
    dtype = torch.float32 if penalty >= LEAST_FP32_PENALTY else torch.float64
    shifted = torch.tensor(matrix, dtype=dtype)
    shifted.diagonal().add_(penalty)
    lower, failed = torch.linalg.cholesky_ex(shifted.T)
    if failed and penalty < MOST_PENALTY:  # the products were summed in fp32, whose rounding can outweigh a penalty
        return _solve(matrix, 10 * penalty, right, probes)
    solution = torch.cholesky_solve(torch.tensor(right, dtype=dtype), lower)
    whitened = torch.linalg.solve_triangular(lower, torch.tensor(probes, dtype=dtype), upper=False)
    return solution.double().numpy(), whitened.square().sum(0).double().numpy()
