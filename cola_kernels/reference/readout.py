"""The readout and the step sizes of a network with one recurrent layer, for EGRU and ConvRNN."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cola_kernels.reference.losses import cross_entropy, squared_error
from cola_kernels.reference.network import with_one
from cola_kernels.reference.rule import Settings
from cola_kernels.reference.step_size import Norms, normalized_steps


class Score(NamedTuple):
    """One step's outcome, per row."""

    outputs: np.ndarray
    loss: np.ndarray
    w: np.ndarray  # 0 where the row is not scored
    r: np.ndarray  # the trace that was read
    e: np.ndarray
    g: np.ndarray  # the gradient of w l by the cell's output


@dataclass
class Readout:
    W: np.ndarray  # [W_hy b_y]: [K, H + 1]
    norms: Norms  # with one layer
    settings: Settings
    classes: bool
    normalized: bool

    def score(self, r: np.ndarray, h: np.ndarray, y: np.ndarray, w: np.ndarray) -> Score:
        kappa = self.settings.readout_decay
        r = kappa * r + (1 - kappa) * h
        o = with_one(r) @ self.W.T
        loss, error, has_target = (cross_entropy if self.classes else squared_error)(o, y)
        w = np.where(has_target, w, 0)
        e = w[:, None] * error
        return Score(o, loss, w, r, e, (1 - kappa) * e @ self.W[:, :-1])

    def update(self, score: Score, lr: float, pre: np.ndarray, signal: np.ndarray) -> tuple[float, np.ndarray]:
        """Returns the rate and the recurrent layer's steps. `pre` and `signal`, d / w, hold the scored rows alone."""
        scored = score.w > 0
        e, post = score.e[scored], with_one(score.r[scored])
        rate, step_o, step_i = lr, lr / len(e), np.full((1, signal.shape[1]), lr / len(e))
        if self.normalized:
            rate, step_o, step_i = normalized_steps(self.norms, lr, e / score.w[scored, None], post, [pre], [signal])
        self.W[:, :-1] *= 1 - self.settings.weight_decay * rate
        self.W -= self.settings.readout_lr_ratio * step_o * e.T @ post
        return rate, step_i[0]
