"""Every cell against things that it shares no code with: autograd for the gradient, snnTorch for the spikes.

With mu = 0, one plain step from a given state must be a step of gradient descent on that step's loss.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import cola_kernels as ck
from bench.peers import cells_torch
from tests.support import assert_close, make_data

LR = 1e4  # a step much smaller than the weights would lose digits when it is read off them
PLAIN = {"update": "sgd", "lr": LR, "mu_max": 0, "readout_lr_ratio": 1, "dtype": torch.float64}


def assert_descended(before, after, gradient):
    assert gradient.any()
    assert_close((before - after) / LR, gradient, 1e-11)


def leaves(*tensors):
    return [torch.as_tensor(tensor).detach().double().clone().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("num_layers", [1, 3])
@pytest.mark.parametrize("cell", ["rlif", "radlif"])
@pytest.mark.interpreted_sample("radlif")
def test_a_spiking_cells_step_is_autograds_gradient(backend, cell, num_layers):
    net = backend.net(20, 24, 3, cell=cell, num_layers=num_layers, **PLAIN)
    x, y = map(backend.tensor, make_data(net, 31, 6).values())
    state = net(x[:-1])[1]
    old, (ours, theirs, *weights, readout) = net.state_parts(state), leaves(x[-1:], x[-1], *net.parameters())

    u, off_diagonal = theirs, 1 - torch.eye(24, device=backend.device)
    for layer, (weight, (lam, beta, a, b)) in enumerate(zip(weights, net.neurons, strict=True)):
        s, v = old["h"][layer], old["v"][layer]
        current = s @ (off_diagonal * weight[:24]) + u @ weight[24:-1] + weight[-1]
        w = beta * old["w"][layer] + a * v + b * s if cell == "radlif" else 0
        u = cells_torch.spike(lam * (v - s) + (1 - lam) * (current - w) - 1)
    loss = cross_entropy((0.9 * old["r"][-1] + (1 - 0.9) * u) @ readout[:, :-1].T + readout[:, -1], y[-1])
    loss.backward()

    result = net.learn(ours, y[-1:], state)
    result.loss.backward()
    assert_close(result.loss, loss, 1e-12)
    assert_close(ours.grad[0], theirs.grad, 1e-11)
    for before, after in zip([*weights, readout], net.parameters(), strict=True):
        assert_descended(before, after, before.grad)


def test_egrus_step_is_autograds_gradient():
    net = ck.EGRU(5, 12, 3, **PLAIN)
    x, y = torch.randn(9, 6, 5).double(), torch.randint(3, (6,))
    state, model, before = net(x[:-1])[1], cells_torch.EGRU(net), copy.deepcopy(net)
    (ours, theirs), old = leaves(x[-1:], x[-1:]), net.state_parts(state)
    cross_entropy(model(theirs, (old["h"], old["r"], old["c"]))[0], y).backward()
    net.learn(ours, y, state).loss.backward()
    assert_close(ours.grad, theirs.grad, 1e-11)
    assert_descended(before.weight, net.weight, torch.cat([model.V.grad, model.W.grad, model.b.grad]))
    assert_descended(before.readout, net.readout, model.readout.grad)


def elaborate_encoder():
    shared = nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False)
    layers = nn.Conv2d(2, 4, 5), nn.BatchNorm2d(4), nn.ReLU(inplace=True), shared, nn.GroupNorm(1, 4), shared
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 36), nn.Unflatten(1, (4, 3, 3)))


@pytest.mark.parametrize("still", [True, False], ids=["still", "frame"])
@pytest.mark.parametrize("encoder", [lambda: None, elaborate_encoder], ids=["default", "own"])
def test_a_conv_rnns_step_is_autograds_gradient(encoder, still):
    net = ck.ConvRNN(2, 5, 3, encoder=encoder(), steps=1, encoder_lr_ratio=1, **PLAIN)
    x, y = torch.randn(4, 6, 2, 10, 9).double(), torch.randint(3, (6,))
    state, model, before = net(x[:-1])[1], cells_torch.ConvRNN(net), copy.deepcopy(net)
    ours, theirs = leaves(*[x[-1] if still else x[-1:]] * 2)
    cross_entropy(model(theirs, net.state_parts(state)["h"])[0], y).backward()
    net.learn(ours, y, state).loss.backward()
    assert_close(ours.grad, theirs.grad, 1e-11)
    assert_descended(before.weight, net.weight, model.K_hh.grad.permute(0, 2, 3, 1))
    assert_descended(before.input_weight, net.input_weight, model.K_xh.grad.permute(0, 2, 3, 1))
    assert_descended(before.bias, net.bias, model.b.grad)
    assert_descended(before.readout, net.readout, model.readout.grad)
    old, new, trained = (list(each.encoder.parameters()) for each in (before, net, model))
    flat = nn.utils.parameters_to_vector
    assert_descended(flat(old), flat(new), torch.cat([weight.grad.flatten() for weight in trained]))


def test_rlif_spikes_as_snntorchs_recurrent_leaky_neuron_does(backend):
    snntorch = pytest.importorskip("snntorch")
    net = backend.net(30, 40, 3, cell="rlif", gain=4, dtype=torch.float64)
    x = torch.as_tensor(make_data(net, 60, 5)["inputs"]).double()
    recording, lam = net.record(x.to(backend.device)), net.neurons[0, 0].cpu()
    hh, xh, bias = (weight.cpu() for weight in net.weights())

    # snnTorch takes the whole threshold off after the leak; a self-connection gives back what ours had leaked.
    layer = snntorch.RLeaky(lam, linear_features=40, threshold=1.0).double()
    layer.recurrent.weight.data = (1 - lam)[:, None] * (hh + torch.eye(40))
    layer.recurrent.bias.data = (1 - lam) * bias
    spikes = potential = torch.zeros(5, 40, dtype=torch.float64)
    for t, u in enumerate(x):
        spikes, potential = layer((1 - lam) * (u @ xh.T), spikes.double(), potential)
        assert torch.equal(recording.hidden[0, t].cpu(), spikes.double())
        assert_close(recording.potentials[0, t], potential, 1e-12)
    assert 0.02 < recording.rates.mean() < 0.5
