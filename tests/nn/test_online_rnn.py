"""How OnlineRNN behaves as a layer, on every back end."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import cola_kernels as ck
from tests.support import assert_close, assert_same_learning, assert_unchanged, make_data, snapshot


def assert_same_call(net, data, other_data):
    twin = copy.deepcopy(net)
    torch.testing.assert_close(tuple(net.learn(**data)), tuple(twin.learn(**other_data)))
    torch.testing.assert_close(snapshot(net), snapshot(twin))


@pytest.mark.parametrize(("num_layers", "bias", "batch_first"), [(1, True, False), (2, False, True)])
def test_inference_equals_the_stock_modules_in_both_directions(backend, num_layers, bias, batch_first):
    rnn, head = torch.nn.RNN(5, 19, num_layers, bias=bias, batch_first=batch_first), torch.nn.Linear(19, 3, bias)
    net = ck.OnlineRNN.from_torch(rnn, head, backend=backend.name, device=backend.device)
    x = torch.randn(7, 4, 5)
    outputs, state = net(x.to(backend.device))
    for stock_rnn, stock_head in [(rnn, head), (module.cpu() for module in net.to_torch())]:
        hidden, last = stock_rnn(x)
        assert_close(outputs, stock_head(hidden), 1e-5)
        assert_close(net.state_parts(state)["h"], last, 1e-5)


def test_the_drop_in_converts_like_the_stock_layer():
    rnn, head, x = ck.RNN(5, 19), torch.nn.Linear(19, 3), torch.randn(7, 4, 5)
    assert_close(ck.OnlineRNN.from_torch(rnn, head)(x)[0], head(rnn(x)[0]), 1e-5)


@pytest.mark.parametrize(("T", "B"), [(0, 3), (4, 0)])
def test_an_empty_call_changes_nothing(backend, T, B):
    net = backend.net(2, 5, 3)
    state, before = torch.rand_like(net.initial_state(B)), snapshot(net)
    result = net.learn(**make_data(net, T, B), state=state)
    assert result.outputs.shape == net(np.zeros((T, B, 2)))[0].shape == (T, B, 3)
    assert result.loss == 0
    assert torch.equal(result.state, state)
    assert_unchanged(net, before)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: np.broadcast_to(a[:1], a.shape),
        lambda a: a[::-1],
        lambda a: a.astype(a.dtype.newbyteorder()),
        read_only,
    ],
    ids=["transposed", "sliced", "expanded", "reversed", "big-endian", "read-only"],
)
def test_any_layout_gives_the_result_of_a_contiguous_copy(backend, layout):
    net = backend.net(4, 9, 3, loss="mse")
    data = {name: layout(value) for name, value in make_data(net, 5, 3, resets=True, weights=True).items()}
    copies = {name: np.array(value, value.dtype.name, order="C") for name, value in data.items()}
    assert_same_call(net, data, {name: value.copy() for name, value in copies.items()})
    np.testing.assert_equal(data, copies)


def test_the_callers_state_is_read_in_any_layout_and_not_written(backend):
    net = backend.net(4, 9, 3)
    data = make_data(net, 3, 2)
    state = net.learn(**data).state
    strided = state.transpose(2, 3).contiguous().transpose(2, 3)
    assert_same_call(net, data | {"state": strided}, data | {"state": state.clone()})
    assert torch.equal(strided, state)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.half, torch.bfloat16, torch.float64])
def test_inputs_of_any_real_type_are_cast(backend, dtype):
    net = backend.net(4, 9, 3)
    x, y = backend.tensor(torch.rand(4, 2, 4) < 0.5), backend.tensor([2, 0])
    assert_same_call(net, {"inputs": x.to(dtype), "targets": y.byte()}, {"inputs": x.float(), "targets": y})


def test_batch_first_applies_to_every_argument_and_result(backend):
    net = backend.net(4, 9, 3)
    twin = copy.deepcopy(net)
    twin.batch_first = True
    data = make_data(net, 5, 3, lengths=True, resets=True, weights=True, lr=True)
    result = net.learn(**data)
    turned = twin.learn(**{name: value.swapaxes(0, 1) if value.ndim > 1 else value for name, value in data.items()})
    torch.testing.assert_close(tuple(turned), (result.outputs.transpose(0, 1), result.loss, result.state))


def test_tokens_equal_one_hot_inputs(backend):
    net = backend.net(7, 9, 3, tokens=True, update="sgd")  # the normalised update centres dense inputs alone
    dense, before = backend.net(7, 9, 3, update="sgd"), snapshot(net)
    dense.load_state_dict(net.state_dict())
    data = make_data(net, 8, 4)
    assert_close(net.learn(**data).outputs, dense.learn(np.eye(7)[data["inputs"]], data["targets"]).outputs, 1e-5)
    assert_same_learning(net, dense, before, 1e-4)


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_padding_is_never_read_and_changes_no_result(backend, loss):
    net = backend.net(4, 9, 3, loss=loss)
    short, before = copy.deepcopy(net), snapshot(net)
    x, y = make_data(net, 8, 3).values()
    expected = short.learn(x[:5, :2], y[:5, :2])
    x[5:], x[:, 2] = np.nan, np.inf
    y[5:], y[:, 2] = (np.inf, np.inf) if loss == "mse" else (77, -5)
    result = net.learn(x, y, lengths=[5, 5, 0])
    assert not result.outputs[5:].any()
    assert not result.outputs[:, 2].any()
    torch.testing.assert_close((result.outputs[:5, :2], result.loss, result.state[:, :, :2]), tuple(expected))
    assert_same_learning(net, short, before, 1e-5)


@pytest.mark.parametrize(("loss", "missing"), [("cross_entropy", -100), ("mse", np.nan)])
def test_steps_without_a_target_move_the_state_and_nothing_else(backend, loss, missing):
    net = backend.net(4, 9, 3, loss=loss)
    (x, y), before = make_data(net, 5, 2).values(), snapshot(net)
    result = net.learn(x, np.full_like(y, missing))
    assert result.loss == 0
    assert_unchanged(net, before)
    torch.testing.assert_close((result.outputs, result.state), net(x))


def test_a_reset_starts_a_new_sequence(backend):
    net = backend.net(4, 9, 3)
    twin, before = copy.deepcopy(net), snapshot(net)
    x, y = make_data(net, 8, 2).values()
    net.learn(x, y, resets=np.arange(8)[:, None].repeat(2, 1) == 3)
    twin.learn(x[:3], y[:3])
    twin.learn(x[3:], y[3:])
    assert_same_learning(net, twin, before, 1e-5)


@pytest.mark.parametrize("cell", ["tanh", "radlif"])
def test_a_sequence_may_be_cut_anywhere_and_saved_in_between(backend, cell, tmp_path):
    net = backend.net(8, 9, 3, cell=cell, dtype=torch.float64)
    whole, before = copy.deepcopy(net), snapshot(net)
    x, y = make_data(net, 14, 2, gaps=True).values()
    state, outputs = None, []
    for cut in (slice(0, 1), slice(1, 2), slice(2, 11), slice(11, 14)):
        result = net.learn(x[cut], y[cut], state)
        outputs.append(result.outputs)
        ck.save(net, tmp_path / "net")
        torch.save(result.state, tmp_path / "state")
        net, state = ck.load(tmp_path / "net", device=backend.device), torch.load(tmp_path / "state")
        net.backend = backend.name
    assert_close(torch.cat(outputs), whole.learn(x, y).outputs, 1e-12)
    assert_same_learning(net, whole, before, 1e-10)


def test_a_calls_lr_replaces_the_layers_for_that_call_only(backend):
    net = backend.net(4, 9, 3)
    data = make_data(net, 5, 2)
    assert_same_call(net, data | {"lr": 0.01}, data | {"lr": [0.01] * 5})
    assert net.lr == 0.012


def test_outputs_can_be_left_out(backend):
    net = backend.net(4, 9, 3)
    data = make_data(net, 5, 2)
    expected = copy.deepcopy(net).learn(**data)
    result = net.learn(**data, return_outputs=False)
    assert result.outputs is None
    torch.testing.assert_close(result[1:], expected[1:])


@pytest.mark.parametrize("cell", ["tanh", "rlif"])
def test_one_target_per_sequence_is_that_target_at_every_step_with_the_pooling_weights(backend, cell):
    net = backend.net(4, 9, 3, cell=cell)
    data = make_data(net, 6, 3, per_sequence=True) | {"lengths": torch.tensor([6, 2, 4])}
    weights = ck.nn.pooling.sequence_weights(6, data["lengths"], ramp=cell == "tanh", classes=True)
    assert_same_call(net, data, data | {"targets": np.tile(data["targets"], (6, 1)), "step_weights": weights.numpy()})


def test_pool_averages_class_scores_with_a_ramp_and_reads_a_regressions_last_step():
    outputs = torch.tensor([[3.0, 6, 9], [3, 6, 0]])[..., None]
    pooled = ck.OnlineRNN(1, 1, 1, batch_first=True).pool(outputs, [3, 2])
    torch.testing.assert_close(pooled, torch.tensor([[7.0], [5.0]]))
    assert ck.OnlineRNN(1, 1, 1, loss="mse", batch_first=True).pool(outputs, [3, 2]).tolist() == [[9], [6]]


def through_state_dict(net):
    file, fresh = io.BytesIO(), ck.OnlineRNN(**net.config(), backend=net.backend, device=net.stats.device)
    torch.save(net.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


@pytest.mark.parametrize(
    "convert",
    [
        lambda net: pickle.loads(pickle.dumps(net)),
        copy.deepcopy,
        through_state_dict,
        lambda net: net.double(),
        lambda net: torch.nn.Sequential(net).half()[0],
        lambda net: net.to(torch.bfloat16),
    ],
    ids=["pickle", "deepcopy", "state_dict", "double", "half", "bfloat16"],
)
def test_learning_goes_on_after_a_copy_or_a_conversion(backend, convert):
    net = backend.net(4, 9, 3, lr=0.02)
    data = make_data(net, 5, 2)
    state = net.learn(**data).state
    twin, before = copy.deepcopy(net), snapshot(net)
    net = convert(net)
    assert all(tensor.element_size() >= 4 for tensor in net.state_dict().values())
    assert_close(net.learn(**data, state=state).outputs, twin.learn(**data, state=state).outputs, 1e-5)
    assert_same_learning(twin, net, before, 2e-4)


def test_defaults_are_attributes_and_weights_need_no_grad():
    net, spiking = ck.OnlineRNN(2, 3, 4), ck.OnlineRNN(2, 3, 4, cell="rlif", num_layers=2)
    assert (net.lr, net.gain, net.mu_max, net.weight_decay, net.readout_decay) == (0.012, 0.8, 0.9, 2e-4, 0)
    assert (spiking.lr, spiking.gain, spiking.readout_decay) == (0.04, 1, 0.9)
    assert (net.mu.shape, spiking.alpha.shape) == ((3,), (2, 3))
    assert not any(weight.requires_grad for weight in net.parameters())
