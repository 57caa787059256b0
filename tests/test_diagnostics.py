import math

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_kernels.diagnostics import signal_figures
from tests.support import assert_unchanged, make_data, snapshot


def spike(v):
    """A step whose derivative is the triangle."""
    x = (v - 1).clamp(-1, 1)
    smooth = x - x * x.abs() / 2
    return (v > 1).double() + (smooth - smooth.detach())


def by_autograd(net, inputs, targets):
    """The true signal [L, T, B, H] and the layers' gradients, from the cells written out in full."""
    weights = [weight.detach().clone().requires_grad_() for weight in list(net.parameters())[:-1]]
    (T, B, _), H, kappa = inputs.shape, net.hidden_size, net.readout_decay
    zero = torch.zeros(B, H, dtype=torch.float64)
    states, r, sums, loss = [(zero, zero, zero)] * len(weights), zero, [], 0
    for u, y in zip(torch.as_tensor(inputs).double(), torch.as_tensor(targets), strict=True):
        for layer, weight in enumerate(weights):
            h, v, w = states[layer]
            sums.append(torch.cat([h, u], 1) @ weight[:-1] + weight[-1])
            if net.cell == "tanh":
                u = sums[-1].tanh()
            else:
                lam, beta, a, b = net.neurons[layer]
                w = beta * w + a * v + b * h
                v = lam * (v - h) + (1 - lam) * (sums[-1] - w)
                u = spike(v)
            states[layer] = u, v, w
        r = kappa * r + (1 - kappa) * u
        loss += torch.nn.functional.cross_entropy(r @ net.readout[:, :-1].T + net.readout[:, -1], y, reduction="sum")
    grads = torch.autograd.grad(loss, weights + sums)
    for grad in grads[: len(weights)] if net.cell != "tanh" else ():
        grad[:H].fill_diagonal_(0)
    return torch.stack(grads[len(weights) :]).view(T, -1, B, H).transpose(0, 1), grads[: len(weights)]


@pytest.mark.parametrize(("cell", "layers"), [("tanh", 1), ("tanh", 2), ("radlif", 2)])
def test_figures_equal_those_from_autograd_and_from_the_step_that_the_net_takes(cell, layers):
    net = ck.OnlineRNN(6, 12, 3, cell=cell, num_layers=layers, update="sgd", dtype=torch.float64)
    data = make_data(net, 30, 4)
    net.learn(**data, lr=0)
    found = ck.diagnose(net, **data)
    signal, gradients = by_autograd(net, **data)
    assert found[1:4] == pytest.approx(signal_figures(signal, torch.full((4,), 30)))

    before = [weight.clone() for weight in list(net.parameters())[:-1]]
    net.learn(**data, lr=1e-9)
    step = torch.cat([(old - new).flatten() for old, new in zip(before, net.parameters(), strict=False)])
    gradient = torch.cat([each.flatten() for each in gradients])
    assert found.cosine == pytest.approx(float(step @ gradient / step.norm() / gradient.norm()), abs=1e-4)


@pytest.mark.parametrize("update", ["sgd", "normalized"])
def test_the_cosine_is_that_of_the_real_update_where_few_rows_are_long(update):
    net = ck.OnlineRNN(6, 12, 3, update=update, weight_decay=0, dtype=torch.float64)
    (x, y), lengths = make_data(net, 30, 8).values(), [30] + [5] * 7
    y[5:, 1:] = -100
    net.learn(x, y, lengths=lengths, lr=0)
    found, before = ck.diagnose(net, x, y, lengths=lengths), net.weight_l0.clone()
    gradient = by_autograd(net, x, y)[1][0].flatten()
    net.learn(x, y, lengths=lengths, lr=1e-9)
    step = (before - net.weight_l0 - getattr(net, "weight_l0_lead", 0)).flatten()
    assert found.cosine == pytest.approx(float(step @ gradient / step.norm() / gradient.norm()), abs=1e-4)


@pytest.mark.parametrize("cell", ["egru", "lstm", ["lru", "tanh"], ck.cells.LIF(reset="zero")], ids=str)
def test_a_cell_that_is_not_linearised_is_refused(cell):
    net = ck.OnlineRNN(4, 8, 2, cell=cell)
    data = make_data(net, 5, 2)
    with pytest.raises(ValueError, match="linearised"):
        ck.diagnose(net, **data)
    with pytest.raises(ValueError, match="linearised"):
        ck.lyapunov_exponent(net, data["inputs"])


def test_figures_equal_least_squares_and_an_svd_of_each_sequence():
    signal, lengths = torch.randn(1, 20, 2, 5, dtype=torch.float64).cumsum(1), [20, 9]
    expected = []
    for row, length in enumerate(lengths):
        delta = signal[0, :length, row].numpy()
        residual = sum(np.polyfit(unit[:-1], unit[1:], 1, full=True)[1][0] for unit in delta.T)
        power = np.linalg.eigvalsh(delta.T @ delta)
        total = delta[1:].var(0).sum() * (length - 1)
        expected.append([1 - residual / total, power.max() / power.sum(), power.sum() ** 2 / (power**2).sum()])
    assert signal_figures(signal, torch.tensor(lengths)) == pytest.approx(np.mean(expected, 0))


def test_without_recurrence_the_one_step_gradient_is_exact():
    net = ck.OnlineRNN(4, 8, 2, gain=0, mu_max=0, loss="mse", update="sgd")
    found = ck.diagnose(net, **make_data(net, 10, 3))
    assert (found.cosine, found.cosine_mu0, found.mu_at_cap) == pytest.approx((1, 1, 0))


def test_a_new_net_has_its_mu_fitted_on_a_copy():
    net = ck.OnlineRNN(4, 16, 3)
    data, before = make_data(net, 30, 8, per_sequence=True), snapshot(net)
    with torch.inference_mode():
        found = ck.diagnose(net, **data)
    assert_unchanged(net, before)
    net.learn(**data, lr=0)
    assert found.mu_at_cap == float((net.mu.abs() == net.mu_max).float().mean()) > 0.5
    assert found == pytest.approx(ck.diagnose(net, **data), abs=1e-4)
    assert found.lyapunov == pytest.approx(ck.lyapunov_exponent(net, data["inputs"]), abs=1e-4)


def test_padding_and_batch_first_change_nothing():
    net = ck.OnlineRNN(4, 8, 3)
    data = make_data(net, 10, 3, per_sequence=True)
    expected = ck.diagnose(net, **data)
    padded = np.pad(data["inputs"], ((0, 5), (0, 1), (0, 0)), constant_values=np.nan).swapaxes(0, 1)
    net.batch_first = True
    assert ck.diagnose(net, padded, [*data["targets"], 99], lengths=[10, 10, 10, 0]) == pytest.approx(expected)


def test_tokens_equal_one_hot_inputs():
    net = ck.OnlineRNN(5, 8, 3, tokens=True, update="sgd")
    data = make_data(net, 12, 3, gaps=True, weights=True)
    expected = ck.diagnose(net, **data)
    dense = ck.OnlineRNN.from_torch(*net.to_torch(), update="sgd")
    assert ck.diagnose(dense, **data | {"inputs": np.eye(5)[data["inputs"]]}) == pytest.approx(expected)


def test_one_step_leaves_r2_undefined():
    net = ck.OnlineRNN(1, 1, 2)
    found = ck.diagnose(net, **make_data(net, 1, 1))
    assert math.isnan(found.ar1_r2) and found.evr1 == 1


def test_bad_input_is_named():
    net, inputs = ck.OnlineRNN(2, 4, 3), torch.zeros(5, 2, 2)
    with pytest.raises(ValueError, match=r"targets\[1\] is 3"):
        ck.diagnose(net, inputs, [0, 3])
    with pytest.raises(TypeError, match="from_torch"):
        ck.diagnose(torch.nn.RNN(2, 4), inputs, [0, 1])
