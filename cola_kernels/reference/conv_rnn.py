"""One time step of a convolutional recurrent network that learns online. Maps are [rows, Y, X, channels].

A position counts as a row in every mean, so the statistics and the step sizes are per channel.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cola_kernels.reference import losses
from cola_kernels.reference.network import with_one
from cola_kernels.reference.rule import EPS, LoopGain, Signal, teaching_signal, track_loop_gain
from cola_kernels.reference.step_size import SURGE_SHARE, StepSize, move
from cola_kernels.spec.design import GAIN, NORMS, Design
from cola_kernels.spec.settings import Settings


@dataclass
class Convolution:
    """3x3, with zero padding of 1. Learning changes its arrays in place."""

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
        self.K *= shrink
        self.b[:] = shrink * self.b - d.sum(axis=(0, 1, 2))
        for i, j, window in self._windows(_pad(x)):
            self.K[:, i, j] -= np.tensordot(d, window, ((0, 1, 2), (0, 1, 2)))


def _pad(x: np.ndarray) -> np.ndarray:
    return np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])


def _patches(x: np.ndarray) -> np.ndarray:
    """One vector per row whose squared length is a patch's on average: 1 + 9 C mean(x^2)."""
    return with_one(3 * x.reshape(len(x), -1) / np.sqrt(x[0, ..., 0].size))


def _unweighted(d: np.ndarray, w: np.ndarray) -> np.ndarray:
    """d / w at each position of the scored rows."""
    return (d[w > 0] / w[w > 0, None, None, None]).reshape(-1, d.shape[3])


class Lesson(NamedTuple):
    """What one scored step leaves for the input convolution and the encoder."""

    delta: np.ndarray
    steps: np.ndarray  # [H]
    w: np.ndarray
    rate: float


@dataclass
class ConvRNN:
    head: Design
    settings: Settings
    encoder: list[Convolution]  # each followed by a ReLU
    encoder_norms: list[np.ndarray | None]  # None for a frozen layer
    encoder_lr_ratio: float
    input: Convolution  # K_xh and b
    K_hh: np.ndarray
    readout: np.ndarray  # [W_hy b_y]
    stats: np.ndarray
    norms: np.ndarray
    lessons: list[Lesson] = field(default_factory=list)  # since the present images were first shown

    def norm(self, name: str) -> np.ndarray:
        return self.norms[(*NORMS, "pre").index(name), ...]

    def encode(self, images: np.ndarray) -> list[np.ndarray]:
        maps = [images]
        for layer in self.encoder:
            maps.append(np.maximum(layer(maps[-1]), 0))
        return maps

    def forward(self, h: np.ndarray, r: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The new h, the new trace r of its mean, and the outputs."""
        h = np.tanh(self._recurrent()(h) + self.input(features))
        kappa = self.settings.readout_decay
        r = kappa * r + (1 - kappa) * h.mean(axis=(1, 2))
        return h, r, with_one(r) @ self.readout.T

    def learn(
        self, state: np.ndarray, features: np.ndarray, y: np.ndarray, w: np.ndarray, lr: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """One step from `state`, [STATE, rows, Y, X, H]. Returns the new state, the outputs, the losses and w."""
        _, _, Y, X, H = state.shape
        h, r, o = self.forward(state[0], state[1, :, 0, 0], features)
        loss, error, has_target = losses.compare(self.head.loss, o, y)
        w = np.where(has_target, w, 0)
        e = w[:, None] * error
        g = (1 - self.settings.readout_decay) * e @ self.readout[:, :-1]

        scored = np.broadcast_to((w > 0)[:, None, None, None], h.shape)
        slope = np.where(scored, 1 - h**2, 0)
        gain = LoopGain(*self.stats[: len(GAIN)])
        gain.mu = np.clip(gain.mu, -self.settings.mu_max, self.settings.mu_max)
        now = teaching_signal(slope * g[:, None, None] / (Y * X), slope, gain.mu)
        if w.any():
            rows = (Signal(*np.reshape(signal, (3, -1, H))) for signal in (now, state[2:5]))
            track_loop_gain(gain, next(rows), next(rows), (scored & (state[5] > 0))[..., 0].ravel(), self.settings)
            self.stats[: len(GAIN)] = list(vars(gain).values())
            self._update(lr, w, e, with_one(r), now.delta, state[0], features)
        return np.array([h, np.broadcast_to(r[:, None, None], h.shape), *now, scored]), o, loss, w

    def _recurrent(self) -> Convolution:
        return Convolution(self.K_hh, np.zeros(len(self.K_hh)))

    def _update(
        self,
        lr: float,
        w: np.ndarray,
        e: np.ndarray,
        post: np.ndarray,
        delta: np.ndarray,
        h_prev: np.ndarray,
        features: np.ndarray,
    ) -> None:
        """The readout and K_hh learn at every step."""
        scored, (_, Y, X, H) = w > 0, delta.shape
        rate, step_o, steps = lr, lr / scored.sum(), np.full(H, lr / scored.sum())
        if self.head.update == "normalized":
            sizes = StepSize(self.norm("mass"), self.norm("error"), lr, e[scored] / w[scored, None])
            rate, step_o = sizes.rate, sizes.readout(self.norm("readout"), post[scored])
            pre = _patches(np.concatenate([h_prev, features], axis=3)[scored])
            steps = sizes.units(self.norm("pre"), pre, self.stats[len(GAIN)], _unweighted(delta, w)) / np.sqrt(Y * X)
        shrink = 1 - self.settings.weight_decay * rate
        if self.settings.readout_lr_ratio:
            self.readout[:, :-1] *= shrink
            self.readout -= self.settings.readout_lr_ratio * step_o * e.T @ post
        self._recurrent().update(steps * delta, h_prev, shrink)
        self.lessons.append(Lesson(delta, steps, w, rate))

    def end_showing(self, maps: list[np.ndarray]) -> np.ndarray:
        """After each frame, or a still image's last step: K_xh learns the summed signal, and the encoder the mean.

        Returns the summed gradient by the images.
        """
        delta, steps, weights, rates = map(np.array, zip(*self.lessons, strict=True))
        self.lessons = []
        w, rate = weights.mean(axis=0), self.encoder_lr_ratio * rates.mean()
        g, scored = self.input.transposed(delta.mean(axis=0), maps[-1]), w > 0
        shrink = np.prod(1 - self.settings.weight_decay * rates)
        self.input.update(steps.mean(axis=0) * delta.sum(axis=0), maps[-1], shrink)
        for index, layer in reversed(list(enumerate(self.encoder))):
            x, d, norms = maps[index], g * (maps[index + 1] > 0), self.encoder_norms[index]
            g = layer.transposed(d, x)
            if norms is None:
                continue
            step = rate / scored.sum()
            if self.head.update == "normalized":
                signal = _unweighted(d, w)
                pre_power = np.mean(np.sum(_patches(x[scored]) ** 2, axis=1))
                move(norms, np.hstack([1, pre_power, np.mean(signal**2, axis=0)]))
                pre_power = max(norms[1] / norms[0], SURGE_SHARE * pre_power)
                step = rate / (np.sqrt(len(signal)) * pre_power * np.sqrt(norms[2:] / norms[0] + EPS))
            layer.update(step * d, x, 1 - self.settings.weight_decay * rate)
        return g * len(rates)
