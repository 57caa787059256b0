"""Threads, changed settings, masked values and absurd sizes."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch

import cola_kernels as ck
from cola_kernels.slp import Network, gain, preset, spread
from cola_kernels.spec import checks
from tests.support import assert_unchanged, snapshot

every_engine = pytest.mark.parametrize("engine", ["spiking", "rate", "gradient"])


def data(count=200):
    return torch.rand(count, 30).numpy(), torch.randint(3, (count,)).numpy()


@every_engine
def test_two_threads_on_one_net_lose_no_update(engine):
    net, (x, y) = Network((30, 40, 3), engine=engine), data(1000)
    twin = copy.deepcopy(net)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda turn: net.learn(x, y) if turn % 2 else net(x), range(12)))
    for _ in range(6):
        twin.learn(x, y)
    assert_unchanged(net, snapshot(twin))


def test_a_changed_option_takes_effect_and_is_saved(tmp_path):
    x, y = data()
    net, made_so = Network((30, 40, 3), seed=1), Network((30, 40, 3), seed=1, lr=0.05, form="gain", leak=0.5)
    net.lr, net.form = 0.05, "gain"
    net.options = replace(net.options, leak=0.5)
    ck.save(net, tmp_path / "net")
    for each in (net, made_so):
        each.learn(x, y)
    assert_unchanged(net, snapshot(made_so))
    assert ck.load(tmp_path / "net").options == made_so.options


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("engine", "rate", AttributeError), ("density", 0.5, AttributeError), ("leak", 20, ValueError)],
)
def test_an_option_that_cannot_take_effect_raises(name, value, error):
    net = Network((30, 40, 3))
    with pytest.raises(error, match=name):
        setattr(net, name, value)
    with pytest.raises(error, match=name):
        net.options = replace(net.options, **{name: value})


def test_a_weight_without_a_synapse_is_refused():
    net, (x, y) = Network((30, 40, 3), density=0.5), data()
    net.learn(x, y)
    net.masks[0][:5] = False
    with pytest.raises(ValueError, match=r"weights\[0\] is not 0 where masks\[0\] has no synapse"):
        net(x)
    net.weights[0].mul_(net.masks[0])
    net.learn(x, y)
    assert not net.weights[0][:5].any()


def test_a_masked_value_is_never_read():
    net, (x, y) = Network((30, 40, 3)), data()
    x, before = np.ma.array(x), snapshot(net)
    x[3, 4] = np.ma.masked
    for call in (
        net,
        net.rates,
        lambda x: net.fit(x, y),
        lambda x: gain(x, preset()),
        lambda x: spread(x, preset(), (1, 1)),
    ):
        with pytest.raises(ValueError, match=r"\[3, 4\] is nan"):
            call(x)
    with pytest.raises(ValueError, match="labels has masked values"):
        net.learn(x.data, np.ma.masked_equal(y, 1))
    assert_unchanged(net, before)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Network((2**24, 2**24, 10)),
        lambda: Network((2, 10**6, 2), steps=10**5)(np.zeros((1, 2))),
        lambda: Network((2, 1000, 2), engine="gradient", batch_size=10**6).learn(np.zeros((10**6, 2)), [0] * 10**6),
        lambda: Network((2, 4, 2))(np.broadcast_to(0.5, (10**12, 2))),
        lambda: gain(np.broadcast_to(1.0, (10**6, 10**6)), preset()),
        lambda: spread(scipy.sparse.csr_array(([1.0], [0], [0, 1, 1]), shape=(2, 2**30)), preset(), (1, 1)),
    ],
    ids=["weights", "steps", "batch", "samples", "dense", "csr"],
)
def test_an_absurd_size_is_refused(call, monkeypatch):
    monkeypatch.setattr(checks, "MEMORY", 2**34)
    with pytest.raises(ValueError, match=r"would take .* GiB, and the limit is 8.0 GiB"):
        call()
