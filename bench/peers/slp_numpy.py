"""SLP and the spiking engine in vectorised float32 NumPy, written for speed."""

from functools import cache
from itertools import pairwise

import numpy as np


def gain(dW, strengths):
    a, b, c, d = strengths
    P = np.maximum(dW, 0)
    N = dW - P
    across, down = np.ones(dW.shape[1], np.float32), np.ones(dW.shape[0], np.float32)  # BLAS sums faster than sum()

    def scaled(sums, strength):
        return sums * np.float32(strength / (np.abs(sums).max() or 1))

    P *= 1 + scaled(P @ across, a)[:, None] + (scaled(down @ P, c) if c else 0)
    N *= 1 + scaled(N @ across, -b)[:, None] + scaled(down @ N, -d)
    P += N
    return P


@cache
def _shares(length, radius):
    places = np.arange(length)
    siblings = np.minimum(places, radius) + np.minimum(places[::-1], radius)
    return (1 / np.maximum(siblings, 1)).astype(np.float32)


def _amounts(dW, ltp, ltd, shares):
    if ltp == ltd:
        return dW * (ltd * shares)
    amounts = np.minimum(dW, 0)
    amounts *= ltd * shares
    if ltp:
        amounts += np.maximum(dW, 0) * (ltp * shares)
    return amounts


def spread(dW, strengths, radii):
    """`share`, as differences of prefix sums."""
    (a, b, c, d), (r, s), (m, n) = strengths, radii, dW.shape
    A = _amounts(dW, a, b, _shares(n, r))
    sums = np.empty((m, n + 2 * r + 1), np.float32)
    sums[:, : r + 1] = 0
    np.cumsum(A, 1, out=sums[:, r + 1 : n + r + 1])
    sums[:, n + r + 1 :] = sums[:, n + r, None]
    U = sums[:, 2 * r + 1 :] - sums[:, :n]
    U -= A
    U += dW
    B = _amounts(dW, c, d, _shares(m, s)[:, None])
    U -= B
    for above, row in pairwise(B):  # faster than cumsum down the columns
        row += above
    U[: m - s] += B[s:]
    U[m - s :] += B[-1]
    U[s + 1 :] -= B[: m - s - 1]
    return U


class SpikingNetwork:
    """Starts from a copy of a `ck.slp.Network`. `slp(dW)` gives the update to add."""

    def __init__(self, net, slp):
        self.options, self.slp, self.rng = net.options, slp, np.random.default_rng(0)
        self.W1, self.W2, self.b1, self.b2 = (p.numpy().copy() for p in net.parameters())
        self.signs = np.float32(-1) ** np.arange(len(self.W2), dtype=np.float32)[:, None]

    def run(self, currents, teacher):
        leak, feedback = self.options.leak, self.W2.T.copy()
        v_h, h = np.zeros((2, *currents.shape[1:]), np.float32)
        v_o, o, s_o = np.zeros((3, len(v_h), len(self.b2)), np.float32)
        bias = self.b2 + teacher
        for current in currents:
            v_h *= leak
            v_h += current
            v_h += s_o @ feedback
            s_h = (v_h >= 1).astype(np.float32)
            v_h -= s_h
            h += s_h
            v_o = leak * v_o + s_h @ self.W2 + bias
            s_o = (v_o >= 1).astype(np.float32)
            v_o -= s_o
            o += s_o
        return h / len(currents), o / len(currents)

    def learn(self, inputs, labels):
        steps, size, (lr1, lr2) = self.options.steps, self.options.batch_size, self.options.lr
        targets = 0.8 * np.eye(len(self.b2), dtype=np.float32)
        for first in range(0, len(inputs), size):
            x = inputs[first : first + size]
            lit = np.flatnonzero(x.any(0))  # the other pixels never spike in this batch
            spikes = (self.rng.random((steps, len(x), len(lit)), np.float32) < x[:, lit]).astype(np.float32)
            currents = (spikes.reshape(-1, len(lit)) @ self.W1[lit] + self.b1).reshape(steps, len(x), -1)
            h, o = self.run(currents, 0)
            h_taught, o_taught = self.run(currents, targets[labels[first : first + size]] - o)
            dh, do = (h_taught - h) * (lr1 / size), (o_taught - o) * (lr2 / size)
            rates = np.zeros_like(x)
            rates[:, lit] = spikes.mean(0)
            self.W1 += self.slp(rates.T @ dh)
            self.W2 = self.signs * np.maximum(self.signs * (self.W2 + self.slp(h.T @ do)), 0)
            self.b1 += dh.sum(0)
            self.b2 += do.sum(0)
