"""The forecaster's kernel against its reference, from states that a stream has really led to."""

import numpy as np
import pytest

from cola_kernels import cpu
from cola_kernels.cpu import forecast as kernel
from cola_kernels.reference import forecast as oracle
from cola_kernels.spec.forecast import HISTORY, State

pytest.importorskip("sklearn")

from cola_learn import Forecaster
from cola_learn.estimators.forecasting.level_models import far_growth

STEPS = 200


def stream(steps, channels):
    """It ends in STEPS samples with gaps, glitches, a jump, a stuck sensor and a fall of the scale."""
    rng, t = np.random.default_rng(0), np.arange(steps + STEPS)[:, None]
    samples = 2 + np.sin(t / (3 + np.arange(channels))) + 0.1 * rng.standard_normal((len(t), channels))
    samples[1:, 0] += 0.3 * samples[:-1, -1]
    end = samples[-STEPS:]
    end[20:] *= np.where(t[20:STEPS] < 40, 1, 1 if steps else 1e-3)
    end[50:53, 0] = end[60:100, -1] = np.nan
    end[55], end[105:145, 0] = -999, 2
    end[160:, 0] += 80
    return samples


@pytest.mark.parametrize(
    ("seen", "outputs", "outside", "options"),
    [(0, 1, 0, {"hidden_size": 100}), (HISTORY - 60, 2, 1, {"hidden_size": 5, "lags": 13}), (300, 1, 2, {"lags": 0})],
)
def test_matches_the_reference(seen, outputs, outside, options):
    samples = stream(seen, outputs + outside)
    model = Forecaster(random_state=0, **options)
    saved = model.fit(samples[:seen, :outputs], samples[:seen, outputs:] if outside else None).state_dict()

    def run(back_end):
        state = State.restored(saved)
        results = {"blind": back_end.predict(state, 80, None, far_growth(state, 80))}
        results["given"] = back_end.predict(state, 9, samples[:9, outputs:].copy(), None)
        results["update"] = back_end.update(state, samples[seen:], 0.5)
        return results | state.fields()

    expected = run(oracle)
    for instruction_set in cpu.instruction_sets():
        with cpu.forced(instruction_set):
            for name, found in run(kernel).items():
                size = np.nanmax(np.abs(expected[name]))
                np.testing.assert_allclose(found, expected[name], rtol=0, atol=1e-3 * size, err_msg=name)
