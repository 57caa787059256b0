"""The closed-form readout, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge as TheirRidge

from cola_learn.estimators import ridge
from cola_learn.estimators.calibration import calibrate, softmax


@pytest.mark.parametrize("most_rows", [100, 16], ids=["rows", "sums"])
def test_it_solves_a_weighted_ridge_and_leaves_each_row_out(monkeypatch, most_rows):
    """With the features' factors and the penalty held still, it is an ordinary ridge."""
    monkeypatch.setattr(ridge.Ridge, "_factors", lambda self, size, *others: np.full(len(size), 0.05))
    monkeypatch.setattr(ridge, "CLEAR_GAIN", 1)
    rng = np.random.default_rng(0)
    x, y, weight = 5 + rng.standard_normal((40, 90), np.float32), rng.standard_normal((40, 2)), rng.uniform(1, 4, 40)
    ours = ridge.Ridge(90, 2, classes=False, groups=1)
    for rows in np.split(np.arange(40), 4):
        ours.add(x[rows], y[rows], weight[rows], most_rows)
    solution = ours.solve()

    x = x.astype(float) if ours.sums is None else x[:, :: ridge.THINNING].astype(float)
    theirs = TheirRidge(ridge.USUAL_PENALTY / 0.05**2 * weight.mean())
    np.testing.assert_allclose(solution.weights, theirs.fit(x, y, weight).coef_.T, atol=1e-4)
    np.testing.assert_allclose((x - solution.mean) @ solution.weights + solution.bias, theirs.predict(x), atol=1e-3)
    for row, held_out in zip(solution.rows[:5], solution.held_out, strict=False):
        others = weight != ours.weight[row]
        np.testing.assert_allclose(
            held_out, theirs.fit(x[others], y[others], weight[others]).predict(x[~others])[0], atol=2e-3
        )


def test_calibration_finds_the_slope_and_biases_that_made_the_labels():
    rng = np.random.default_rng(0)
    scores, biases = rng.standard_normal((20_000, 3)), np.array([1.0, 0.0, -1.0])
    ids = (softmax(2 * scores + biases).cumsum(1) < rng.random((20_000, 1))).sum(1)
    slope, found = calibrate(scores, ids, np.ones(20_000), usual_slope=8, bias_penalty=2)
    np.testing.assert_allclose([slope, *found], [2, *biases], atol=0.06)
