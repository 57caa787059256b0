"""The SLP operators and the network's engines, beside NumPy and numba."""

from functools import cache, partial

import numpy as np
import pytest
import scipy.sparse
import torch
from threadpoolctl import threadpool_limits

from bench.harness import THREAD_COUNTS, Table, on_threads
from bench.peers import slp_numba, slp_numpy
from cola_kernels import slp
from cola_learn.slp.data import load
from tests.support import data_folder

OURS = "cola-kernels"
COPY = "a plain copy"  # which `gain` cannot beat on one thread: it reads the matrix twice and writes it once
STRENGTHS = slp.preset("both", 0.1)
SHAPES = [(784, 500), (100, 60), (3000, 2100)]  # the kernels were tuned on the first
SPARSE = [((784, 500), 0.01), ((784, 500), 0.1), ((784, 500), 0.5), ((100_000, 100_000), 0.001)]

DENSE = Table("Microseconds per call on a dense float32 update")
CSR = Table("Microseconds per call of spread on a CSR float32 update")
TRAINING = Table("Microseconds per MNIST training sample, 784-500-10")
STEP = Table("Microseconds per Adam step on a 784 x 500 layer")


def enter(measure, table, case, name, threads, call, per=1):
    """Each contender is reported at its best thread count, and ours also on one thread."""
    with on_threads(threads), threadpool_limits(threads, "blas"):
        microseconds = measure(table, case, name, call, per)
    if name == OURS and threads == 1:
        table.notes[case] = {"ours on one thread": f"{float(f'{microseconds:.3g}'):g}"}


def update(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@cache
def sparse_update(shape, density):
    rng = np.random.default_rng(0)
    places = np.sort(rng.integers(np.prod(shape), size=round(-np.log1p(-density) * np.prod(shape))))
    places = places[np.diff(places, prepend=-1) > 0]
    rows, columns = (part.astype(np.int32) for part in np.divmod(places, shape[1]))
    return scipy.sparse.csr_array((rng.standard_normal(len(places), np.float32), (rows, columns)), shape)


def numba_csr(dW):
    return slp_numba.spread_csr(dW.indptr, dW.indices, dW.data, dW.shape[1], STRENGTHS, slp.radii(dW.shape))


def numpy_network(net):
    forms = {
        "share": lambda dW: slp_numpy.spread(dW, STRENGTHS, slp.radii(dW.shape)),
        "gain": lambda dW: slp_numpy.gain(dW, STRENGTHS),
        None: lambda dW: dW,
    }
    return slp_numpy.SpikingNetwork(net, forms[net.options.form])


@cache
def mnist():
    """After a first 10,000 samples, so that the network spikes as it does in most of an epoch."""
    inputs, labels = load("mnist", data_folder("mnist"), False).train
    return (inputs[:10_000], labels[:10_000]), (inputs[10_000:14_000], labels[10_000:14_000])


def test_the_peers_compute_the_same():
    dW, stored = update(SHAPES[0]), sparse_update(*SPARSE[1])
    for peer in (slp_numpy, slp_numba):
        np.testing.assert_allclose(peer.gain(dW, STRENGTHS), slp.gain(dW, STRENGTHS), atol=1e-5)
        np.testing.assert_allclose(peer.spread(dW, STRENGTHS, (50, 78)), slp.spread(dW, STRENGTHS, (50, 78)), atol=1e-5)
    np.testing.assert_allclose(numba_csr(stored), slp.spread(stored, STRENGTHS, (50, 78)).data, atol=1e-5)
    # With inputs of 0 and 1, the input spikes are not random.
    inputs, labels = (mnist()[0][0][:20] > 0.5).astype(np.float32), mnist()[0][1][:20]
    net = slp.Network((784, 500, 10), seed=0)
    peer, before = numpy_network(net), net.weights[0].numpy().copy()
    peer.learn(inputs, labels), net.learn(inputs, labels)
    assert np.linalg.norm(peer.W1 - net.weights[0].numpy()) < 0.05 * np.linalg.norm(peer.W1 - before)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize("name", [OURS, "NumPy", "numba", COPY])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("operator", ["spread", "gain"])
def test_dense(measure, operator, shape, name, threads):
    dW = update(shape)
    if name == COPY:
        call = dW.copy
    else:
        function = getattr({OURS: slp, "NumPy": slp_numpy, "numba": slp_numba}[name], operator)
        call = partial(function, dW, STRENGTHS, *[slp.radii(shape)] * (operator == "spread"))
    enter(measure, DENSE, f"{operator}, {shape[0]} x {shape[1]}", name, threads, call)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize("name", [OURS, "numba"])
@pytest.mark.parametrize(("shape", "density"), SPARSE, ids=str)
def test_csr(measure, shape, density, name, threads):
    dW = sparse_update(shape, density)
    call = partial(slp.spread, dW, STRENGTHS, slp.radii(shape)) if name == OURS else partial(numba_csr, dW)
    enter(measure, CSR, f"{shape[0]:,} x {shape[1]:,}, {100 * density:g}%", name, threads, call)


@pytest.mark.parametrize("threads", THREAD_COUNTS)
@pytest.mark.parametrize(
    ("engine", "form", "name"),
    [
        *(("spiking", form, name) for form in ("share", "gain", None) for name in (OURS, "NumPy")),
        ("rate", "share", OURS),
        ("gradient", "share", OURS),
    ],
)
def test_training(measure, engine, form, name, threads):
    warm_up, (inputs, labels) = mnist()
    net = slp.Network((784, 500, 10), engine=engine, form=form, seed=0).fit(*warm_up)
    learner, count = (net, len(inputs)) if name == OURS else (numpy_network(net), 200)
    call = partial(learner.learn, inputs[:count], labels[:count])
    enter(measure, TRAINING, f"{engine}, {form or 'no SLP'}", name, threads, call, per=count)


@pytest.mark.parametrize("name", ["with attach", "without"])
def test_attach(measure, name):
    layer = torch.nn.Linear(784, 500)
    layer(torch.randn(8, 784)).square().mean().backward()
    optimizer = torch.optim.Adam(layer.parameters(), 1e-5)
    if name == "with attach":
        slp.attach(optimizer, STRENGTHS)
    measure(STEP, "Adam", name, optimizer.step)
