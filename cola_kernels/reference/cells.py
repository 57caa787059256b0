"""The cells. Each turns its summed input x into an output h, a slope and c = d(state)/dx. Arrays are [rows, units]."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


@dataclass
class State:
    """What one layer carries from a step of a sequence to the next. All of it starts at 0."""

    h: np.ndarray
    r: np.ndarray  # the leaky trace of h that the readout reads; top layer only
    s: np.ndarray  # s, delta and slope of the last step where that step was scored, else 0
    delta: np.ndarray
    slope: np.ndarray
    scored: np.ndarray  # 1 or 0, the same for all units of a row
    v: np.ndarray  # membrane potential, in spiking cells
    w: np.ndarray  # adaptation current, in RadLIF


class Neurons(NamedTuple):
    """A spiking layer's constants, per unit. They are not trained."""

    lam: np.ndarray  # membrane leak
    beta: np.ndarray  # adaptation leak
    a: np.ndarray  # coupling of adaptation to the potential; 0 in RLIF
    b: np.ndarray  # coupling of adaptation to spikes; 0 in RLIF


def tanh_cell(x: np.ndarray, old: State) -> tuple[State, np.ndarray, np.ndarray]:
    h = np.tanh(x)
    return replace(old, h=h), 1 - h**2, np.ones(x.shape[1])


def lif_cell(x: np.ndarray, old: State, neurons: Neurons) -> tuple[State, np.ndarray, np.ndarray]:
    """RLIF and RadLIF (Bittar and Garner, 2022), with threshold and reset 1 and a triangle as the spike's slope."""
    lam, beta, a, b = neurons
    w = beta * old.w + a * old.v + b * old.h
    v = lam * (old.v - old.h) + (1 - lam) * (x - w)
    return replace(old, h=(v > 1).astype(float), v=v, w=w), np.maximum(0, 1 - np.abs(v - 1)), 1 - lam
