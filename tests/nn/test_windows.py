"""The rules "bptt" and "eprop" of OnlineRNN: every back end against the reference, the hard inputs included.

"products" is the torch code that makes windows for the GPU, here on the reference's scans.
"""

import copy
import pickle
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import cola_kernels as ck
from cola_kernels.cells import LIF, LRU, Tanh
from cola_kernels.ops.online import call
from cola_kernels.ops.scan import oracle, windows
from cola_kernels.spec.design import NORMS
from cola_kernels.spec.online import Batch
from tests.support import (
    TOLERANCE,
    TRITON,
    Backend,
    assert_close,
    assert_matches_reference,
    assert_unchanged,
    make_data,
    oracle_of,
    refused,
    snapshot,
)
from tests.torch_cells import CELLS

pytestmark = pytest.mark.interpreted_sample("lstm, tokens", "spikes", "gru-eprop", "divergence")

ALL_MASKS = {"lengths": True, "resets": True, "gaps": True, "weights": True, "lr": True}
DOUBLE = {"dtype": torch.float64}
rules = pytest.mark.parametrize("rule", ["bptt", "eprop"])


@pytest.fixture(params=["products", Backend("cpp"), TRITON], ids=lambda each: getattr(each, "name", each))
def engine(request, monkeypatch):
    if request.param is TRITON:
        pytest.importorskip("triton")
    if request.param != "products":
        return request.param
    monkeypatch.setattr(call, "cpu", SimpleNamespace(run=partial(windows.run, oracle)))
    monkeypatch.setattr("cola_kernels.nn.calls.try_short", lambda *_: None)
    return Backend("cpp")


@pytest.mark.parametrize(
    ("cell", "rule", "T", "B", "D", "H", "K"),
    [
        ("lstm", "eprop", 1, 1, 1, 1, 2),
        ("gru", "eprop", 9, 1, 1, 8, 3),
        ("lstm", "bptt", 6, 5, 3, 17, 2),
        ("tanh", "bptt", 5, 19, 28, 129, 33),
        pytest.param("gru", "bptt", 8, 3, 7, 100, 10, marks=pytest.mark.full),
    ],
)
def test_sizes_down_to_one_and_odd_sizes_in_fp32(engine, cell, rule, T, B, D, H, K):
    """Adam's very first step is the gradient's sign, which rounding decides near 0. So the moments start warm."""
    net = engine.net(D, H, K, cell=cell, rule=rule, window=4)
    for moments in net.weight_l0_moments, net.readout_moments:
        moments[1] = 1e-6
    assert_matches_reference(net, make_data(net, T, B))


CASES = {
    "lstm, tokens": ({"cell": "lstm", "tokens": True, "weight_decay": 0.5}, ALL_MASKS),
    "gru, sgd": ({"cell": "gru", "update": "sgd", "loss": "mse", "weight_decay": 0.5}, ALL_MASKS),
    "spikes": ({"cell": LIF(True, 0.3, rate_penalty=0.3, target_rate=0.1), "num_layers": 2}, ALL_MASKS),
    "fixed constants": ({"cell": LIF(threshold=0.3, learn_constants=False), "loss": "bce"}, {"per_sequence": True}),
    "memory": ({"cell": [LRU(9), Tanh(recurrent=False)], "sequence_loss": "last"}, {"per_sequence": True}),
    "last steps": ({"cell": "gru", "sequence_loss": "last", "loss": "mse"}, {"per_sequence": True, "lengths": True}),
    "ramp": ({"cell": "tanh", "readout_decay": 0.5}, {"per_sequence": True, "lengths": True, "gaps": True}),
    "frozen": ({"cell": ["lru", "gru", "egru"], "layer_lr_ratios": [0.5, 0, 2], "readout_lr_ratio": 0}, ALL_MASKS),
    "frozen below": ({"cell": ["lru", "lstm"], "layer_lr_ratios": [0, 1], "loss": "gaussian"}, ALL_MASKS),
}


@pytest.mark.parametrize("rule", [pytest.param("bptt", marks=pytest.mark.full), "eprop"])
@pytest.mark.parametrize(("options", "masks"), CASES.values(), ids=CASES)
def test_options_over_two_calls(engine, options, masks, rule):
    net = engine.net(5, 18, 4, rule=rule, window=3, **options, **DOUBLE)
    state = assert_matches_reference(net, make_data(net, 7, 4, **masks)).state
    assert_matches_reference(net, make_data(net, 4, 4, seed=1, **masks), state)


@rules
def test_the_gradient_of_the_inputs_through_layers_of_unlike_widths(engine, rule):
    net = engine.net(3, [6, 19, 5], 3, cell=["lru", "lstm", "gru"], rule=rule, window=3, layer_lr_ratios=[0, 1, 1])
    data, gradients = make_data(net, 7, 3, **ALL_MASKS), []
    data["lr"][2] = 0
    for each in (oracle_of(net), net):
        inputs = torch.tensor(data["inputs"], device=each.stats.device, requires_grad=True)
        each.learn(**data | {"inputs": inputs}).loss.backward()
        gradients.append(inputs.grad)
    assert_close(gradients[1], gradients[0], TOLERANCE[torch.float32])


def test_inference_and_recorded_activity_after_learning(engine):
    net = engine.net(5, [6, 9], 3, cell=["gru", CELLS["radlif"]], rule="eprop", window=2, **DOUBLE)
    state = net.learn(**make_data(net, 4, 3)).state
    data = make_data(net, 5, 3, seed=1, lengths=True, resets=True)
    del data["targets"]
    recorded, expected = net.record(**data, state=state), oracle_of(net).record(**data, state=state.cpu())
    for name in ("outputs", "state", "hidden", "potentials"):
        assert_close(getattr(recorded, name), getattr(expected, name), 1e-10, name)
    torch.testing.assert_close(net(**data, state=state), recorded[:2])


def test_an_old_net_takes_its_snapshots_far_apart(engine):
    net = engine.net(4, 6, 3, cell="gru", window=1, **DOUBLE)
    net.learn(**make_data(net, 3, 2))
    net.norms[NORMS.index("age")] = 200
    assert_matches_reference(net, make_data(net, 9, 2, seed=1))


def test_an_ensembles_members_learn_as_they_would_alone(engine):
    members = [engine.net(4, 6, 3, cell="gru", rule="eprop", window=2, lr=lr, **DOUBLE) for lr in (0.01, 0.05)]
    alone, data = [oracle_of(member) for member in members], make_data(members[0], 5, 2)
    result = ck.Ensemble(members).learn(**data)
    for index, each in enumerate(alone):
        assert_close(result.state[index], each.learn(**data).state, 1e-10)
        assert_close(members[index].weight_l0, each.weight_l0, 1e-10)


def test_cutting_at_whole_windows_and_saving_in_between_changes_nothing(engine):
    whole = engine.net(4, 6, 3, cell="lstm", rule="eprop", window=2, **DOUBLE)
    cut, data, state = copy.deepcopy(whole), make_data(whole, 7, 2), None
    expected = whole.learn(**data)
    for span in slice(4), slice(4, 6), slice(6, 7):
        state = cut.learn(data["inputs"][span], data["targets"][span], state).state
        cut = pickle.loads(pickle.dumps(cut))
    assert_close(state, expected.state, 1e-10)
    torch.testing.assert_close(snapshot(cut), snapshot(whole))


def test_any_strides_and_types_are_read_and_the_padding_may_hold_anything(engine):
    net = engine.net(3, 6, 2, cell="gru", rule="eprop", window=2, loss="mse", **DOUBLE)
    inputs, targets = torch.rand(3, 2, 10).permute(2, 1, 0)[::2], torch.randint(2, (1, 2, 2)).expand(5, 2, 2).byte()
    inputs[3:, 1] = torch.nan
    lengths = torch.tensor([5, 3], dtype=torch.uint8)
    assert_matches_reference(net, {"inputs": inputs, "targets": targets, "lengths": lengths})


def test_nothing_scored_or_a_rate_of_zero_changes_nothing_but_the_state(engine):
    net = engine.net(3, 6, 2, cell=CELLS["radlif"], rule="eprop", window=2, weight_decay=0.1, **DOUBLE)
    data, before = make_data(net, 4, 2) | {"inputs": torch.rand(4, 2, 3)}, snapshot(net)
    for change in {"targets": np.full((4, 2), -100)}, {"lr": 0.0}:
        assert assert_matches_reference(net, data | change).state[:, net.design.planes :].any()
        assert_unchanged(net, before)


@pytest.mark.parametrize("cell", ["gru", "lstm", pytest.param("radlif", marks=pytest.mark.full)])
def test_huge_and_zero_inputs_give_finite_results(engine, cell):
    net = engine.net(3, 6, 2, cell=cell, rule="eprop", window=2)
    inputs = torch.tensor([0, 100, -1e4, 0, 1e4])[:, None, None] * torch.randn(5, 2, 3)
    result = net.learn(**make_data(net, 5, 2) | {"inputs": inputs})
    assert all(tensor.isfinite().all() for tensor in (*result, *net.state_dict().values()))


@pytest.mark.parametrize(
    ("options", "name", "value", "message"),
    [
        ({}, "inputs", np.nan, "inputs[4, 1, 0] is nan"),
        ({"tokens": True}, "inputs", 3, "inputs[4, 1] is 3"),
        ({}, "targets", -1, "targets[4, 1] is -1"),
        ({"loss": "mse"}, "targets", np.inf, "targets[4, 1, 0] is inf"),
        ({}, "step_weights", -1, "step_weights[4, 1] is -1"),
    ],
)
def test_a_bad_value_in_a_late_window_is_named_and_changes_nothing(engine, options, name, value, message):
    net = engine.net(3, 6, 2, cell="gru", window=2, **options)
    data = make_data(net, 5, 2, weights=True)
    data[name][4, 1] = value
    refused(net, ValueError, message, data)


def test_a_constant_out_of_range_is_named(engine):
    net = engine.net(3, 6, 2, cell="rlif", rule="bptt")
    net.neurons[0, 0, 4] = 20
    refused(net, ValueError, "the constant lam, is 20", make_data(net, 3, 2))


def test_divergence_raises_and_changes_nothing(engine):
    net = engine.net(3, 6, 2, cell="gru", loss="mse", update="sgd", lr=1e9, window=2)
    refused(net, FloatingPointError, "lower lr", make_data(net, 8, 2))


@pytest.mark.parametrize("engine", ["products"], indirect=True)
def test_a_kept_window_carries_nothing_over_to_another_call_or_model(engine, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(windows, "_replays_on", lambda device: True)
    for seed, (T, lr) in enumerate([(7, 0.01), (4, 0.03), (5, 0.02)]):
        net = engine.net(4, 6, 3, cell=["gru", CELLS["radlif"]], rule="eprop", window=3, lr=lr, **DOUBLE)
        assert_matches_reference(net, make_data(net, T, 3, seed=seed, resets=True, lengths=seed < 2, lr=seed == 1))


class NoHostValues(TorchDispatchMode):
    """Refuses a tensor made from Python's numbers, which on a GPU is a copy that a graph cannot hold."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten.lift_fresh.default
        return operator(*args, **kwargs or {})


def test_the_products_never_read_a_value_so_a_graph_can_capture_them(monkeypatch):
    net = ck.OnlineRNN(4, 6, 3, cell=["gru", LIF(rate_penalty=0.1)], rule="eprop", window=3, tokens=True).to("meta")
    ids, mask = torch.empty(4, 2, dtype=torch.long, device="meta"), torch.empty(4, 2, dtype=torch.bool, device="meta")
    batch = Batch(ids, lengths=ids[0], resets=mask, targets=ids, schedule=torch.empty(4, device="meta"))
    results = call.allocate(net.design, [net.model()], batch, call.Request("auto", False, False))
    idle = SimpleNamespace(saved_width=oracle.saved_width, forward_scan=lambda *_: None, backward_scan=lambda *_: None)
    monkeypatch.setattr(windows, "is_capturing", lambda tensor: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it does not know the meta device
    with NoHostValues():
        faults = windows.run(idle, net.design, [net.model()], batch, results)
    assert faults.shape == (1,) and faults.dtype == torch.int32


@st.composite
def cases(draw):
    cells = draw(st.lists(st.sampled_from(list(CELLS.values())), min_size=1, max_size=2))
    sizes = draw(st.integers(1, 12)), [2 * draw(st.integers(1, 20)) for _ in cells], draw(st.integers(2, 20))
    options = {
        "cell": cells,
        "rule": draw(st.sampled_from(["bptt", "eprop"])),
        "window": draw(st.integers(1, 7)),
        "tokens": draw(st.booleans()),
        "loss": draw(st.sampled_from(["cross_entropy", "mse", "bce", "gaussian"])),
        "update": draw(st.sampled_from(["adam", "sgd"])),
        "weight_decay": draw(st.sampled_from([0.0, 0.5])),
        "readout_decay": draw(st.sampled_from([0.0, 0.7])),
    }
    masks = {name: draw(st.booleans()) for name in ALL_MASKS}
    masks["per_sequence"] = not masks["resets"] and draw(st.booleans())
    return sizes, options, (draw(st.integers(1, 12)), draw(st.integers(1, 14))), masks, draw(st.integers(0, 999))


def test_random_sizes_and_options(engine):
    @settings(max_examples=3 if engine.name == "triton" else 50)
    @given(cases())
    def check(case):
        sizes, options, shape, masks, seed = case
        torch.manual_seed(seed)
        net = engine.net(*sizes, **options, **DOUBLE)
        assert_matches_reference(net, make_data(net, *shape, seed=seed, **masks))

    check()
