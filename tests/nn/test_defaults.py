"""With no argument but its sizes, a net is still good once learning is off."""

import copy
import warnings

import pytest
import torch

import cola_kernels as ck
from cola_learn.data.mnist import read_mnist
from tests.support import assert_close, assert_unchanged, data_folder, make_data, snapshot

CELLS = ["tanh", "rlif", "radlif", "egru"]


@pytest.fixture(scope="module")
def mnist():
    return [torch.tensor(array) for array in read_mnist(data_folder("mnist"))[:4]]


@pytest.mark.parametrize(
    ("batch_size", "standardised", "images", "least"),
    [
        (64, False, 60_000, 0.9),
        (1, True, 20_000, 0.75),
        pytest.param(64, True, 60_000, 0.9, marks=pytest.mark.full),
        pytest.param(16, True, 60_000, 0.9, marks=pytest.mark.full),
        pytest.param(16, False, 60_000, 0.9, marks=pytest.mark.full),
    ],
)
def test_one_epoch_of_mnist_by_rows(mnist, batch_size, standardised, images, least):
    x, y, test_x, test_y = mnist
    x, test_x = ((each / 255 - 0.1307) / 0.3081 if standardised else each / 255 for each in (x, test_x))
    net = ck.OnlineRNN(28, 128, 10, batch_first=True)
    for inputs, labels in zip(x[:images].split(batch_size), y[:images].split(batch_size), strict=True):
        net.learn(inputs, labels)
    assert (net.predict(test_x).argmax(1) == test_y).float().mean() > least


def class_stream(steps, shift=0, span=50):
    """Four classes, each with 8 channels of its own, that change every `span` steps."""
    labels = torch.randint(4, (steps // span,)).repeat_interleave(span)[:, None]
    rates = torch.where(torch.arange(32) // 8 == (labels[..., None] + shift) % 4, 0.4, 0.02)
    return torch.rand(steps, 1, 32) < rates, labels


def accuracy(outputs, labels):
    return float((outputs.argmax(-1) == labels).float().mean())


@pytest.mark.parametrize("cell", [*CELLS, "gru", "lstm"])
def test_a_stream_of_plain_classes(cell):
    net, (x, y) = ck.OnlineRNN(32, 64, 4, cell=cell), class_stream(25_000)
    result = net.learn(x[:20_000], y[:20_000])
    online = accuracy(result.outputs[15_000:], y[15_000:20_000])
    assert accuracy(net(x[20_000:], result.state)[0], y[20_000:]) > max(0.8, online - 0.05)


@pytest.mark.parametrize(("cell", "rule"), [("tanh", "cola"), ("rlif", "cola"), ("radlif", "eprop"), ("egru", "eprop")])
def test_classes_that_last_hundreds_of_steps(cell, rule):
    net, (x, y) = ck.OnlineRNN(32, 64, 4, cell=cell, rule=rule), class_stream(90_000, span=300)
    net.learn(x[:80_000], y[:80_000], return_outputs=False)
    assert accuracy(net(x[80_000:])[0], y[80_000:]) > 0.9


def unexplained_share(cell, x, y, learnt):
    net = ck.OnlineRNN(x.shape[2], 64, 1, cell=cell, loss="mse")
    state = net.learn(x[:learnt], y[:learnt], return_outputs=False).state
    return float((net(x[learnt:], state)[0] - y[learnt:]).square().mean() / y.var())


def unexplained_share_of_a_sine(cell, amplitude=1, offset=0, learnt=5000):
    wave = amplitude * torch.sin(torch.arange(learnt + 2001) / 7)[:, None, None] + offset
    return unexplained_share(cell, wave[:-1], wave[1:], learnt)


@pytest.mark.parametrize("cell", CELLS)
def test_the_units_do_not_fall_silent_on_a_long_stream(cell):
    assert unexplained_share_of_a_sine(cell, learnt=300_000) < 0.1


@pytest.mark.parametrize("cell", CELLS)
def test_a_slow_signal_is_decoded_from_spikes(cell):
    t = torch.arange(103_000)[:, None, None]
    signal = torch.sin(t / 23) * torch.cos(t / 61)
    rates = 0.4 * torch.exp(-((4 * (signal - torch.linspace(-1, 1, 24))) ** 2))
    assert unexplained_share(cell, torch.rand_like(rates) < rates, signal, 100_000) < 0.2


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("cell", ck.cells.NAMES)
def test_a_sine(cell):
    assert unexplained_share_of_a_sine(cell) < 0.1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("amplitude", "offset"), [(0.1, 0), (5, 0), (1, 5)])
def test_data_somewhat_off_unit_scale_is_learnt(amplitude, offset):
    assert unexplained_share_of_a_sine("tanh", amplitude, offset) < 0.1


@pytest.mark.parametrize(("amplitude", "offset"), [(0.01, 0), (1, 20), (1000, 0)])
def test_data_far_off_unit_scale_is_named_with_its_cure(amplitude, offset):
    with pytest.warns(UserWarning, match="Subtract their mean and divide"):
        unexplained_share_of_a_sine("tanh", amplitude, offset)


def test_the_scale_is_judged_once_over_short_calls_and_without_the_padding():
    net = ck.OnlineRNN(2, 4, 2)
    with warnings.catch_warnings(record=True, action="always") as said:
        state = None
        for _ in range(600):
            state = net.learn(255 * torch.rand(1, 1, 2), torch.tensor([[0]]), state).state
        padded = torch.cat([torch.randn(10, 8, 2), torch.full((90, 8, 2), -9999.0)])
        ck.OnlineRNN(2, 4, 2).learn(padded, [0, 1] * 4, lengths=[10] * 8)
    assert ["inputs" in str(warning.message) for warning in said] == [True]


def test_the_average_follows_a_stream_that_drifts():
    net = ck.OnlineRNN(32, 32, 4)
    net.learn(*class_stream(200_000), return_outputs=False)
    net.learn(*class_stream(20_000, shift=1), return_outputs=False)
    x, y = class_stream(3000, shift=1)
    assert accuracy(net(x)[0], y) > 0.9


def test_the_plain_update_is_neither_averaged_nor_centred():
    assert set(ck.OnlineRNN(3, 4, 2, update="sgd").state_dict()) == {"weight_l0", "readout", "stats", "norms"}


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_the_plain_update_has_one_rate_and_no_decay(cell, loss):
    net = ck.OnlineRNN(3, 4, 2, cell=cell, loss=loss, update="sgd")
    assert (net.lr, net.readout_lr_ratio, net.weight_decay) == (0.01, 1, 0)


def trained_net():
    net = ck.OnlineRNN(5, 16, 3, dtype=torch.float64)
    data = make_data(net, 300, 2)
    net.learn(**data)
    return net, data


def test_written_weights_give_the_outputs_and_are_where_learning_goes_on_from():
    (net, data), other = trained_net(), ck.OnlineRNN(5, 16, 3, dtype=torch.float64)
    for ours, theirs in zip((*net.weights(), net.readout), (*other.weights(), other.readout), strict=True):
        ours.copy_(theirs)
    torch.testing.assert_close(net(data["inputs"]), other(data["inputs"]), rtol=0, atol=0)
    net.learn(**data, lr=1e-6)
    assert_close(net.weight_l0, other.weight_l0, 0.02)


def test_a_pruned_synapse_is_gone_in_learning_too():
    net, data = trained_net()
    net.weights().xh.zero_()
    twin = copy.deepcopy(net)
    twin.weight_l0_lead[16:-1] = 0
    other_inputs = data | {"inputs": 2 * data["inputs"]}
    torch.testing.assert_close(net.learn(**data, lr=0).outputs, twin.learn(**other_inputs, lr=0).outputs)


def test_a_rate_of_0_leaves_the_weights_alone():
    net, data = trained_net()
    before = [weight.clone() for weight in net.parameters()]
    net.learn(**data, lr=0)
    torch.testing.assert_close(list(net.parameters()), before, rtol=0, atol=0)


def test_a_frozen_layer_does_not_change_and_learns_on_with_what_inference_uses(kernel):
    net = kernel.net(5, 16, 3, num_layers=2)
    data = make_data(net, 12, 2)
    net.learn(**data)
    net.layer_lr_ratios, net.readout_lr_ratio = [0, 0], 0
    before = snapshot(net)
    assert_close(net.learn(**data).outputs, net(data["inputs"])[0], 1e-6)
    net.norms.copy_(before["norms"])
    assert_unchanged(net, before)


@pytest.mark.parametrize("cell", ["rlif", "radlif"])
def test_upper_spiking_layers_do_not_start_silent(cell):
    rates = ck.OnlineRNN(128, 128, 10, cell=cell, num_layers=4).record(torch.rand(200, 8, 128) < 0.1).rates.mean(1)
    assert rates[1:].min() > rates[0] > 0.005
    assert rates.max() < 0.2


@pytest.mark.parametrize("target_rate", [0.01, 0.2])
def test_the_rate_penalty_pulls_the_firing_rate_to_its_target(target_rate):
    net = ck.OnlineRNN(32, 32, 4, cell=ck.cells.LIF(target_rate=target_rate, rate_penalty=3))
    x, y = (each.view(1000, 16, *each.shape[2:]) for each in class_stream(16_000))
    for _ in range(3):
        net.learn(x, y)
    assert float(net.record(x).rates.mean()) == pytest.approx(target_rate, abs=0.03)
