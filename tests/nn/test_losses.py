"""Every loss against torch's own, and what the new ones learn."""

import pytest
import torch
from torch.nn import functional

import cola_kernels as ck
from tests.support import assert_close, make_data

TORCH_LOSSES = {
    "cross_entropy": lambda o, y: functional.cross_entropy(o, y),
    "mse": lambda o, y: functional.mse_loss(o, y, reduction="sum") / 2 / len(o),
    "bce": lambda o, y: functional.binary_cross_entropy_with_logits(o, y, reduction="sum") / len(o),
    "gaussian": lambda o, y: functional.gaussian_nll_loss(o[:, :19], y, o[:, 19:].exp(), reduction="sum") / len(o),
}


@pytest.mark.parametrize("loss", TORCH_LOSSES)
def test_the_loss_and_its_gradient_are_torchs(backend, loss):
    net = backend.net(4, 9, 19, loss=loss, update="sgd", lr=1, dtype=torch.float64)
    net.readout.mul_(4)
    (x, y), bias = make_data(net, 1, 5).values(), net.readout[:, -1].clone()
    result = net.learn(x, y)
    outputs, y = result.outputs[0].cpu().requires_grad_(), torch.as_tensor(y[0])
    expected = TORCH_LOSSES[loss](outputs, y.double() if y.is_floating_point() else y)
    expected.backward()
    assert_close(result.loss, expected, 1e-12)
    assert_close(bias - net.readout[:, -1], outputs.grad.sum(0), 1e-12)


def test_bce_learns_independent_labels():
    x = torch.randn(3000, 8, 3)
    net = ck.OnlineRNN(3, 32, 3, loss="bce")
    net.learn(x[:2500], x[:2500] > 0)
    assert ((net(x[2500:])[0] > 0) == (x[2500:] > 0)).float().mean() > 0.95


def test_gaussian_learns_a_mean_and_a_variance_that_depend_on_the_inputs():
    x = torch.rand(5000, 8, 2) * 2 - 1
    deviation = 0.2 * x[..., 1:].exp()
    y = x[..., :1] + deviation * torch.randn(5000, 8, 1)
    net = ck.OnlineRNN(2, 32, 1, loss="gaussian")
    net.learn(x[:4500], y[:4500])
    mean, log_variance = net(x[4500:])[0].chunk(2, -1)
    assert (mean - x[4500:, :, :1]).abs().mean() < 0.05
    assert ((log_variance / 2).exp() / deviation[4500:]).log().abs().median() < 0.1


@pytest.mark.parametrize("loss", ["bce", "gaussian"])
@pytest.mark.parametrize("output", [-1e4, 1e4])
def test_huge_outputs_give_finite_results(backend, loss, output):
    net = backend.net(4, 9, 3, loss=loss)
    net.readout[:, -1] = output
    assert net.learn(**make_data(net, 4, 3)).loss.isfinite()


def test_a_gaussian_net_survives_targets_that_it_meets_exactly():
    net, x = ck.OnlineRNN(1, 16, 1, loss="gaussian"), torch.full((100_000, 1, 1), 0.7)
    net.learn(x, x)
    wave = torch.sin(torch.arange(20_001) / 7)[:, None, None]
    outputs = net.learn(wave[:-1], wave[1:]).outputs
    assert (outputs[-500:, :, :1] - wave[-500:]).abs().mean() < 0.1
