"""The rule as a backward pass, beside the exact one, for one direction of one layer with fixed weights.

Sequences are [N, units]. `steps` lists, in forward order, the slice of N that each step takes; it holds rows 0, 1, ...
"""

import numpy as np

from cola_kernels.reference.rule import LoopGain, Settings, Signal, teaching_signal, track_loop_gain


def slope_at(h: np.ndarray, relu: bool) -> np.ndarray:
    return (h > 0).astype(float) if relu else 1 - h**2


def forward_scan(steps: list[slice], x: np.ndarray, W_hh: np.ndarray, h: np.ndarray, relu: bool) -> np.ndarray:
    """The outputs for x = W_xh u + b. Moves `h` [rows, units] from h_0 to h_n."""
    outputs = np.zeros_like(x)
    for step in steps:
        n = step.stop - step.start
        total = x[step] + h[:n] @ W_hh.T
        outputs[step] = h[:n] = np.maximum(total, 0) if relu else np.tanh(total)
    return outputs


def bptt_scan(steps: list[slice], g: np.ndarray, slope: np.ndarray, W_hh: np.ndarray) -> np.ndarray:
    """The exact delta, for the outputs' gradient g."""
    delta, future = np.zeros((2, *g.shape))
    for step in reversed(steps):
        n = step.stop - step.start
        delta[step] = slope[step] * (g[step] + future[:n])
        future[:n] = delta[step] @ W_hh
    return delta


def cola_scan(steps: list[slice], g: np.ndarray, slope: np.ndarray, gain: LoopGain, settings: Settings) -> np.ndarray:
    """COLA's delta, for the outputs' gradient g. Moves `gain` at each step."""
    delta = np.zeros_like(g)
    prev = np.zeros((4, max(step.stop - step.start for step in steps), g.shape[1]))
    for step in steps:
        n = step.stop - step.start
        scored = np.count_nonzero(g[step], axis=1) > 0
        prev[:, :n] = signal(slope[step] * g[step], slope[step], gain, prev[:, :n], scored, settings)
        delta[step] = prev[1, :n]
    return delta


def signal(
    s: np.ndarray, slope: np.ndarray, gain: LoopGain, prev: np.ndarray, scored: np.ndarray, settings: Settings
) -> np.ndarray:
    """One step of the rule. `prev` and the result are s, delta, slope and 1 in the scored rows, and 0 in the others."""
    now = teaching_signal(s, slope, gain.mu)
    track_loop_gain(gain, now, Signal(*prev[:3]), scored & (prev[3, :, 0] > 0), settings)
    return np.where(scored[:, None], [*now, np.ones_like(s)], 0)
