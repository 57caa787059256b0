"""The drop-ins as torch modules."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence
from torch.utils.checkpoint import checkpoint

import cola_kernels as ck
from tests.rnn_support import assert_all_close, both_passes, make_rnn
from tests.support import assert_close, assert_unchanged, snapshot


def trained(**options):
    layer = ck.RNN(3, 8, 2, bidirectional=True, **options)
    both_passes(layer, 5, 4)
    assert layer.mu.any() and layer.alpha.shape == (4, 8)
    return layer


@pytest.mark.parametrize("ours", [ck.RNN, ck.GRU, ck.LSTM])
def test_a_seed_gives_the_weights_of_the_stock_layer(ours):
    layers, nonlinearity = [], ["relu"] if ours is ck.RNN else []
    for kind in (ours, ours.stock):
        torch.manual_seed(3)
        layers.append(dict(kind(3, 8, 2, *nonlinearity, True, True, 0.1, True).named_parameters()))
    torch.testing.assert_close(*layers, rtol=0, atol=0)


@pytest.mark.parametrize("kind", [ck.GRU, ck.LSTM])
def test_a_gated_layers_state_dict_loads_strictly_in_both_directions(kind):
    ours, stock, other = (each(3, 8, 2, bidirectional=True) for each in (kind, kind.stock, kind))
    stock.load_state_dict(ours.state_dict())
    other.load_state_dict(stock.state_dict())
    assert_unchanged(other, snapshot(ours))


def test_what_a_gated_layer_lacks_is_refused_by_name():
    with pytest.raises(ValueError, match="proj_size is 4"):
        ck.LSTM(3, 8, proj_size=4)
    with pytest.raises(ValueError, match="rule is 'cola', which cannot train the cell GRU"):
        ck.GRU(3, 8, rule="cola")
    with pytest.raises(TypeError, match=r"expected the tuple \(h, c\)"):
        ck.LSTM(3, 8)(torch.zeros(5, 4, 3), torch.zeros(1, 4, 8))


@pytest.mark.parametrize("assign", [False, True])
def test_strictly_loads_a_stock_state_dict_and_starts_its_statistics_afresh(assign):
    model, stock = nn.Sequential(trained()), nn.Sequential(nn.RNN(3, 8, 2, bidirectional=True))
    state = stock.state_dict()
    model.load_state_dict(state, assign=assign)
    assert not model[0].stats.any() and "0.stats" not in state
    torch.testing.assert_close(model[0].to_torch().state_dict(), stock[0].state_dict(), rtol=0, atol=0)


def test_loading_other_parts_of_a_model_keeps_the_statistics():
    model = nn.Sequential(trained(), nn.Linear(2, 2))
    before = snapshot(model[0])
    model.load_state_dict({"1.bias": torch.zeros(2)}, strict=False)
    assert_unchanged(model[0], before)


def through_a_file(layer, path):
    ck.save(layer, path)
    return ck.load(path)


def through_a_state_dict(layer, _):
    other = type(layer)(**layer.config())
    other.load_state_dict(layer.state_dict())
    return other


@pytest.mark.parametrize(
    "duplicate",
    [
        through_a_file,
        through_a_state_dict,
        lambda layer, _: copy.deepcopy(layer),
        lambda layer, _: pickle.loads(pickle.dumps(layer)),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: trained(mu_max=0.5, nonlinearity="relu", batch_first=True),
        lambda: ck.LSTM(3, 8, 2, bias=False),
        lambda: ck.Recurrent(3, 8, ck.cells.LIF(True, 0.2), bidirectional=True),
        lambda: ck.Recurrent(3, 8, "egru", rule="cola", num_layers=2, rho_mu=0.5),
        lambda: ck.Recurrent(3, 8, "lru"),
    ],
    ids=["rnn", "lstm", "lif", "egru", "lru"],
)
def test_a_copy_goes_on_learning_alike(make, duplicate, tmp_path):
    layer = make()
    other = duplicate(layer, tmp_path / "layer")
    assert other.config() == layer.config()
    assert_all_close(both_passes(other, 4, 3), both_passes(layer, 4, 3), 0)
    assert_unchanged(other, snapshot(layer))


def test_a_pickle_names_only_public_classes():
    spiking = ck.Recurrent(3, 8, "radlif", rule="cola")
    traces = spiking.initial_traces(2)
    spiking(torch.rand(4, 2, 3), traces=traces)
    data = pickle.dumps([ck.RNN(3, 8), ck.GRU(3, 8), ck.LSTM(3, 8), spiking, traces])
    assert b"cola_kernels" in data and b"cola_kernels." not in data


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_statistics_stay_at_least_fp32(dtype):
    layer = trained()
    before, expected = layer.stats.clone(), both_passes(copy.deepcopy(layer), 5, 4)
    layer.to(dtype)
    assert layer.stats.dtype == torch.promote_types(dtype, torch.float32) and layer.stats.float().equal(before)
    actual = both_passes(layer, 5, 4)
    assert {tensor.dtype for tensor in actual.values()} == {dtype}
    assert_all_close(actual, expected, 4 * max(torch.finfo(dtype).eps, 1e-5))


def test_statistics_move_in_the_backward_pass_of_training_mode_alone(backend):
    layer = make_rnn(backend, 3, 8)
    output, _ = layer(backend.tensor(torch.randn(5, 4, 3)))
    assert not layer.stats.any()
    output.sum().backward()
    before = snapshot(layer)
    assert layer.mu.any()
    both_passes(layer.eval(), 5, 4)
    assert_unchanged(layer, before)


def test_evaluation_mode_uses_mu_as_it_stands(backend):
    layer = make_rnn(backend, 3, 8).eval()
    layer.mu.uniform_(-0.9, 0.9)
    output, _ = layer(backend.tensor(torch.randn(5, 4, 3)))
    output.sum().backward()
    slope = 1 - output**2
    assert_close(layer.bias_ih_l0.grad, (slope / (1 - layer.mu * slope)).sum((0, 1)), 1e-5)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 1e30])
@pytest.mark.parametrize("step", [0, 2])
def test_statistics_survive_a_gradient_that_is_not_finite(backend, bad, step):
    layer = make_rnn(backend, 3, 8, bidirectional=True)
    both_passes(layer, 5, 4)
    before = snapshot(layer)
    g = backend.tensor(torch.randn(5, 4, 16))
    g[1, 1] = 0  # so step 0 of this row has no neighbour, and reaches no statistic
    g[step, 1, 3] = bad
    layer(backend.tensor(torch.randn(5, 4, 3)))[0].backward(g)
    if bad != 1e30:
        assert not layer.weight_ih_l0.grad.isfinite().all()
    if bad != 1e30 or step:  # the square of 1e30 overflows
        assert_unchanged(layer, before)


def test_two_calls_share_one_backward_pass(backend):
    layer = make_rnn(backend, 3, 8, mu_max=0)
    first, second = backend.tensor(torch.randn(2, 5, 4, 3))
    apart = [torch.autograd.grad(layer(inputs)[0].sum(), layer.weight_hh_l0)[0] for inputs in (first, second)]
    (layer(first)[0].sum() + layer(second)[0].sum()).backward()
    assert_close(layer.weight_hh_l0.grad, sum(apart), 1e-5)


def test_the_two_biases_have_gradients_of_their_own():
    layer = trained()
    layer.bias_ih_l0.grad.zero_()
    assert layer.bias_hh_l0.grad.any()


def test_a_frozen_layer_passes_gradients_on(backend):
    layer = make_rnn(backend, 3, 8)
    expected = both_passes(copy.deepcopy(layer), 5, 4)["inputs.grad"]
    assert_close(both_passes(layer.requires_grad_(False), 5, 4)["inputs.grad"], expected, 1e-6)


def test_activation_checkpointing_changes_nothing():
    layer, inputs = trained(), torch.randn(5, 4, 3)
    other = copy.deepcopy(layer)
    layer.zero_grad()
    layer(inputs)[0].sum().backward()
    checkpoint(other, inputs, use_reentrant=False)[0].sum().backward()
    assert other.stats.equal(layer.stats) and other.weight_hh_l0.grad.equal(layer.weight_hh_l0.grad)


def replace_with_a_view(layer):
    layer.weight_hh_l0 = nn.Parameter(layer.weight_hh_l0.detach().T)


def share(layer):
    layer.weight_hh_l1 = layer.weight_ih_l1


@pytest.mark.parametrize(
    "change",
    [
        replace_with_a_view,
        share,
        lambda layer: prune.l1_unstructured(layer, "weight_hh_l0", 0.5),
        lambda layer: parametrizations.weight_norm(layer, "weight_hh_l0"),
    ],
)
def test_weights_may_be_views_shared_or_computed(backend, change):
    layer = make_rnn(backend, 3, 8, 2, rule="bptt", dtype=torch.float64)
    stock = layer.to_torch()
    change(layer), change(stock)
    assert_all_close(both_passes(layer, 5, 4), both_passes(stock, 5, 4), 1e-10)


@pytest.mark.parametrize("rule", ["cola", "bptt"])
def test_a_weight_changed_before_the_backward_pass_is_noticed(rule):
    layer = ck.RNN(3, 8, rule=rule)
    output, _ = layer(torch.randn(5, 4, 3))
    with torch.no_grad():
        layer.weight_hh_l0 += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_second_derivative_is_refused():
    inputs = torch.randn(5, 4, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ck.RNN(3, 8, rule="bptt")(inputs)[0].sum(), inputs, create_graph=True)


def test_shapes_come_through_on_the_meta_device():
    output, h_n = ck.RNN(3, 8, 2, bidirectional=True, device="meta")(torch.empty(5, 4, 3, device="meta"))
    assert (output.shape, h_n.shape) == ((5, 4, 16), (4, 4, 8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.zeros(5, 4, 2)], "2 features, expected input_size = 3"),
        ([torch.zeros(5, 4, 1, 3)], "expected 2 or 3 dimensions"),
        ([torch.zeros(5, 4, 3).double()], r"use input.to\(torch.float32\)"),
        ([torch.zeros(5, 4, 3).byte()], r"use input.to\(torch.float32\)"),
        ([torch.zeros(5, 4, 3), torch.zeros(1, 3, 8)], r"expected \[1, 4, 8\]"),
        ([torch.zeros(5, 3), torch.zeros(1, 1, 8)], r"expected \[1, 8\]"),
        ([torch.zeros(5, 4, 3), torch.zeros(1, 4, 8, device="meta")], "hx is on meta"),
    ],
)
def test_bad_calls_raise_what_the_stock_layer_raises(arguments, message):
    with pytest.raises((ValueError, RuntimeError)) as stock:
        nn.RNN(3, 8)(*arguments)
    with pytest.raises(stock.type, match=message):
        ck.RNN(3, 8)(*arguments)


@pytest.mark.parametrize("sizes", [[2, 2], [2, 3, 1], [4, 3, -1], [6, 0]])
def test_batch_sizes_that_do_not_fit_the_data_are_refused(sizes):
    with pytest.raises(ValueError, match="batch_sizes is"):
        ck.RNN(3, 8)(PackedSequence(torch.zeros(6, 3), torch.tensor(sizes)))


def test_a_replaced_tensor_that_does_not_fit_is_refused():
    layer = ck.RNN(3, 8)
    layer.stats = layer.stats.double()
    with pytest.raises(ValueError, match=r"stats are torch\.float64"):
        both_passes(layer, 5, 4)
    layer.weight_hh_l0 = nn.Parameter(torch.zeros(8, 7))
    with pytest.raises(RuntimeError, match=r"expected \[8, 8\]"):
        both_passes(layer, 5, 4)


@pytest.mark.parametrize("options", [{"rule": "rtrl"}, {"mu_max": 1}, {"nonlinearity": "gelu"}, {"backend": "cuda"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ck.RNN(3, 8, **options)
