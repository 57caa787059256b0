"""COLA's teaching signal and its running statistics (Wang, Gao and Chen, 2026). Arrays are [rows, units]."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cola_kernels.spec.settings import Settings

# Only there to keep 0 / 0 away. The averages are often below 1e-8, so an ordinary epsilon would make mu 0.
EPS = 1e-30


@dataclass
class LoopGain:
    """Per unit. All start at 0 and last across sequences."""

    S: np.ndarray
    Q: np.ndarray
    alpha: np.ndarray  # how much of delta persists from one step to the next
    SAC: np.ndarray
    SAA: np.ndarray
    mu: np.ndarray  # the gain of the loop from a unit back to itself


class Signal(NamedTuple):
    """One step's same-step gradient s, teaching signal delta and slope phi'."""

    s: np.ndarray
    delta: np.ndarray
    slope: np.ndarray


def teaching_signal(s: np.ndarray, slope: np.ndarray, mu: np.ndarray) -> Signal:
    """Backpropagation through time, collapsed to one division."""
    delta = s / (1 - mu * slope)
    return Signal(s, delta, slope)


def track_loop_gain(gain: LoopGain, now: Signal, prev: Signal, paired: np.ndarray, settings: Settings) -> None:
    """Fits alpha, then mu, over the `paired` rows: those scored at this step and at the one before."""
    if not paired.any():
        return

    def average(old: np.ndarray, new: np.ndarray, rho: float) -> np.ndarray:
        return rho * old + (1 - rho) * new[paired].mean(axis=0)

    gain.S = average(gain.S, now.delta * prev.delta, settings.rho_alpha)
    gain.Q = average(gain.Q, prev.delta**2, settings.rho_alpha)
    gain.alpha = np.clip(gain.S / (gain.Q + EPS), -settings.alpha_max, settings.alpha_max)

    A = gain.alpha * now.slope * prev.s - prev.slope * now.s
    C = gain.alpha * prev.s - now.s
    gain.SAC = average(gain.SAC, A * C, settings.rho_mu)
    gain.SAA = average(gain.SAA, A**2, settings.rho_mu)
    gain.mu = np.clip(gain.SAC / (gain.SAA + EPS), -settings.mu_max, settings.mu_max)
