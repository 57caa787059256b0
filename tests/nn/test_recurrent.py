"""ck.Recurrent, against autograd through the cells' equations."""

import copy
from dataclasses import replace

import pytest
import torch

import cola_kernels as ck
from cola_kernels.cells import LIF
from tests.rnn_support import assert_all_close, both_passes, make_rnn, parts_of, twin
from tests.support import assert_close, assert_unchanged, snapshot
from tests.torch_cells import CELLS, unrolled

pytestmark = pytest.mark.interpreted_sample("every_cell", "radlif-cola")


def make(backend, cell, *sizes, **options):
    return make_rnn(backend, *(sizes or (3, 6)), kind=ck.Recurrent, cell=cell, dtype=torch.float64, **options)


def by_autograd(layer, inputs, state):
    (weights,), cell = layer.direction_weights(), layer.cell
    w_hh = weights.w_hh
    if w_hh is not None and not cell.self_connections:
        w_hh = w_hh * (1 - torch.eye(len(w_hh)))
    return unrolled(cell, inputs, weights.w_xh, w_hh, weights.b_xh, weights.constants, state)


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_every_cell_has_autograds_gradient(backend, cell):
    layer, inputs = make(backend, cell), 2 * torch.randn(7, 4, 3).double()
    plain, results = twin(layer), []
    with torch.no_grad():
        start = parts_of(plain(inputs)[1])
    for each in layer, plain:
        device = each.weight_ih_l0.device
        u, *state = (part.detach().to(device).requires_grad_() for part in (inputs, *start))
        if each is layer:
            outputs, final = layer(u, tuple(state) if cell.state else state[0])
        else:
            outputs, final = by_autograd(plain, u, [part[0] for part in state])
            final = tuple(part[None] for part in final)
        loss = sum((part * part.detach().cos()).sum() for part in (outputs, *parts_of(final)))
        leaves = [u, *state, *each.parameters()]
        results.append([outputs, *parts_of(final), *torch.autograd.grad(loss, leaves, materialize_grads=True)])
    assert results[1][0].any()
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, 1e-9)


@pytest.mark.parametrize(
    ("cell", "rule"), [("lru", "bptt"), ("radlif", "bptt"), ("radlif", "cola"), ("egru", "cola"), ("dense", "cola")]
)
def test_packed_stacks_in_both_directions_equal_the_reference(kernel, cell, rule):
    layer = make(kernel, CELLS[cell], 3, 18, rule=rule, num_layers=2, bidirectional=True)
    oracle, call = twin(layer), {"lengths": [2, 4, 1, 4], "gaps": True}
    assert_all_close(both_passes(layer, 4, 4, **call), both_passes(oracle, 4, 4, **call), 1e-9)
    assert_all_close(snapshot(layer), snapshot(oracle), 1e-9)


@pytest.mark.parametrize("cell", ["radlif", "egru"])
def test_cola_is_the_online_layers_rule(backend, cell):
    online = ck.OnlineRNN(3, 6, 2, cell=CELLS[cell], loss="mse", lr=0, readout_decay=0, backend="reference").double()
    layer, (hh, xh, bias) = make(backend, CELLS[cell], rule="cola"), online.weights()
    layer.load_state_dict({"weight_hh_l0": hh, "weight_ih_l0": xh, "bias_l0": bias}, strict=False)
    layer.set_constants(**dict(zip(layer.constants(), online.neurons[0], strict=True)))
    inputs, targets = (2 * torch.randn(9, 4, 3).double()).requires_grad_(), torch.randn(9, 4, 2).double()
    online.learn(inputs, targets).loss.backward()

    ours = backend.tensor(inputs.detach()).requires_grad_()
    outputs = layer(ours)[0].cpu() @ online.readout[:, :-1].T
    ((outputs - targets).square().sum() / 2).backward()
    assert layer.mu.any()
    assert_close(layer.stats[0], online.stats[0, :6], 1e-8)
    assert_close(ours.grad / 36, inputs.grad, 1e-8)


def test_the_rate_penalty_joins_the_loss_in_training_mode(backend):
    cell = replace(CELLS["rlif"], rate_penalty=0.7, target_rate=0.1)
    layer, plain = make(backend, cell), make(backend, CELLS["rlif"])
    plain.load_state_dict(layer.state_dict())
    inputs = backend.tensor(3 * torch.randn(7, 4, 3).double())
    for strength in 0.7, 0:
        ours, theirs = (each.train(bool(strength))(inputs)[0] for each in (layer, plain))
        penalty = strength / 2 * (theirs.mean((0, 1)) - 0.1).square().sum()
        (actual,) = torch.autograd.grad(ours.mean(), layer.weight_ih_l0)
        assert_close(actual, torch.autograd.grad(theirs.mean() + penalty, plain.weight_ih_l0)[0], 1e-9)


def test_the_rate_penalty_is_refused_where_a_grad_scaler_would_drown_it():
    layer = ck.Recurrent(3, 6, LIF(rate_penalty=0.1))
    with torch.autocast("cpu", torch.float16), pytest.raises(ValueError, match="rate_penalty does not work in float16"):
        layer(torch.rand(4, 2, 3))


@pytest.mark.parametrize(
    ("cell", "rule", "learnt"),
    [
        (LIF(True), "bptt", ["lam", "beta", "a", "b"]),
        (LIF(), "bptt", ["lam"]),
        (LIF(learn_constants=False), "bptt", []),
        (LIF(), "cola", []),
        (LIF(learn_constants=True), "cola", ["lam"]),
        ("egru", "bptt", []),
    ],
)
def test_which_constants_learn(cell, rule, learnt):
    names = [name for name, each in ck.Recurrent(3, 6, cell, rule=rule).named_parameters() if each.requires_grad]
    assert names[3:] == [f"raw_{name}_l0" for name in learnt]


def test_constants_stay_in_range_whatever_the_optimiser_does():
    layer = ck.Recurrent(3, 6, LIF(True, tau=10))
    assert_close(layer.constants()["lam"], torch.full((6,), -0.1).exp(), 1e-6)
    for parameter in layer.parameters():
        parameter.data += 1e3 * torch.randn_like(parameter)
    for constant in layer.cell.constants:
        values = layer.constants()[constant.name]
        assert constant.low <= values.min() and values.max() <= constant.high


def test_constants_are_set_by_value_and_checked():
    layer = ck.Recurrent(3, 2, "rlif", num_layers=2)
    layer.set_constants(1, lam=[0.5, 1])
    assert layer.constants(1)["lam"].tolist() == [0.5, 1]
    before = snapshot(layer)
    for values, message in ({"lam": 20}, "lam is 20"), ({"beta": 0.9}, "'beta'"), ({"lam": [0.5] * 3}, "shape"):
        with pytest.raises(ValueError, match=message):
            layer.set_constants(**values)
    assert_unchanged(layer, before)
    with pytest.raises(RuntimeError, match="raw_beta_l0"):
        layer.load_state_dict(ck.Recurrent(3, 2, "radlif", num_layers=2).state_dict())


def test_a_narrow_layer_keeps_its_constants_and_its_state_in_fp32():
    layer, spikes = ck.Recurrent(3, 6, "lru"), torch.rand(5, 2, 3) < 0.5
    narrow = copy.deepcopy(layer).bfloat16()
    outputs, state = narrow(spikes, narrow(spikes)[1])
    assert (outputs.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(narrow.constants(), layer.constants(), rtol=0, atol=0)
    assert_close(outputs, layer(spikes.byte(), layer(spikes.float())[1])[0], 0.02)


def test_a_layer_made_without_memory_gets_the_same_first_weights():
    blank = ck.Recurrent(3, 6, "radlif", num_layers=2, gain=0.3, device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    blank.reset_parameters()
    torch.manual_seed(1)
    assert_unchanged(blank, snapshot(ck.Recurrent(**blank.config())))


def test_no_layer_of_a_spiking_stack_starts_silent():
    spikes, state = ck.Recurrent(100, 64, "radlif", num_layers=3)(torch.rand(60, 8, 100) < 0.1)
    assert 0.01 < spikes.mean() < 0.3 and state[0].shape == (3, 8, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": "lru", "hidden_size": 7}, "a multiple of 2"),
        ({"cell": "lru", "rule": "cola"}, "cannot train the cell LRU"),
        ({"cell": "izhikevich"}, "cell is 'izhikevich'"),
        ({"dropout": 0.5}, "acts between layers"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ck.Recurrent(**{"input_size": 3, "hidden_size": 8} | options)
