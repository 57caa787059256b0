"""The three engines of the excitatory/inhibitory network in float64, up to the update that SLP then acts on.

Weights are [pre, post]. x is [B, D], input spikes are [T, B, D] and y is one-hot, [B, K]. Updates are sums over the
batch, for a learning rate of 1. Potentials are in units of the threshold.
"""

from dataclasses import dataclass

import numpy as np

Rates = tuple[np.ndarray, np.ndarray]  # hidden, output

TARGET_RATE = 0.8
RELAXATION = NUDGE = 0.5
TAUGHT_STEPS = 5


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def input_spikes(x: np.ndarray, steps: int, streams: np.ndarray) -> np.ndarray:
    """An input spikes with probability x. The random number is a hash of the stream, the step and the input."""
    places = np.arange(steps * x.shape[1], dtype=np.uint32).reshape(steps, 1, -1)
    bits = _mix(_mix(streams.astype(np.uint32))[:, None] + places * np.uint32(0x9E3779B9))
    return ((bits >> 8) / 2**24 < x.astype(np.float32)).astype(np.float64)


def excitatory(count: int) -> np.ndarray:
    return np.arange(count) % 2 == 0


def project(W: np.ndarray) -> np.ndarray:
    """Dale's law: a neuron's outgoing weights all have its sign."""
    return np.where(excitatory(len(W))[:, None], np.maximum(W, 0), np.minimum(W, 0))


@dataclass(frozen=True)
class Neuron:
    """Eq. 1, in steps. `leak` and `synapse` are what a step leaves of the potential and of the current."""

    leak: float = 0.8
    synapse: float = 0.0
    conductance: float = 0.0  # g_EI / g_L
    refractory: int = 0
    reset: str = "subtract"

    def step(self, state: np.ndarray, drive: np.ndarray, is_excitatory: np.ndarray | bool) -> np.ndarray:
        """Advances state = (potential, current, steps left to wait) in place and returns the spikes."""
        v, current, wait = state
        reversal = np.where(is_excitatory, 2.0, 1.0)
        current[:] = self.synapse * current + (1 - self.synapse) * drive
        v[:] = np.where(wait > 0, v, self.leak * v - (1 - self.leak) * self.conductance * (v - reversal) + current)
        spikes = (v >= 1) & (wait <= 0)
        v -= spikes * (v if self.reset == "zero" else 1)
        wait[:] = np.maximum(wait - 1, spikes * self.refractory)
        return spikes


def spiking_phases(
    weights: list[np.ndarray], biases: list[np.ndarray], spikes: np.ndarray, y: np.ndarray, neuron: Neuron
) -> tuple[Rates, Rates]:
    """The rates of the free and of the taught phase."""
    (W1, W2), (b1, b2) = weights, biases
    currents = spikes @ W1 + b1

    def run(teacher: np.ndarray) -> Rates:
        hidden, output = np.zeros((3, *currents.shape[1:])), np.zeros((3, *y.shape))
        h, o, s_o = np.zeros_like(hidden[0]), np.zeros(y.shape), np.zeros(y.shape)
        for current in currents:
            s_h = neuron.step(hidden, current + s_o @ W2.T, excitatory(len(W2)))
            s_o = neuron.step(output, s_h @ W2 + b2 + teacher, True)
            h, o = h + s_h, o + s_o
        return h / len(spikes), o / len(spikes)

    free = run(np.zeros(y.shape))
    return free, run(TARGET_RATE / (1 + neuron.refractory) * y - free[1])


def rate_phases(
    weights: list[np.ndarray], biases: list[np.ndarray], x: np.ndarray, y: np.ndarray, steps: int
) -> tuple[Rates, Rates]:
    """Descent on the energy (Eq. 3 and 4), and then on the energy plus the cost (Eq. 6)."""
    (W1, W2), (b1, b2) = weights, biases
    current = x @ W1 + b1

    def relax(h: np.ndarray, o: np.ndarray, steps: int, nudge: float) -> Rates:
        for _ in range(steps):
            h = np.clip(h + RELAXATION * (current + o @ W2.T - h), 0, 1)
            o = np.clip(o + RELAXATION * (h @ W2 + b2 - o + nudge * (y - o)), 0, 1)
        return h, o

    free = relax(np.zeros_like(current), np.zeros(y.shape), steps, 0)
    return free, relax(*free, TAUGHT_STEPS, NUDGE)


def stdp(pre: np.ndarray, post: np.ndarray, pre_later: np.ndarray, post_later: np.ndarray, form: str) -> np.ndarray:
    if form == "pre":
        return (pre_later - pre).T @ post  # Eq. 8
    if form == "post":
        return pre.T @ (post_later - post)  # Eq. 9
    return pre_later.T @ post_later - pre.T @ post  # Eq. 10


def plastic_updates(x: np.ndarray, free: Rates, taught: Rates, form: str) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The updates of the weights and of the biases. The rate engine divides them by NUDGE."""
    dW = [stdp(x, free[0], x, taught[0], form), stdp(*free, *taught, form)]
    return dW, [(later - earlier).sum(0) for earlier, later in zip(free, taught, strict=True)]


def gradient_updates(
    weights: list[np.ndarray], biases: list[np.ndarray], spikes: np.ndarray, y: np.ndarray, leak: float
) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """The logits, and minus the surrogate gradient of the cross-entropy for the weights and the biases."""
    steps, layers, potentials = len(spikes), [spikes], []
    for W, b in zip(weights[:-1], biases[:-1], strict=True):
        u = layers[-1] @ W + b
        for t in range(1, steps):
            u[t] += leak * u[t - 1] * (u[t - 1] < 1)
        potentials.append(u)
        layers.append((u >= 1).astype(np.float64))

    rates = layers.pop().mean(0)
    z = rates @ weights[-1] + biases[-1]
    p = np.exp(z - z.max(1, keepdims=True))
    error = y - p / p.sum(1, keepdims=True)
    dW, db = [rates.T @ error], [error.sum(0)]
    g = error @ weights[-1].T / steps
    for W, below, u in zip(weights[-2::-1], layers[::-1], potentials[::-1], strict=True):
        q = g * np.maximum(0, 1 - np.abs(u - 1))
        for t in reversed(range(steps - 1)):
            q[t] += leak * (u[t] < 1) * q[t + 1]
        dW.insert(0, np.einsum("tbi,tbj->ij", below, q))
        db.insert(0, q.sum((0, 1)))
        g = q @ W.T
    return z, dW, db
