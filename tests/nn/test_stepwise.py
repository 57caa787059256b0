"""EGRU and ConvRNN keep OnlineRNN's contract, and equal their references."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.profiler import ProfilerActivity, profile

import cola_kernels as ck
from cola_kernels.nn import time_loop
from tests.nn import stepwise_oracle
from tests.support import TOLERANCE, assert_close, assert_unchanged, make_data, refused, snapshot

IMAGE = (9, 6)
every_kind = pytest.mark.parametrize("kind", ["egru", "frames", "stills"])
sequences = pytest.mark.parametrize("kind", ["egru", "frames"])


def make(kind, D=3, H=5, K=4, **options):
    return ck.EGRU(D, H, K, **options) if kind == "egru" else ck.ConvRNN(D, H, K, encoder=(4, 3), steps=7, **options)


def data_for(kind, net, T=7, B=4, **options):
    D = net.design.input_size
    shape = (D,) if kind == "egru" else (D, *IMAGE)
    like = SimpleNamespace(input_size=np.prod(shape), tokens=False, cell="tanh", **{"lr": net.lr, "loss": net.loss})
    like.output_size = net.output_size
    data = make_data(like, T, B, **options)
    inputs = data["inputs"].reshape(T, B, *shape)
    return data | {"inputs": inputs[0] if kind == "stills" else inputs}


def zero_state(kind, net, B=4):
    return net.initial_state(B) if kind == "egru" else net.initial_state(B, IMAGE)


def assert_matches_reference(kind, net, data, state=None):
    B, before, tolerance = data["inputs"].shape[kind != "stills"], snapshot(net), TOLERANCE[net.stats.dtype]
    *expected, learnt = stepwise_oracle.run(net, zero_state(kind, net, B) if state is None else state, **data)
    result = net.learn(**data, state=state)
    for name, actual, value in zip(result._fields, result, expected, strict=True):
        assert_close(actual, np.array(value), tolerance, name)
    after, resolution = snapshot(net), torch.finfo(net.stats.dtype).eps
    for name, value in learnt.items():
        value = torch.tensor(value)
        allowed = tolerance * (value - before[name]).norm() + 8 * resolution * before[name].norm()
        assert (after[name] - value).norm() <= allowed, name
    return result.state


@every_kind
@pytest.mark.parametrize(
    ("options", "data_options"),
    [
        ({}, {"per_sequence": True}),
        ({"loss": "mse", "readout_decay": 0.6}, {"gaps": True, "lengths": True, "resets": True, "weights": True}),
        ({"weight_decay": 0.1}, {"gaps": True, "lengths": True, "lr": True}),
        ({"update": "sgd", "loss": "mse", "lr": 0.1}, {"per_sequence": True, "lengths": True, "weights": True}),
    ],
    ids=["labels", "every-mask", "schedule", "sgd"],
)
def test_two_calls_equal_the_reference(kind, options, data_options, monkeypatch):
    monkeypatch.setattr(time_loop, "SPAN_STEPS", 3)
    net, state = make(kind, dtype=torch.float64, **options), None
    for seed in range(2):
        state = assert_matches_reference(kind, net, data_for(kind, net, seed=seed, **data_options), state)
    assert net.mu.any()


@sequences
def test_each_fp32_step_equals_the_reference_from_the_same_state(kind):
    net, state = make(kind, H=17), None
    for seed in range(6):
        state = assert_matches_reference(kind, net, data_for(kind, net, T=1, seed=seed), state)


@sequences
@pytest.mark.parametrize(("T", "B", "D", "H", "K"), [(1, 1, 1, 1, 1), (3, 1, 2, 129, 2), (2, 3, 1, 8, 1)])
def test_the_smallest_and_odd_sizes_equal_the_reference(kind, T, B, D, H, K):
    net = make(kind, D, H, K, loss="mse", dtype=torch.float64)
    assert_matches_reference(kind, net, data_for(kind, net, T, B))


@sequences
@pytest.mark.parametrize(("T", "B"), [(0, 3), (4, 0)])
def test_an_empty_call_changes_nothing(kind, T, B):
    net = make(kind)
    state, before = torch.rand_like(zero_state(kind, net, B)), snapshot(net)
    result = net.learn(**data_for(kind, net, T, B), state=state)
    assert (result.outputs.shape, result.loss) == ((T, B, 4), 0)
    assert torch.equal(result.state, state)
    assert_unchanged(net, before)


@every_kind
def test_inference_is_learning_without_targets_and_changes_nothing(kind):
    net = make(kind)
    data, before = data_for(kind, net, lengths=True, resets=True), snapshot(net)
    result = net.learn(**data | {"targets": np.full((7, 4), -100)})
    del data["targets"]
    torch.testing.assert_close(net(**data), (result.outputs, result.state))
    assert_unchanged(net, before)


@every_kind
def test_layout_type_autocast_and_grad_mode_change_no_result(kind):
    net = make(kind)
    data, twin = data_for(kind, net, lengths=True, resets=True, weights=True), copy.deepcopy(net)
    data["inputs"] = data["inputs"] > 0
    expected = net.learn(**data | {"inputs": data["inputs"].astype(np.float32)})
    twin.batch_first = True
    turned = {name: value.swapaxes(0, 1) if value.ndim in (2, 3, 5) else value for name, value in data.items()}
    state = zero_state(kind, net)
    with torch.autocast("cpu"), torch.inference_mode():
        result = twin.learn(**turned, state=state)
    torch.testing.assert_close(tuple(result), (expected.outputs.transpose(0, 1), *expected[1:]))
    torch.testing.assert_close(snapshot(twin), snapshot(net))
    assert not state.any()


@sequences
def test_padding_may_hold_anything(kind):
    net = make(kind, loss="mse")
    twin, data = copy.deepcopy(net), data_for(kind, net) | {"lengths": [7, 2, 0, 5]}
    expected = twin.learn(**data)
    data["inputs"][2:, 1], data["inputs"][:, 2], data["targets"][5:, 3] = np.nan, np.inf, np.inf
    torch.testing.assert_close(tuple(net.learn(**data)), tuple(expected))
    torch.testing.assert_close(snapshot(net), snapshot(twin))


@sequences
def test_a_sequence_may_be_cut_anywhere_and_the_net_saved_copied_or_converted_in_between(kind, tmp_path):
    def through_a_file(net):
        ck.save(net, tmp_path / "net")
        return ck.load(tmp_path / "net")

    net = make(kind, lr=0.03, readout_decay=0.5, gain=0.7, dtype=torch.float64)
    whole, (x, y) = copy.deepcopy(net), data_for(kind, net, T=9, gaps=True).values()
    state, outputs = None, []
    for cut, convert in [(slice(1), through_a_file), (slice(1, 7), lambda n: pickle.loads(pickle.dumps(n)))]:
        result = net.learn(x[cut], y[cut], state)
        net, state, outputs = convert(net), result.state, [*outputs, result.outputs]
    outputs.append(net.learn(x[7:], y[7:], state).outputs)
    assert_close(torch.cat(outputs), whole.learn(x, y).outputs, 1e-12)
    torch.testing.assert_close(snapshot(net), snapshot(whole))
    assert net.config() == whole.config()
    assert net.half().learn(x, y).outputs.dtype == net.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("kind", "name", "position", "value"),
    [
        ("egru", "inputs", (5, 1, 2), np.nan),
        ("egru", "inputs", (0, 0, 0), -2e12),
        ("frames", "inputs", (6, 1, 2, 8, 3), np.inf),
        ("stills", "inputs", (3, 1, 4, 5), np.nan),
        ("stills", "targets", (4, 2), 4),
        ("egru", "targets", (6, 0), -1),
        ("egru", "step_weights", (3, 3), -1),
        ("egru", "lengths", (1,), 8),
        ("frames", "lengths", (1,), -1),
        ("egru", "lr", (4,), np.inf),
        ("egru", "state", (6, 1, 4), np.nan),
        ("frames", "state", (0, 2, 1, 3, 4), np.inf),
    ],
)
def test_a_bad_value_is_named_by_its_position_even_after_steps_were_taken(kind, name, position, value, monkeypatch):
    monkeypatch.setattr(time_loop, "SPAN_STEPS", 2)
    net = make(kind)
    data = data_for(kind, net, weights=True, lr=True) | {"lengths": np.full(4, 7), "state": zero_state(kind, net)}
    data[name][position] = value
    refused(net, ValueError, f"{name}{list(position)} is", data)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("egru", {"inputs": np.zeros((7, 4, 2))}, "inputs has 2 features, expected 3"),
        ("egru", {"state": ck.OnlineRNN(3, 5, 4).initial_state(4)}, "the same cell and sizes"),
        ("stills", {"inputs": np.zeros((4, 9, 6, 3))}, "expected images [B, 3, Y, X] or frames [T, B, 3, Y, X]"),
        ("stills", {"targets": np.zeros(3, int)}, "targets has shape [3], expected [7, 4] or [4]"),
        ("frames", {"state": torch.zeros(6, 3, 2, 2, 5)}, "this call's batch size of 4"),
    ],
)
def test_a_bad_shape_says_what_was_expected(kind, change, message):
    net = make(kind)
    refused(net, ValueError, message, data_for(kind, net) | change)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [({"mu_max": 0.9}, ValueError, "less than 0.588"), ({"cell": "tanh"}, TypeError, "unexpected argument 'cell'")],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ck.EGRU(2, 3, 4, **options)


@every_kind
@pytest.mark.parametrize("lr", [1e6, 1e45])
def test_divergence_raises_and_leaves_the_weights(kind, lr):
    net = make(kind, loss="mse", update="sgd", lr=lr)
    refused(net, FloatingPointError, "lower lr", data_for(kind, net))


@sequences
def test_an_interrupted_call_leaves_the_weights(kind, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    net = make(kind)
    monkeypatch.setattr(time_loop.Targets, "total", interrupt)
    before = snapshot(net)
    with pytest.raises(KeyboardInterrupt):
        net.learn(**data_for(kind, net))
    assert_unchanged(net, before)


@sequences
@pytest.mark.parametrize("scale", [0, 1e4, 1e11])
def test_extreme_inputs_give_finite_results(kind, scale):
    net = make(kind)
    net.readout *= 1e4
    data = data_for(kind, net)
    result = net.learn(data["inputs"] * scale, data["targets"])
    assert all(tensor.isfinite().all() for tensor in (*result, *net.state_dict().values()))


@sequences
def test_a_weight_is_updated_where_it_lives_or_refused(kind):
    net = make(kind)
    data, home = data_for(kind, net), torch.full((6, 4), 0.1)
    net.readout = torch.nn.Parameter(home.T, requires_grad=False)
    saved = (net.weight * torch.ones((), requires_grad=True)).sum()
    net.learn(**data)
    assert (home != 0.1).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()
    prune.identity(net, "weight")
    refused(net, ValueError, "no longer a Parameter", data)


@every_kind
def test_memory_does_not_grow_with_the_length_of_a_sequence(kind, monkeypatch):
    def peak(T):
        net = make(kind)
        x, y = (torch.as_tensor(value) for value in data_for(kind, net, T).values())
        net.steps = T
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            net.learn(x, y, return_outputs=False)
        events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
        return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()

    monkeypatch.setattr(time_loop, "SPAN_STEPS", 4)
    assert 0 < peak(40) <= peak(12)


@pytest.mark.full
@sequences
def test_compiled_code_may_call_it(kind):
    net = make(kind)
    twin, (x, y) = copy.deepcopy(net), data_for(kind, net).values()
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    loss, outputs = torch.compile(lambda: (net.learn(2 * x, y, lr=0.1).loss, net(x)[0] + 1), backend="eager")()
    torch.testing.assert_close((loss, outputs), (twin.learn(2 * x, y, lr=0.1).loss, twin(x)[0] + 1))


@pytest.mark.full
def test_egru_survives_a_stuck_sensor_and_recovers_from_an_outlier():
    net, wave = ck.EGRU(1, 32, 1, loss="mse", lr=0.01), torch.sin(0.3 * torch.arange(6001.0))
    x, y = wave[:-1, None, None], wave[1:, None, None]

    def unexplained():
        return (net(x[:500])[0] - y[:500]).square().mean() / y.var()

    net.learn(x, y)
    assert unexplained() < 0.02
    # A constant input keeps the units firing, so the error never quite vanishes and the weights drift.
    net.learn(*torch.full((2, 100_000, 1, 1), 0.7), return_outputs=False)
    assert unexplained() < 0.2
    net.learn(torch.full((1, 1, 1), 1e6), y[:1])
    net.learn(x, y)
    assert unexplained() < 0.05
