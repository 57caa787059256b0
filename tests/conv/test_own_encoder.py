"""ConvRNN with an encoder that the user built."""

import copy

import pytest
import torch
from torch import nn

import cola_kernels as ck
from tests.conv.support import stripes
from tests.support import assert_unchanged, snapshot


def encoder():
    return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2))


@pytest.mark.parametrize("build", [lambda: None, encoder, nn.Identity], ids=["default", "own", "none"])
def test_it_learns_and_so_does_each_layer_of_its_encoder(build):
    net = ck.ConvRNN(1, 8, 2, encoder=build(), steps=2)
    before = snapshot(net)
    for _ in range(40):
        net.learn(*stripes(16))
    x, y = stripes(200)
    assert (net.pool(net(x)[0]).argmax(1) == y).float().mean() > 0.95
    assert all(not torch.equal(weight, before[name]) and weight.grad is None for name, weight in net.named_parameters())


@pytest.mark.parametrize("engine", ["own", "torch"], indirect=True)
def test_inference_a_frozen_layer_and_a_refused_call_leave_the_encoder(engine):
    net, (x, y) = ck.ConvRNN(1, 4, 2, encoder=encoder()), stripes(5)
    before = snapshot(net)
    net(x)
    with pytest.raises(FloatingPointError):
        net.learn(x, y, lr=1e30)
    assert_unchanged(net, before)
    assert net.encoder[1].training
    net.encoder[0].requires_grad_(False)
    net.learn(x, y)
    assert torch.equal(net.encoder[0].weight, before["encoder.0.weight"])
    assert not torch.equal(net.encoder[1].weight, before["encoder.1.weight"])


def test_an_encoder_that_gives_nan_is_named():
    net = ck.ConvRNN(1, 4, 2, encoder=encoder())
    net.encoder[1].running_var.fill_(torch.nan)
    with pytest.raises(ValueError, match="the encoder gave NaN"):
        net(stripes(3)[0])


def test_inference_never_touches_the_encoders_flags():
    net, flags = ck.ConvRNN(1, 4, 2, encoder=encoder()), []
    net.encoder[1].register_forward_hook(lambda running, *_: flags.append((running.training, net.encoder[1].training)))
    net(stripes(3)[0])
    assert set(flags) == {(False, True)}


def test_an_encoder_whose_layers_have_changed_is_refused():
    net = ck.ConvRNN(1, 4, 2)
    net.encoder = ck.ConvRNN(1, 4, 2, encoder=(3, 16)).encoder
    with pytest.raises(ValueError, match="make a new ConvRNN"):
        net.learn(*stripes(3))


@pytest.mark.parametrize("engine", ["own", "torch"], indirect=True)
def test_padding_stays_out_of_the_batch_statistics(engine):
    net, (x, y) = ck.ConvRNN(1, 4, 2, encoder=encoder(), dtype=torch.float64), stripes(12)
    twin, frames = copy.deepcopy(net), x.view(3, 4, 1, 8, 8)
    net.learn(frames, y[:4], lengths=[3, 3, 3, 0])
    twin.learn(frames[:, :3], y[:3])
    for name in ("weight", "readout", "encoder.0.weight", "encoder.1.running_var"):
        torch.testing.assert_close(net.state_dict()[name], twin.state_dict()[name])


def test_a_checkpoint_holds_its_weights_and_asks_for_the_module(tmp_path):
    net, (x, y) = ck.ConvRNN(1, 4, 2, encoder=encoder()), stripes(5)
    net.learn(x, y)
    ck.save(net, tmp_path / "net")
    with pytest.raises(ValueError, match=r"ck\.load\(path, encoder="):
        ck.load(tmp_path / "net")
    loaded = ck.load(tmp_path / "net", encoder=encoder())
    torch.testing.assert_close(loaded.learn(x, y).outputs, net.learn(x, y).outputs)
    torch.testing.assert_close(snapshot(loaded), snapshot(net))


def test_an_encoder_that_does_not_fit_says_what_to_do():
    with pytest.raises(ValueError, match="PReLU '1' has weights to train"):
        ck.ConvRNN(1, 4, 2, encoder=nn.Sequential(nn.Conv2d(1, 3, 3), nn.PReLU()))
    with pytest.raises(ValueError, match=r"shape \[2, 4, 4, 4\], expected \[2, 1, Y, X\]; give feature_channels"):
        ck.ConvRNN(1, 4, 2, encoder=nn.PixelUnshuffle(2))(stripes(3)[0])
    assert ck.ConvRNN(1, 4, 2, encoder=nn.PixelUnshuffle(2), feature_channels=4).learn(*stripes(3)).loss > 0
