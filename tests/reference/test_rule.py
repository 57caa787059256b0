"""The reference against things that it shares no code with."""

from itertools import pairwise

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_kernels.reference import LoopGain, Settings, Signal, track_loop_gain
from tests.support import assert_close, make_data


def fit(signals, units):
    gain, paired = LoopGain(*np.zeros((6, units))), np.ones(len(signals[0].s), bool)
    for prev, now in pairwise(signals):
        track_loop_gain(gain, now, prev, paired, Settings())
    return gain


def test_alpha_recovers_the_coefficient_of_a_noisy_autoregression():
    rng, alpha = np.random.default_rng(0), np.array([-0.7, 0.0, 0.3, 0.9])
    delta, signals = np.zeros((256, 4)), []
    for _ in range(1000):
        delta = alpha * delta + rng.standard_normal(delta.shape)
        signals.append(Signal(delta, delta, np.ones_like(delta)))
    np.testing.assert_allclose(fit(signals, 4).alpha, alpha, atol=0.01)


@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_alpha_and_mu_recover_a_signal_that_obeys_the_papers_assumptions(scale):
    rng = np.random.default_rng(0)
    alpha, mu = np.array([0.9, -0.8, 0.95]), np.array([0.5, -0.3, 0.85])
    delta, signals = scale * rng.standard_normal((16, 3)), []
    for _ in range(30):
        delta, slope = alpha * delta, rng.uniform(0.1, 1, delta.shape)
        signals.append(Signal(delta - mu * slope * delta, delta, slope))  # delta = s + slope mu delta
    gain = fit(signals, 3)
    np.testing.assert_allclose(gain.alpha, alpha, rtol=1e-9)
    np.testing.assert_allclose(gain.mu, mu, rtol=1e-9)


@pytest.mark.parametrize("num_layers", [1, 3])
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_one_plain_step_without_mu_is_autograds_gradient(loss, num_layers):
    options = {"loss": loss, "num_layers": num_layers, "update": "sgd", "lr": 0.3, "mu_max": 0}
    net = ck.OnlineRNN(5, 7, 3, **options, backend="reference", dtype=torch.float64)
    state = net.learn(**make_data(net, 4, 6, seed=1)).state
    x, y = (torch.as_tensor(value) for value in make_data(net, 1, 6).values())
    ours, theirs = x.double().requires_grad_(), x.double().requires_grad_()

    rnn, head = net.to_torch()
    o = head(rnn(theirs, net.state_parts(state)["h"].contiguous())[0])[0]
    expected = ((o - y[0]) ** 2).sum(1).mean() / 2 if loss == "mse" else torch.nn.functional.cross_entropy(o, y[0])
    expected.backward()
    trained = [p for name, p in [*rnn.named_parameters(), *head.named_parameters()] if "bias_hh" not in name]
    torch.optim.SGD(trained, lr=0.3).step()

    result = net.learn(ours, y, state)
    result.loss.backward()
    assert_close(result.loss, expected, 1e-13)
    assert_close(ours.grad, theirs.grad, 1e-12)
    for weight, stepped in zip(net.parameters(), ck.OnlineRNN.from_torch(rnn, head).parameters(), strict=True):
        assert_close(weight, stepped, 1e-13)


def test_a_first_normalised_step_has_the_size_worked_out_by_hand():
    net = ck.OnlineRNN(1, 1, 1, loss="mse", lr=0.1, weight_decay=0.5, backend="reference", dtype=torch.float64)
    net.weight_l0[:, 0] = torch.tensor([0.25, 0.0, 0.0])
    net.readout[0] = torch.tensor([2.0, 1.0])
    net.learn([[[3.0]]], [[[0.5]]])
    # h = 0, o = 1, e = 0.5 and delta = 1; |[h_prev u 1]|^2 = 10 and |[h 1]|^2 = 1.
    rate = 0.1 * (0.25 / 0.26) ** 0.5
    shrink = 1 - 0.5 * rate
    np.testing.assert_allclose(net.weight_l0[:, 0], [0.25 * shrink, -0.3 * rate, -0.1 * rate])
    np.testing.assert_allclose(net.readout[0], [2 * shrink, 1 - rate])
