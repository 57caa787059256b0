"""Every fused back end against the reference.

A spike flips on rounding when a potential is close to the threshold. So spiking cells are compared in float64, and in
fp32 on data that keeps clear of it.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cola_kernels.cells import LIF, LRU, Tanh
from cola_kernels.spec.design import NORMS
from tests.support import TOLERANCE, assert_close, assert_matches_reference, make_data, oracle_of

ALL_MASKS = {"lengths": True, "resets": True, "gaps": True, "weights": True, "lr": True}


@pytest.mark.parametrize(
    ("T", "B", "D", "H", "K"),
    [(1, 1, 1, 1, 1), (9, 1, 1, 8, 1), (1, 5, 3, 17, 2), (8, 3, 7, 100, 10), (6, 19, 28, 129, 33)],
)
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
@pytest.mark.interpreted_sample("1-1-1-1-1", "mse-1-5-3-17-2", "cross_entropy-8-3-7-100-10")
def test_sizes_down_to_one_and_odd_sizes(kernel, loss, T, B, D, H, K):
    net = kernel.net(D, H, K, loss=loss)
    assert_matches_reference(net, make_data(net, T, B))


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({"update": "sgd"}, {}),
        ({"update": "sgd", "weight_decay": 0.5, "loss": "mse"}, ALL_MASKS),
        ({"tokens": True}, {}),
        ({"tokens": True, "weight_decay": 3.0}, ALL_MASKS),
        ({"mu_max": 0.0}, {"per_sequence": True}),
        ({"loss": "mse"}, {"per_sequence": True, "lengths": True, "gaps": True}),
        ({"readout_decay": 0.6, "readout_lr_ratio": 0.3, "rho_alpha": 0.7, "rho_mu": 0.5, "alpha_max": 0.2}, ALL_MASKS),
        ({"num_layers": 3}, ALL_MASKS),
        ({"dtype": torch.float64, "loss": "mse"}, ALL_MASKS),
        ({"dtype": torch.float64, "cell": "rlif"}, {"per_sequence": True}),
        ({"dtype": torch.float64, "cell": "radlif", "tokens": True}, ALL_MASKS),
        ({"dtype": torch.float64, "cell": "radlif", "num_layers": 2}, {"lengths": True}),
        ({"dtype": torch.float64, "cell": "egru"}, ALL_MASKS),
        ({"dtype": torch.float64, "cell": "egru", "tokens": True, "num_layers": 2, "weight_decay": 3.0}, {}),
        ({"loss": "bce"}, {"per_sequence": True, "gaps": True}),
        ({"loss": "gaussian"}, ALL_MASKS),
        ({"num_layers": 3, "layer_lr_ratios": [0.5, 0, 2], "readout_lr_ratio": 0}, ALL_MASKS),
        (
            {"dtype": torch.float64, "cell": LIF(True, 0.7, reset="zero", surrogate="arctan", rate_penalty=0.3)},
            ALL_MASKS,
        ),
    ],
    ids=lambda value: ",".join(value),
)
def test_options_over_two_calls(kernel, options, masks):
    net = kernel.net(11, 20, 4, **options)
    state = assert_matches_reference(net, make_data(net, 12, 5, **masks)).state
    assert_matches_reference(net, make_data(net, 4, 5, seed=1, **masks), state)


@pytest.mark.parametrize(
    ("cells", "widths", "options", "masks"),
    [
        (["lru", Tanh(recurrent=False)], [18, 35], {"sequence_loss": "last"}, {"per_sequence": True, "lengths": True}),
        (["tanh", LRU(9, "log"), "egru", "radlif"], [17, 38, 5, 20], {}, ALL_MASKS),
        (
            [LIF(recurrent=False, surrogate="boxcar", surrogate_width=3), LIF(surrogate="fast_sigmoid")],
            [21, 9],
            {"tokens": True},
            {},
        ),
    ],
    ids=["memory", "unlike", "feed-forward"],
)
@pytest.mark.interpreted_sample("-memory", "-unlike")
def test_stacks_of_unlike_cells_and_widths(kernel, cells, widths, options, masks):
    net = kernel.net(7, widths, 3, cell=cells, dtype=torch.float64, **options)
    data = make_data(net, 9, 4, **masks)
    state = assert_matches_reference(net, data).state
    expected = oracle_of(net).learn(**data, state=state.cpu())
    assert_close(net.learn(**data, state=state, return_outputs=False).state, expected.state, 1e-10)


@pytest.mark.parametrize("options", [{}, {"tokens": True, "weight_decay": 0.5}], ids=["dense", "tokens"])
@pytest.mark.interpreted_sample("dense")
def test_an_old_net_takes_its_snapshots_far_apart(kernel, options):
    net = kernel.net(30, 20, 3, dtype=torch.float64, **options)
    net.learn(**make_data(net, 12, 2))
    net.norms[NORMS.index("age")] = 200
    assert_matches_reference(net, make_data(net, 3, 2, seed=1))
    assert_matches_reference(net, make_data(net, 10, 2, seed=2))


@pytest.mark.parametrize("cell", ["rlif", "radlif", "egru"])
def test_spiking_cells_in_fp32(kernel, cell):
    net = kernel.net(30, 20, 4, cell=cell)
    data = make_data(net, 10, 3)
    assert oracle_of(net).record(data["inputs"]).hidden.count_nonzero() > 10
    assert_matches_reference(net, data)


def test_a_long_sequences_label_is_weighted_down(kernel):
    net = kernel.net(3, 8, 3)
    assert_matches_reference(net, make_data(net, 45, 2, per_sequence=True) | {"lengths": [45, 30]})


@pytest.mark.parametrize(
    ("cell", "num_layers"),
    [("tanh", 1), ("rlif", 1), ("radlif", 2), ("egru", 1), (["lru", "gru", "lstm", "rlif"], 4)],
    ids=str,
)
def test_inference_and_recorded_activity(kernel, cell, num_layers):
    dtype = torch.float32 if cell == "tanh" else torch.float64
    net = kernel.net(9, 22, 3, cell=cell, num_layers=num_layers, dtype=dtype)
    first = make_data(net, 6, 4)
    state = net.learn(**first).state if net.rule == "cola" else net(first["inputs"])[1]
    data = make_data(net, 10, 4, seed=1, lengths=True, resets=True)
    del data["targets"]
    recorded, expected = net.record(**data, state=state), oracle_of(net).record(**data, state=state.cpu())
    assert expected.hidden.any()
    for name, actual, wanted in zip(recorded._fields, recorded, expected, strict=True):
        if wanted is not None:
            assert_close(actual, wanted, TOLERANCE[dtype], name)
    torch.testing.assert_close(net(**data, state=state), recorded[:2])


@pytest.mark.parametrize("cell", ["tanh", ["tanh", "tanh"], ["lru", "egru"]], ids=str)
def test_the_gradient_of_the_inputs(kernel, cell):
    net = kernel.net(6, 18, 3, cell=cell)
    data = make_data(net, 9, 3, **ALL_MASKS)
    gradients = []
    for each in (oracle_of(net), net):
        inputs = torch.tensor(data["inputs"], device=each.stats.device, requires_grad=True)
        each.learn(**data | {"inputs": inputs}).loss.backward()
        gradients.append(inputs.grad)
    assert_close(gradients[1], gradients[0], TOLERANCE[torch.float32])


@st.composite
def cases(draw):
    sizes = draw(st.integers(1, 20)), draw(st.integers(2, 70)), draw(st.integers(2, 20))
    options = {
        "cell": draw(st.sampled_from(["tanh", "rlif", "radlif", "egru", Tanh(recurrent=False)])),
        "num_layers": draw(st.sampled_from([1, 1, 2])),
        "tokens": draw(st.booleans()),
        "loss": draw(st.sampled_from(["cross_entropy", "mse", "bce", "gaussian"])),
        "update": draw(st.sampled_from(["normalized", "sgd"])),
        "weight_decay": draw(st.sampled_from([0.0, 0.5])),
    }
    masks = {name: draw(st.booleans()) for name in ALL_MASKS}
    masks["per_sequence"] = not masks["resets"] and draw(st.booleans())
    return sizes, options, (draw(st.integers(1, 20)), draw(st.integers(1, 14))), masks, draw(st.integers(0, 999))


def check_case(kernel, case):
    sizes, options, shape, masks, seed = case
    torch.manual_seed(seed)
    net = kernel.net(*sizes, **options, dtype=torch.float64)
    assert_matches_reference(net, make_data(net, *shape, seed=seed, **masks))


@pytest.mark.interpreted_sample()
def test_random_sizes_and_options(kernel):
    examples = 8 if kernel.name == "triton" else 100  # each is interpreted, or compiled anew
    settings(max_examples=examples)(given(cases())(lambda case: check_case(kernel, case)))()
