"""Draws a fixed net of resonators for some data, and turns series into its pooled features."""

from dataclasses import replace
from importlib import import_module

import numpy as np

from cola_kernels.spec.pooled import MIXTURES, POOLS, SOURCES, TAPS, PooledNet
from cola_learn.training import Sequences
from cola_learn.training.loop import gather

FILTERS = (0, 0, 1), (0, -1, 1), (1, -2, 1)  # the series, its differences and its second differences
UNITS = 2304
FEATURES = len(POOLS) * UNITS
RESONATORS = 32  # to a bank
SHORTEST_PERIOD = 2.2  # steps; the longest is twice the median series
LEAST_DECAY, MOST_DECAY = 0.25, 2  # a resonator's time constant, in periods
NEIGHBOURS = 8  # a unit's sources lie within so many outputs of its place
PROBES = 64  # moments at which the outputs are sampled, for their sizes and the thresholds
CHUNK_VALUES = 2**20  # inputs that are scaled at a time
ROWS = 256  # series to a call
BACKENDS = {"cpp": "cola_kernels.cpu.pooled", "reference": "cola_kernels.reference.pooled"}


def bank_count(channels: int) -> int:
    """Several channels need more banks to share them out. The number divides UNITS, and len(FILTERS) divides it."""
    return 18 if channels == 1 else 48


def draw(channels: int, length: float, rng: np.random.Generator) -> PooledNet:
    """A net for series of about this length, whose units are left for `tune` to set."""
    banks = bank_count(channels)
    units, outputs = UNITS // banks, 2 * RESONATORS
    period = np.geomspace(SHORTEST_PERIOD, max(4, 2 * length), RESONATORS)
    tau = period * np.exp(rng.uniform(np.log(LEAST_DECAY), np.log(MOST_DECAY), (banks, RESONATORS)))
    constants = np.stack(np.broadcast_arrays(-np.log(tau), 2 * np.pi / period), axis=-1)

    # Units go in order of place, which keeps their sources in the cache.
    places = np.sort(rng.integers(outputs, size=(banks, units, 1)), axis=1)
    sources = np.abs(places + rng.integers(-NEIGHBOURS, NEIGHBOURS + 1, (banks, units, SOURCES)))
    sources = np.minimum(sources, 2 * outputs - 1 - sources)
    return PooledNet(
        mixtures=_mixtures(banks, channels, rng).astype(np.float32),
        filters=np.resize(FILTERS, (banks, TAPS)).astype(np.float32),
        constants=constants.astype(np.float32),
        sources=sources.astype(np.int32),
        weights=np.zeros(sources.shape, np.float32),
        thresholds=np.zeros((banks, units), np.float32),
    )


def _mixtures(banks: int, channels: int, rng: np.random.Generator) -> np.ndarray:
    """Some banks read one channel alone. For each filter, all channels are dealt out among the others' mixtures."""
    mixtures = np.zeros((banks // len(FILTERS), len(FILTERS), MIXTURES, channels))
    alone, together = np.split(mixtures, [len(mixtures) // 4])

    def dealt(*shape: int) -> np.ndarray:
        rounds = -(-np.prod(shape) // channels)
        return np.resize([rng.permutation(channels) for _ in range(rounds)], shape)

    np.put_along_axis(alone, dealt(len(alone), len(FILTERS), 1, 1), 1, axis=-1)
    share = -(-channels // (len(together) * MIXTURES))
    for each_filter in together.swapaxes(0, 1):
        chosen = dealt(len(together), MIXTURES, share)
        np.put_along_axis(each_filter, chosen, rng.choice([-1, 1], chosen.shape), axis=-1)
    return mixtures.reshape(banks, MIXTURES, channels)


def tune(net: PooledNet, data: Sequences, live: np.ndarray, rng: np.random.Generator) -> PooledNet:
    """Gives weights and a threshold to each unit that has none, if it reads a channel that is `live`.

    The weights are N(0, 1) over each source's deviation. The threshold is the unit's value at a random moment.
    """
    probes = data[rng.integers(len(data), size=PROBES)]
    probes = replace(probes, lengths=1 + rng.integers(probes.lengths))
    no_units = net._replace(sources=net.sources[:, :0], weights=net.weights[:, :0], thresholds=net.thresholds[:, :0])
    outputs = _run(no_units, probes)[0].astype(float)

    bank = np.arange(len(net.sources))[:, None, None]
    deviation = np.maximum(outputs.std(0)[bank, net.sources], 1e-6)  # the probes may all miss rare events
    is_live = (np.abs(net.mixtures) @ live > 0)[bank, net.sources // 2 % MIXTURES]
    weights = is_live * rng.standard_normal(deviation.shape) / deviation
    moment = rng.integers(PROBES, size=(*net.thresholds.shape, 1))
    thresholds = (outputs[moment, bank, net.sources] * weights).sum(-1)
    weights *= np.where(thresholds < 0, -1, 1)[..., None]

    tuned = np.count_nonzero(net.weights, axis=-1) > 0
    return net._replace(
        weights=np.where(tuned[..., None], net.weights, weights).astype(np.float32),
        thresholds=np.where(tuned, net.thresholds, np.abs(thresholds)).astype(np.float32),
    )


def features(net: PooledNet, data: Sequences, backend: str = "cpp") -> np.ndarray:
    """[N, FEATURES]: each unit's root share of steps above its threshold, its rises per step, and its maximum."""
    pools = _run(net, data, backend)[1]
    count, rises, _ = np.moveaxis(pools, 2, 0)
    lengths = data.lengths[:, None, None].astype(np.float32)
    np.sqrt(np.divide(count, lengths, out=count), out=count)
    rises /= lengths
    return pools.reshape(len(data), -1)


def _run(net: PooledNet, data: Sequences, backend: str = "cpp") -> tuple[np.ndarray, np.ndarray]:
    """The last outputs and the pools. Series go by length, a chunk of steps at a time."""
    run = import_module(BACKENDS[backend]).run
    order = np.argsort(-data.lengths, kind="stable")
    state, pools = net.initial_state(len(data))
    for first in range(0, len(data), ROWS):
        rows = slice(first, first + ROWS)
        part, done = data[order[rows]], 0
        while live := int((part.lengths > done).sum()):
            steps = min(part.lengths[0] - done, max(16, CHUNK_VALUES // (live * data.steps.shape[1])))
            # A series' first value stands for the steps before it.
            offsets = np.arange(done + 1 - TAPS, done + steps).clip(0, part.lengths[:live, None] - 1)
            inputs = gather(data.steps, part.starts[:live, None] + offsets).transpose(0, 1)
            inputs = data.prepare(inputs) if data.prepare else inputs
            lengths = np.minimum(part.lengths[:live] - done, steps).astype(np.int64)
            run(net, inputs.numpy(), lengths, state[rows][:live], pools[rows][:live])
            done += steps
    if (np.diff(order) > 0).all():
        return state, pools
    return state[np.argsort(order)], pools[np.argsort(order)]
