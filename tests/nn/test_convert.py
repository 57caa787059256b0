import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import cola_kernels as ck


def test_swaps_every_layer_and_keeps_what_hangs_on_it():
    shared, calls = nn.RNN(3, 8, 2, "relu", bidirectional=True).eval(), []
    shared.register_forward_hook(lambda module, *_: calls.append(type(module)))
    prune.l1_unstructured(shared, "weight_ih_l0", 0.5)
    model = nn.ModuleDict({"first": shared, "inner": nn.ModuleList([nn.LSTM(2, 2), shared])})
    parameters, inputs, random_state = list(model.parameters()), torch.randn(5, 4, 3), torch.get_rng_state()

    assert ck.convert(model, rule="bptt") is model
    assert torch.get_rng_state().equal(random_state)
    new = model["first"]
    assert new is model["inner"][1] and new.rule == "bptt" and not new.training
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(new(inputs), shared(inputs))
    assert calls == [ck.RNN, nn.RNN] and "stats" not in shared.state_dict()
    assert ck.convert(model)["first"] is new


def test_an_existing_optimiser_trains_the_new_layer():
    stock = nn.RNN(1, 8, dtype=torch.float64)
    optimiser, inputs = torch.optim.Adam(stock.parameters(), 0.02), torch.randn(10, 16, 1).double()
    layer, losses = ck.convert(stock), []
    for _ in range(60):
        optimiser.zero_grad()
        losses.append((layer(inputs)[0][..., :1] - inputs.tanh()).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert isinstance(layer, ck.RNN) and losses[-1] < losses[0] / 20


def test_swaps_gated_layers_and_gives_the_rule_to_the_plain_one_alone():
    model, inputs = nn.ModuleList([nn.GRU(3, 4, 2), nn.LSTM(3, 4, bias=False), nn.RNN(3, 4)]), torch.randn(5, 2, 3)
    expected, keys = [layer(inputs) for layer in model], list(model[:2].state_dict())
    ck.convert(model, rule="cola", mu_max=0.5)
    assert [(type(layer), layer.rule) for layer in model] == [(ck.GRU, "bptt"), (ck.LSTM, "bptt"), (ck.RNN, "cola")]
    torch.testing.assert_close([layer(inputs) for layer in model], expected)
    assert list(model[:2].state_dict()) == keys


def test_an_option_that_no_layer_takes_is_refused():
    with pytest.raises(ValueError, match="rule is 'cola'"):
        ck.convert(nn.LSTM(2, 2), rule="cola")


def test_a_projection_is_refused_and_nothing_changes():
    model = nn.Sequential(nn.GRU(2, 2), nn.LSTM(2, 4, proj_size=2))
    with pytest.raises(ValueError, match="1 has proj_size = 2"):
        ck.convert(model)
    assert type(model[0]) is nn.GRU


def test_a_subclass_is_refused_and_nothing_changes():
    class Mine(nn.RNN):
        pass

    model = nn.Sequential(nn.RNN(2, 2), Mine(2, 2))
    with pytest.raises(TypeError, match="1 is a Mine"):
        ck.convert(model)
    assert type(model[0]) is nn.RNN


def test_a_model_with_nothing_to_swap_is_refused():
    with pytest.raises(ValueError, match=r"holds no nn\.RNN"):
        ck.convert(nn.Sequential(nn.GRUCell(2, 2)))
