"""Bad input gets a clear error and changes nothing."""

import re

import numpy as np
import pytest
import torch

import cola_kernels as ck
from tests.support import make_data, refused


@pytest.mark.parametrize(
    ("options", "name", "position", "value"),
    [
        ({}, "inputs", (3, 1, 2), np.nan),
        ({}, "inputs", (4, 2, 3), -np.inf),
        ({}, "inputs", (0, 0, 0), 2e12),
        ({"tokens": True}, "inputs", (2, 1), 4),
        ({"tokens": True}, "inputs", (2, 1), -1),
        ({"tokens": True}, "inputs", (2, 1), 2**32),
        ({}, "targets", (4, 0), 3),
        ({}, "targets", (4, 0), -1),
        ({"loss": "mse"}, "targets", (1, 2, 0), np.inf),
        ({"loss": "mse"}, "targets", (1, 2, 0), -2e12),
        ({}, "step_weights", (2, 2), -1.0),
        ({}, "step_weights", (2, 2), np.nan),
        ({}, "lengths", (1,), 6),
        ({}, "lengths", (1,), -1),
        ({}, "lr", (3,), -0.1),
        ({}, "lr", (3,), np.inf),
        ({}, "state", (0, 0, 1, 5), np.nan),
    ],
)
def test_a_bad_value_is_named_by_its_position(backend, options, name, position, value):
    net = backend.net(4, 9, 3, **options)
    data = make_data(net, 5, 3, weights=True, lr=True) | {"lengths": np.full(3, 5), "state": net.initial_state(3)}
    data[name][position] = value
    refused(net, ValueError, f"{name}{list(position)} is", data)


def test_positions_are_in_the_callers_order_and_inference_checks_too(backend):
    net, x = backend.net(4, 9, 3, batch_first=True), np.zeros((2, 5, 4))
    refused(net, ValueError, "targets[1] is 3", {"inputs": x, "targets": [0, 3]})
    x[1, 4, 2] = np.nan
    with pytest.raises(ValueError, match=re.escape("inputs[1, 4, 2] is nan")):
        net(x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"inputs": np.zeros((5, 3, 7))}, ValueError, "inputs has 7 features, expected 4 ([T, B, 4])"),
        ({"inputs": np.zeros((5, 4))}, ValueError, "inputs has shape [5, 4], expected [T, B, 4]"),
        ({"inputs": torch.zeros(5, 3, 4, dtype=torch.cfloat)}, TypeError, "expected real numbers"),
        ({"inputs": "text"}, TypeError, "expected a tensor or an array of real numbers"),
        ({"inputs": torch.zeros(5, 3, 4, device="meta")}, ValueError, "inputs is on meta, expected cpu"),
        ({"targets": np.zeros((5, 3))}, TypeError, "expected integers: class ids"),
        ({"targets": np.zeros(5, int)}, ValueError, "targets has shape [5], expected [5, 3] or [3]"),
        ({"targets": None}, TypeError, "targets is None"),
        ({"targets": np.zeros(3, int), "resets": np.zeros((5, 3))}, ValueError, "one target per sequence"),
        ({"resets": np.zeros(5)}, ValueError, "resets has shape [5], expected [5, 3]"),
        ({"lengths": [1.5, 2, 3]}, TypeError, "lengths is torch.float64, expected integers"),
        ({"lengths": [1, 2]}, ValueError, "lengths has shape [2], expected [3]"),
        ({"step_weights": np.ones(3)}, ValueError, "step_weights has shape [3], expected [5] or [5, 3]"),
        ({"lr": np.ones(4)}, ValueError, "lr has shape [4], expected [5]"),
        ({"lr": float("nan")}, ValueError, "lr is nan"),
        ({"state": (1, 2)}, TypeError, "state is a tuple"),
        ({"state": ck.OnlineRNN(4, 9, 3).initial_state(2)}, ValueError, "this call's batch size of 3"),
        ({"state": ck.OnlineRNN(4, 8, 3).initial_state(3)}, ValueError, "the same cell and sizes"),
        ({"state": ck.OnlineRNN(4, 9, 3, cell="rlif").initial_state(3)}, ValueError, "the same cell and sizes"),
        ({"state": ck.OnlineRNN(4, 9, 3).initial_state(3).to("meta")}, ValueError, "state is on meta"),
    ],
)
def test_a_bad_argument_says_what_was_expected(change, error, message):
    net = ck.OnlineRNN(4, 9, 3)
    refused(net, error, message, make_data(net, 5, 3) | change)


def test_a_smaller_last_batch_just_works(backend):
    net = backend.net(4, 9, 3)
    assert [net.learn(**make_data(net, 2, B)).outputs.shape[1] for B in (5, 2)] == [5, 2]


@pytest.mark.parametrize(("loss", "lr"), [("mse", 1e3), ("cross_entropy", 1e30)])
def test_divergence_raises_and_leaves_the_weights(backend, loss, lr):
    net = backend.net(4, 9, 3, loss=loss, update="sgd", lr=lr)
    refused(net, FloatingPointError, "lower lr", make_data(net, 20, 3))


@pytest.mark.parametrize(
    "options",
    [
        {"cell": "relu"},
        {"loss": "l1"},
        {"update": "adam"},
        {"backend": "cuda"},
        {"num_layers": 0},
        {"lr": -1},
        {"gain": float("nan")},
        {"mu_max": 1},
        {"rho_mu": 1.5},
        {"readout_decay": 1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is .*expected"):
        ck.OnlineRNN(4, 9, 3, **options)


def test_a_setting_is_checked_when_it_is_changed():
    net = ck.OnlineRNN(4, 9, 3)
    with pytest.raises(ValueError, match="mu_max is 2"):
        net.mu_max = 2
    assert net.mu_max == 0.9


def test_a_replaced_weight_is_updated_where_it_lives_or_refused(backend):
    net = backend.net(9, 9, 3, num_layers=2)
    data, home = make_data(net, 3, 2), torch.full((2, 3, 10), 0.1, device=backend.device)
    net.readout = torch.nn.Parameter(home[1], requires_grad=False)
    net.learn(**data)
    assert (home[0] == 0.1).all()
    assert (home[1] != 0.1).all()

    for replacement in (home[0].T.contiguous().T, home[0, :2], home[0].double()):
        net.readout = torch.nn.Parameter(replacement, requires_grad=False)
        refused(net, ValueError, "expected contiguous torch.float32 [3, 10]", data)
    net.readout, net.weight_l1 = torch.nn.Parameter(home[1], requires_grad=False), net.weight_l0
    refused(net, ValueError, "share a weight", data)


@pytest.mark.parametrize(
    "rnn",
    [
        torch.nn.RNN(2, 3, nonlinearity="relu"),
        torch.nn.RNN(2, 3, bidirectional=True),
        torch.nn.LSTM(2, 3, proj_size=1),
        torch.nn.RNN(2, 4),
    ],
)
def test_stock_modules_without_an_equal_are_refused(rnn):
    with pytest.raises(ValueError, match=r"one-way tanh|takes 3 features"):
        ck.OnlineRNN.from_torch(rnn, torch.nn.Linear(3, 2))
