"""Replays real calls of the extension with one argument damaged. Each must raise or finish; `make sanitize` also
catches a stray read."""

import contextlib
import dataclasses
import random

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_kernels.cpu import slp as cpu_slp
from cola_kernels.cpu.runtime import extension
from tests.support import make_data

SETTINGS = {"widest_isa", "active_isa", "usable_threads", "force", "Claim"}
MAY_DECLINE = {"run_online_short", "slp_small_gain", "slp_small_spread"}  # by returning None
KERNELS = sorted(name for name, value in vars(extension).items() if callable(value) and name not in SETTINGS)


def use_everything():
    from cola_learn import Forecaster, SequenceClassifier

    windows = {"cell": ["lru", "lstm"], "rule": "eprop", "window": 3}, {"cell": "gru", "tokens": True, "window": 3}
    for options in ({}, {"tokens": True, "loss": "mse"}, {"cell": "radlif", "num_layers": 2}, *windows):
        net = ck.OnlineRNN(5, 18, 3, **options)
        data = make_data(net, 4, 3, lengths=True, resets=True, weights=True, lr=True)
        state = net.learn(**data).state
        net.learn(data["inputs"], data["targets"], state)
        net.record(data["inputs"])
    for rule in ("cola", "bptt"):
        packed = torch.nn.utils.rnn.pack_sequence([torch.randn(n, 5, requires_grad=True) for n in (4, 2, 2)])
        ck.RNN(5, 19, bidirectional=True, rule=rule)(packed, torch.randn(2, 3, 19))[0].data.sum().backward()
    for layer in (
        ck.GRU(5, 19),
        ck.LSTM(5, 19),
        ck.Recurrent(5, 19, "radlif", rule="cola"),
        ck.Recurrent(5, 18, "lru"),
    ):
        layer(torch.randn(4, 3, 5, requires_grad=True), traces=layer.initial_traces(3))[0].sum().backward()
        extension.saved_planes(layer.cell)
    ck.ops.teaching_signal(*torch.rand(2, 3, 19), torch.zeros(6, 19), torch.rand(4, 3, 19), torch.ones(3).bool())
    change, strengths = torch.randn(9, 19).relu(), (0.1, 0.1, 0.1, 0.1)
    for layout in (change, change.to_sparse_csr()):
        ck.slp.gain(layout, strengths)
        ck.slp.spread(layout, strengths, (2, 3))
    for engine in ("spiking", "rate", "gradient"):
        ck.slp.Network((7, 19, 3), engine=engine, density=0.7).learn(torch.rand(6, 7), torch.randint(3, (6,)))
    ck.slp.gain(change.numpy(), strengths)
    ck.slp.spread(change.numpy(), strengths, (2, 3))
    for images in (torch.randn(3, 2, 7, 6), torch.randn(2, 3, 2, 7, 6)):
        conv = ck.ConvRNN(2, 5, 3, steps=2)
        conv(images, conv.learn(images, [0, 2, 1]).state)
    SequenceClassifier().fit(torch.randn(4, 9, 2).numpy(), [0, 1, 0, 1])
    Forecaster().partial_fit(torch.rand(9, 2).numpy()).predict(2)


@pytest.fixture(scope="module")
def calls():
    pytest.importorskip("sklearn")
    recorded = {name: [] for name in KERNELS}

    def recording(name, function):
        return lambda *arguments: recorded[name].append(arguments) or function(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        for name in KERNELS:
            patch.setattr(extension, name, recording(name, getattr(extension, name)))
        for name in ("small_gain", "small_spread"):  # bound at import
            for module in (cpu_slp, ck.slp.operators):
                patch.setattr(module, name, getattr(extension, f"slp_{name}"), raising=False)
        use_everything()
    return recorded


def damaged_tensor(tensor, rng):
    tensor, axis = tensor.detach(), rng.randrange(max(tensor.dim(), 1))
    flat = torch.atleast_1d(tensor)
    return rng.choice(
        [
            lambda: flat.narrow(axis, 0, flat.shape[axis] // 2).clone(),
            lambda: torch.cat([flat, flat], axis),
            lambda: flat.flatten()[:1].clone().expand(flat.shape),
            lambda: flat.transpose(0, -1).contiguous().transpose(0, -1),
            lambda: tensor[None].clone(),
            lambda: flat.flatten().clone(),
            lambda: tensor.to(
                rng.choice([torch.bool, torch.int32, torch.int64, torch.half, torch.float, torch.double])
            ),
            lambda: torch.full_like(tensor, rng.choice([-1, 99, 2**31 - 1]), dtype=torch.int64).to(tensor.dtype),
            lambda: tensor * torch.nan,
            lambda: tensor.to("meta"),
        ]
    )()


def damaged(value, rng):
    if isinstance(value, tuple | list) and value and rng.random() < 0.95:
        items, index = list(value), rng.randrange(len(value))
        items[index] = damaged(items[index], rng)
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict) and value and rng.random() < 0.95:
        name = rng.choice(list(value))
        return value | {name: damaged(value[name], rng)}
    if dataclasses.is_dataclass(value):
        name = rng.choice(dataclasses.fields(value)).name
        return dataclasses.replace(value, **{name: damaged(getattr(value, name), rng)})
    if isinstance(value, np.ndarray) and rng.random() < 0.9:
        return damaged_tensor(torch.tensor(value), rng).numpy()
    if isinstance(value, torch.Tensor) and rng.random() < 0.9:
        return damaged_tensor(value, rng)
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return rng.choice([-1, 0, value + 1, value - 1, 50 * value % 5000, float("nan")])
    return rng.choice([None, (), [], "text", torch.ones(2)])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", KERNELS)
def test_a_damaged_argument_is_refused_or_harmless(calls, name):
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        arguments = rng.choice(calls[name])
        refused += 1
        with contextlib.suppress(TypeError, ValueError, RuntimeError, BufferError, AttributeError, IndexError):
            broken = tuple(damaged(arguments, rng) or ())
            refused -= getattr(extension, name)(*broken) is not None or name not in MAY_DECLINE
    assert refused > 300
