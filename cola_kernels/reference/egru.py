"""One time step of an event-based GRU (Subramoney et al., 2023) that learns online."""

from dataclasses import dataclass

import numpy as np

from cola_kernels.reference.online import with_one
from cola_kernels.reference.readout import Readout, Score
from cola_kernels.reference.rule import LoopGain
from cola_kernels.reference.scans import signal

SURROGATE_HEIGHT = 0.7
MAX_SLOPE = 1 + SURROGATE_HEIGHT


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


@dataclass
class EGRU:
    V: np.ndarray  # [3H, H]: the update gate z, the reset gate f and the candidate n
    W: np.ndarray  # [3H, D + 1], with the biases
    threshold: np.ndarray
    gain: LoopGain
    readout: Readout

    def learn(
        self, state: np.ndarray, x: np.ndarray, target: np.ndarray, w: np.ndarray, lr: float
    ) -> tuple[np.ndarray, Score]:
        """`state` is [7, rows, H]: the output y, its trace r, the last s, delta, slope and scored, and c."""
        y_prev, r, c_prev = state[0], state[1], state[6]
        Wz, Wf, Wn = np.split(with_one(x) @ self.W.T, 3, axis=1)
        Vz, Vf, m = np.split(y_prev @ self.V.T, 3, axis=1)
        z, f = sigmoid(Wz + Vz), sigmoid(Wf + Vf)
        n = np.tanh(Wn + f * m)
        v = z * c_prev + (1 - z) * n
        k = v > self.threshold
        y, c = k * v, v - k * self.threshold
        slope = k + v * SURROGATE_HEIGHT * np.maximum(0, 1 - np.abs(v - self.threshold))

        score, settings = self.readout.score(r, y, target, w), self.readout.settings
        scored = score.w > 0
        now = signal(slope * score.g, slope, self.gain, state[2:6], scored, settings)
        if scored.any():
            delta = now[1]
            dz, dn = delta * (c_prev - n) * z * (1 - z), delta * (1 - z) * (1 - n**2)
            df = dn * m * f * (1 - f)
            d, pre = np.hstack([dz, df, dn]), with_one(y_prev, x)
            rate, step = self.readout.update(score, lr, pre[scored], d[scored] / score.w[scored, None])
            shrink = 1 - settings.weight_decay * rate
            self.W = shrink * self.W - (step * d).T @ with_one(x)
            self.V = shrink * self.V - (step * np.hstack([dz, df, f * dn])).T @ y_prev
        return np.array([y, score.r, *now, c]), score
