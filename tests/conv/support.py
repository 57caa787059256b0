"""What ConvRNN's tests share."""

import numpy as np
import pytest
import torch

import cola_kernels as ck
from tests.support import make_data

IMAGE = (9, 6)
every_kind = pytest.mark.parametrize("kind", ["frames", "stills"])


def make(engine, C=3, H=5, K=4, encoder=(4, 3), **options):
    """Except with the engine "cpp", one more layer that does nothing makes the encoder a user's own."""
    net = ck.ConvRNN(C, H, K, encoder=encoder, steps=7, **options)
    if engine != "cpp":
        net.encoder.append(torch.nn.Identity())
    return net


def data_for(kind, net, T=7, B=4, image=IMAGE, **options):
    shape, loss = (net.in_channels, *image), "cross_entropy" if net.loss == "cross_entropy" else "mse"
    like = ck.OnlineRNN(int(np.prod(shape)), 1, net.output_size, loss=loss, lr=net.lr)
    data = make_data(like, T, B, **options)
    if net.loss == "bce":
        data["targets"] = np.abs(np.sin(data["targets"]))
    inputs = data["inputs"].reshape(T, B, *shape)
    return data | {"inputs": inputs[0] if kind == "stills" else inputs}


def stripes(count):
    """Noisy images whose class is the direction of their stripes."""
    y, lines = torch.randint(2, (count,)), (torch.arange(8.0) % 2).expand(8, 8)
    return torch.stack([lines, lines.T])[y, None] + 0.5 * torch.randn(count, 1, 8, 8), y
