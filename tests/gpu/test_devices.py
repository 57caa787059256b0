"""Every layer gives the CPU's answer on a device that the kernels cannot run on. The devices are stand-ins."""

import copy
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cola_kernels as ck
from cola_kernels import slp
from tests.gpu.stand_in.tensors import pretending

pytestmark = pytest.mark.filterwarnings("ignore:cola-kernels runs its C")

DEVICES = {
    "T4": ({"capability": 75}, "sm_80 or later, and this one is sm_75"),
    "ROCm": ({"hip": "7.0"}, "built for ROCm"),
    "MPS": ({"device": "mps:0"}, "need an NVIDIA GPU"),
}


def learn(net, x, y):
    result = net.learn(x, y)
    return tuple(result), net(x)


def backpropagate(layer, x, _):
    outputs, state = layer(x)
    outputs.square().sum().backward()
    return outputs, state, [weight.grad.to(x.device) for weight in layer.parameters()]


def classify(net, x, y):
    return net.learn(x[0], y[0]), net(x[0]), net.rates(x[0])


LAYERS = {
    "OnlineRNN": (lambda: ck.OnlineRNN(4, 9, 3, num_layers=2), learn),
    "spiking": (lambda: ck.OnlineRNN(4, 9, 3, cell="radlif"), learn),
    "Ensemble": (lambda: ck.Ensemble(ck.OnlineRNN(4, 9, 3) for _ in range(2)), learn),
    "EGRU": (lambda: ck.EGRU(4, 9, 3), learn),
    "ConvRNN": (lambda: ck.ConvRNN(1, 2, 3), lambda net, x, y: learn(net, x.reshape(5, 2, 1, 2, 2), y)),
    "RNN": (lambda: ck.RNN(4, 9, bidirectional=True), backpropagate),
    "LSTM": (lambda: ck.LSTM(4, 9, num_layers=2), backpropagate),
    "Recurrent": (lambda: ck.Recurrent(4, 8, cell="lru"), backpropagate),
    "windows": (lambda: ck.OnlineRNN(4, 9, 3, cell="gru", rule="eprop", window=2), learn),
    "SLP": (lambda: slp.Network((4, 6, 3)), classify),
    "SLP by gradients": (lambda: slp.Network((4, 6, 3), engine="gradient"), classify),
}


def data():
    return torch.rand(5, 2, 4), torch.randint(3, (5, 2))


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_what_it_gives_on_the_cpu(name, kind):
    build, use = LAYERS[name]
    layer, (x, y) = build(), data()
    moved = copy.deepcopy(layer)
    expected = use(layer, x, y), layer.state_dict()
    with pretending(**DEVICES[kind][0]) as device:
        actual = use(moved.to(device), x.to(device), y.to(device)), moved.state_dict()
        assert {tensor.device for tensor in tree_leaves(actual[0])} == {device}
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("kind", DEVICES)
def test_auto_says_why_once_and_a_named_back_end_raises(kind):
    options, reason = DEVICES[kind]
    with pretending(**options) as device, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        x, y = (tensor.to(device) for tensor in data())
        for _ in range(2):
            ck.OnlineRNN(4, 9, 3, device=device).learn(x, y)
            ck.RNN(4, 9, device=device)(x)
        for backend, message in ("triton", reason), ("cpp", "runs on the CPU"):
            with pytest.raises(ValueError, match=message):
                ck.OnlineRNN(4, 9, 3, device=device, backend=backend)(x)
            with pytest.raises(ValueError, match=message):
                ck.RNN(4, 9, device=device, backend=backend)(x)
    assert len(said) == 1
    assert reason in str(said[0].message)


def test_a_gpu_without_triton():
    net, (x, _) = ck.OnlineRNN(4, 9, 3), data()
    expected = net(x)
    missing = mock.patch.dict(sys.modules, {"cola_kernels.gpu.common.runtime": None})
    with missing, pretending() as device, pytest.warns(UserWarning, match="Triton cannot be imported"):
        actual = net.to(device)(x.to(device))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("kind", DEVICES)
def test_a_bad_value_is_named_and_changes_nothing(kind):
    with pretending(**DEVICES[kind][0]) as device:
        net, (x, y) = ck.OnlineRNN(4, 9, 3, device=device), data()
        before = {name: tensor.cpu() for name, tensor in net.state_dict().items()}
        y[3, 1] = 7
        with pytest.raises(ValueError, match=r"targets\[3, 1\] is 7"):
            net.learn(x.to(device), y.to(device))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_host_copies_do_not_hide_a_mix_of_devices():
    with pretending(capability=75) as device:
        x, y = data()
        with pytest.raises(RuntimeError, match="is on cpu, expected cuda:0"):
            ck.LSTM(4, 9, device=device)(x)
        with pytest.raises(RuntimeError, match="is on cuda:0, expected cpu"):
            ck.LSTM(4, 9)(x.to(device))
        with pytest.raises(ValueError, match="is on cuda:0, expected cpu"):
            ck.OnlineRNN(4, 9, 3).learn(x.to(device), y)


def test_host_copies_refuse_a_capture():
    capturing = mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pretending(capability=75) as device, capturing, pytest.raises(RuntimeError, match="graph cannot hold it"):
        ck.RNN(4, 9, device=device)(data()[0].to(device))
