"""One time step of a convolutional recurrent network that learns online. Maps are [rows, Y, X, channels].

A position counts as a row in every mean, so the statistics and the step sizes are per channel.
"""

from dataclasses import dataclass, field

import numpy as np

from cola_kernels.reference.network import with_one
from cola_kernels.reference.readout import Readout, Score
from cola_kernels.reference.rule import EPS, LoopGain
from cola_kernels.reference.scans import signal
from cola_kernels.reference.step_size import DECAY


@dataclass
class Convolution:
    """3x3, with zero padding of 1."""

    K: np.ndarray  # [out, 3, 3, in]
    b: np.ndarray
    stride: int = 1

    def _windows(self, padded: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
        _, Y, X, _ = padded.shape
        return [
            (i, j, padded[:, i : Y - 2 + i : self.stride, j : X - 2 + j : self.stride]) for i, j in np.ndindex(3, 3)
        ]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.b + sum(window @ self.K[:, i, j].T for i, j, window in self._windows(_pad(x)))

    def transposed(self, d: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The gradient by x."""
        g = _pad(np.zeros_like(x))
        for i, j, window in self._windows(g):
            window += d @ self.K[:, i, j]
        return g[:, 1:-1, 1:-1]

    def update(self, d: np.ndarray, x: np.ndarray, shrink: float) -> None:
        """d holds the step sizes already."""
        self.K, self.b = shrink * self.K, shrink * self.b - d.sum(axis=(0, 1, 2))
        for i, j, window in self._windows(_pad(x)):
            self.K[:, i, j] -= np.einsum("byxo,byxi->oi", d, window)


def _pad(x: np.ndarray) -> np.ndarray:
    return np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])


def _patches(x: np.ndarray) -> np.ndarray:
    """One vector per row whose squared length is a patch's on average: 1 + 9 C mean(x^2)."""
    return with_one(3 * x.reshape(len(x), -1) / np.sqrt(x[0, ..., 0].size))


@dataclass
class ConvRNN:
    encoder: list[Convolution]  # each followed by a ReLU
    encoder_norms: list[np.ndarray]  # per layer, the averages of 1, of |patch|^2 and of each channel's (d / w)^2
    input: Convolution  # K_xh and b
    recurrent: Convolution  # K_hh; its bias stays 0
    gain: LoopGain
    readout: Readout
    encoder_lr_ratio: float
    # Each scored step's delta, step sizes, w and rate, until `update_input_layers` uses them.
    owed: list[tuple[np.ndarray, np.ndarray, np.ndarray, float]] = field(default_factory=list)

    def encode(self, images: np.ndarray) -> list[np.ndarray]:
        maps = [images]
        for layer in self.encoder:
            maps.append(np.maximum(layer(maps[-1]), 0))
        return maps

    def learn(
        self, state: np.ndarray, images: np.ndarray, target: np.ndarray, w: np.ndarray, lr: float
    ) -> tuple[np.ndarray, Score]:
        """`state` is [6, rows, Y, X, H]: h, the trace r of its mean, and the last s, delta, slope and scored."""
        _, _, Y, X, H = state.shape
        h_prev, features = state[0], self.encode(images)[-1]
        h = np.tanh(self.recurrent(h_prev) + self.input(features))
        score, settings = self.readout.score(state[1, :, 0, 0], h.mean(axis=(1, 2)), target, w), self.readout.settings

        scored, slope = score.w > 0, 1 - h**2
        s = slope * score.g[:, None, None] / (Y * X)
        prev = state[2:].reshape(4, -1, H)
        now = signal(s.reshape(-1, H), slope.reshape(-1, H), self.gain, prev, scored.repeat(Y * X), settings)
        now = now.reshape(4, *h.shape)
        if scored.any():
            delta = now[1]
            unweighted = delta[scored] / score.w[scored, None, None, None]
            pre = _patches(np.concatenate([h_prev, features], axis=3)[scored])
            rate, step = self.readout.update(score, lr, pre, unweighted.reshape(-1, H))
            if self.readout.normalized:
                step = step / np.sqrt(Y * X)
            self.recurrent.update(step * delta, h_prev, 1 - settings.weight_decay * rate)
            self.recurrent.b[:] = 0
            self.owed.append((delta, step, score.w, rate))
        return np.array([h, np.broadcast_to(score.r[:, None, None], h.shape), *now]), score

    def update_input_layers(self, images: np.ndarray) -> None:
        """After each frame, or a still image's last step: K_xh learns the summed signal, the encoder the mean."""
        if not self.owed:
            return
        delta, steps, weights, rates = map(np.array, zip(*self.owed, strict=True))
        self.owed, maps, w, rate = [], self.encode(images), weights.mean(axis=0), self.encoder_lr_ratio * rates.mean()
        g, scored = self.input.transposed(delta.mean(axis=0), maps[-1]), w > 0
        shrink = np.prod(1 - self.readout.settings.weight_decay * rates)
        self.input.update(steps.mean(axis=0) * delta.sum(axis=0), maps[-1], shrink)
        for index, layer in reversed(list(enumerate(self.encoder))):
            x, d = maps[index], g * (maps[index + 1] > 0)
            g, step = layer.transposed(d, x), rate / scored.sum()
            if self.readout.normalized:
                unweighted = (d[scored] / w[scored, None, None, None]).reshape(-1, d.shape[3])
                pre_power = np.mean(np.sum(_patches(x[scored]) ** 2, axis=1))
                norms = self.encoder_norms[index]
                norms += (1 - DECAY) * (np.hstack([1, pre_power, np.mean(unweighted**2, axis=0)]) - norms)
                step = rate / (np.sqrt(len(unweighted)) * norms[1] / norms[0] * np.sqrt(norms[2:] / norms[0] + EPS))
            layer.update(step * d, x, 1 - self.readout.settings.weight_decay * rate)
