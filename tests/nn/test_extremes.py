"""Extreme values, and streams that go wrong."""

import numpy as np
import pytest
import torch

from tests.support import assert_close, make_data, oracle_of


def all_finite(net, result):
    return all(tensor.isfinite().all() for tensor in (*result, *net.state_dict().values()))


@pytest.mark.parametrize("scale", [0, 100, 1e4, 1e11])
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_saturating_and_zero_inputs_give_finite_results(backend, loss, scale):
    net = backend.net(4, 9, 3, loss=loss)
    x, y = make_data(net, 8, 3).values()
    assert all_finite(net, net.learn(x * scale, y * scale if loss == "mse" else y))


def test_huge_logits_give_the_exact_loss(backend):
    net = backend.net(4, 9, 3)
    net.readout[:, -1] = torch.tensor([1e4, -1e4, 0])
    data = make_data(net, 4, 3)
    expected = oracle_of(net).learn(**data).loss
    result = net.learn(**data)
    assert all_finite(net, result)
    assert_close(result.loss, expected, 1e-5)


def wave(steps, start=0):
    """Inputs, and their next values as targets."""
    t = np.arange(start, start + steps + 1)[:, None, None]
    series = np.sin(t / 5) + 0.5 * np.sin(t / 13)
    return series[:-1].copy(), series[1:].copy()


@pytest.fixture
def streaming(kernel):
    """A net that has learnt the wave, and its error on it."""
    net = kernel.net(1, 32, 1, loss="mse", lr=0.01)
    net.learn(*wave(20_000))
    error = net.learn(*wave(1000)).loss
    assert error < 0.01
    return net, error


@pytest.mark.long
def test_targets_met_exactly_for_long_stay_finite_and_leave_denormals_enabled(kernel):
    net = kernel.net(2, 16, 1, loss="mse")
    net.learn(**make_data(net, 10, 1))
    net.readout.zero_()
    result = net.learn(np.zeros((100_000, 1, 2)), np.zeros((100_000, 1, 1)))
    assert result.loss == 0
    assert all_finite(net, result)
    assert np.float32(1e-38) / np.float32(4) > 0


@pytest.mark.long
def test_the_model_survives_a_stuck_sensor(streaming):
    net, error = streaming
    before = net.weight_l0.clone()
    net.learn(np.full((100_000, 1, 1), 0.7), np.full((100_000, 1, 1), 0.7))
    assert_close(net.weight_l0, before, 0.05)
    assert net.learn(*wave(1000)).loss < 2 * error


@pytest.mark.long
@pytest.mark.parametrize(("span", "factor"), [(1, 1e6), (2000, 1e3), (2000, 1e-3)])
def test_the_model_recovers_from_an_outlier_or_a_change_of_scale(streaming, span, factor):
    net, error = streaming
    x, y = wave(span + 4100)
    x[100 : 100 + span] *= factor
    y[99 : 99 + span] *= factor
    state = net.learn(x, y).state
    assert net.learn(*wave(1000, len(x)), state).loss < 3 * error
