"""The fixed net of spec/pooled.py."""

import numpy as np

from cola_kernels.cells import LRU
from cola_kernels.reference.cells import lru
from cola_kernels.spec.pooled import MIXTURES, TAPS, PooledNet


def run(net: PooledNet, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray, pools: np.ndarray) -> None:
    """Moves `state` and `pools` on by each row's length. `inputs`, [B, TAPS - 1 + T, D], begins with earlier steps.

    A unit's pools are its steps above its threshold, the times that it rose above it, and its maximum or else 0.
    """
    banks, resonators, _ = net.constants.shape
    constants = np.moveaxis(net.constants.astype(float), -1, 0)

    def units(outputs: np.ndarray) -> np.ndarray:
        return (outputs[np.arange(banks)[:, None, None], net.sources] * net.weights).sum(-1)

    for row, length in enumerate(lengths):
        outputs = state[row].astype(float)
        count, rises, maximum = pools[row].astype(float).swapaxes(0, 1)
        for t in range(length):
            was_above = units(outputs) > net.thresholds
            mixed = np.einsum("bk,bmd,kd->bm", net.filters, net.mixtures, inputs[row, t : t + TAPS].astype(float))
            x = mixed[None, :, np.arange(resonators) % MIXTURES]
            planes = np.array([outputs[:, 0::2], outputs[:, 1::2]])
            outputs[:, 0::2], outputs[:, 1::2] = lru.step(LRU(), x, x, planes, constants).after

            value = units(outputs)
            above = value > net.thresholds
            count += above
            rises += above & ~was_above
            maximum = np.maximum(maximum, value)
        state[row] = outputs
        pools[row] = np.stack([count, rises, maximum], axis=1)
