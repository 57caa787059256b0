"""The fixed net's kernel, and its reference."""

import numpy as np
import pytest
from scipy.signal import lfilter

import cola_kernels as ck
from cola_kernels.cpu import pooled as cpu
from cola_kernels.reference import pooled as reference
from cola_kernels.spec.pooled import PooledNet
from cola_learn.estimators import resonators
from cola_learn.training import Sequences


def case(rows, steps, channels, banks=3, units=7):
    rng = np.random.default_rng(0)
    net = PooledNet(
        mixtures=rng.standard_normal((banks, 4, channels), np.float32),
        filters=rng.standard_normal((banks, 3), np.float32),
        constants=rng.uniform((-4, 0), (0, 3), (banks, 8, 2)).astype(np.float32),
        sources=rng.integers(16, size=(banks, units, 4), dtype=np.int32),
        weights=rng.standard_normal((banks, units, 4), np.float32),
        thresholds=rng.random((banks, units), np.float32),
    )
    lengths = np.append(steps, rng.integers(steps + 1, size=rows - 1))
    return net, rng.standard_normal((rows, 2 + steps, channels), np.float32), lengths


@pytest.mark.parametrize("instruction_set", ck.cpu.instruction_sets())
@pytest.mark.parametrize(("rows", "steps", "channels", "threads"), [(1, 1, 1, 1), (19, 70, 3, 1), (35, 32, 1, 2)])
def test_the_kernel_equals_the_reference_over_two_calls(instruction_set, rows, steps, channels, threads):
    net, inputs, lengths = case(rows, steps, channels)
    found, expected = net.initial_state(rows), net.initial_state(rows)
    for _ in range(2):
        with ck.cpu.forced(instruction_set, threads):
            cpu.run(net, inputs, lengths, *found)
        reference.run(net, inputs, lengths, *expected)
    assert expected[1].any()
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_the_reference_is_a_bank_of_scipys_filters():
    net, inputs, lengths = case(1, 50, 2, banks=1)
    state, pools = net.initial_state(1)
    reference.run(net, inputs, lengths, state, pools)
    outputs = []
    for j, (nu, theta) in enumerate(net.constants[0].astype(float)):
        lam = np.exp(-np.exp(nu) + 1j * theta)
        x = np.correlate(inputs[0].astype(float) @ net.mixtures[0, j % 4], net.filters[0])
        c = lfilter([np.sqrt(1 - abs(lam) ** 2)], [1, -lam], x)
        outputs += [c.real, c.imag]
    values = np.einsum("uk,ukt->ut", net.weights[0], np.array(outputs)[net.sources[0]])
    above = (values > net.thresholds[0, :, None]).astype(int)
    expected = above.sum(1), (np.diff(above, prepend=0) > 0).sum(1), values.max(1, initial=0)
    np.testing.assert_allclose(pools[0, 0], expected, rtol=1e-5)


def test_features_do_not_depend_on_how_the_series_are_cut_into_chunks(monkeypatch):
    rng = np.random.default_rng(0)
    data = Sequences.of([rng.standard_normal((n, 2), np.float32) for n in (5, 90, 1, 40, 33)])
    net = resonators.tune(resonators.draw(2, 40, rng), data, np.ones(2, bool), rng)
    whole = resonators.features(net, data)
    monkeypatch.setattr(resonators, "CHUNK_VALUES", 1)
    monkeypatch.setattr(resonators, "ROWS", 2)
    np.testing.assert_array_equal(resonators.features(net, data), whole)


@pytest.mark.parametrize("channels", [1, 5, 49, 1000])
def test_each_filter_reads_every_channel(channels):
    net = resonators.draw(channels, 10, np.random.default_rng(0))
    assert net.mixtures.reshape(-1, 3, 4, channels).any((0, 2)).all()


def test_a_call_that_would_leave_its_buffers_is_refused():
    net, inputs, lengths = case(2, 5, 1)
    with pytest.raises(ValueError, match="lengths"):
        cpu.run(net, inputs, lengths + 1, *net.initial_state(2))
    with pytest.raises(ValueError, match="sources"):
        cpu.run(net._replace(sources=net.sources + 16), inputs, lengths, *net.initial_state(2))
    with pytest.raises(ValueError, match="state"):
        cpu.run(net, inputs, lengths, *net.initial_state(1))
