"""One time step of a recurrent network that learns online."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cola_kernels.reference.cells import Neurons, State, lif_cell, tanh_cell
from cola_kernels.reference.losses import cross_entropy, squared_error
from cola_kernels.reference.rule import LoopGain, Settings, Signal, teaching_signal, track_loop_gain
from cola_kernels.reference.step_size import Norms, normalized_steps


@dataclass
class Layer:
    W: np.ndarray  # [W_hh W_xh b]: [H, H + D + 1]
    gain: LoopGain
    neurons: Neurons | None  # None for tanh


@dataclass
class Network:
    layers: list[Layer]
    readout: np.ndarray  # [W_hy b_y]: [K, H + 1]
    norms: Norms
    settings: Settings
    classes: bool  # cross-entropy, or else squared error
    normalized: bool  # the normalised update, or else the paper's plain one


class Activity(NamedTuple):
    """What a layer's forward step leaves for the rule."""

    pre: np.ndarray  # [h_prev u 1]
    slope: np.ndarray
    c: np.ndarray


def with_one(*parts: np.ndarray) -> np.ndarray:
    return np.hstack([*parts, np.ones((len(parts[0]), 1))])


def forward(net: Network, states: list[State], u: np.ndarray) -> tuple[list[State], list[Activity], np.ndarray]:
    """Runs the layers bottom-up on inputs [rows, D]. Returns the new states, as yet unscored, and the outputs."""
    new_states, activities = [], []
    for layer, old in zip(net.layers, states, strict=True):
        pre = with_one(old.h, u)
        x = pre @ layer.W.T
        new, slope, c = tanh_cell(x, old) if layer.neurons is None else lif_cell(x, old, layer.neurons)
        zero = np.zeros_like(x)
        new_states.append(replace(new, s=zero, delta=zero, slope=zero, scored=zero))
        activities.append(Activity(pre, slope, c))
        u = new.h

    top, kappa = new_states[-1], net.settings.readout_decay
    top.r = kappa * top.r + (1 - kappa) * top.h
    return new_states, activities, with_one(top.r) @ net.readout.T


class Step(NamedTuple):
    states: list[State]
    outputs: np.ndarray
    loss: float  # the sum of w l over the scored rows
    weight: float  # the sum of their w
    input_grad: np.ndarray  # W_xh^T d


def learn(net: Network, states: list[State], u: np.ndarray, y: np.ndarray, w: np.ndarray, lr: float) -> Step:
    """A forward step, then the rule, with targets y and step weights w [rows]. Changes `net`."""
    new_states, activities, o = forward(net, states, u)
    loss, error, has_target = (cross_entropy if net.classes else squared_error)(o, y)
    scored = has_target & (w > 0)
    w = np.where(scored, w, 0)
    e = w[:, None] * error

    g = (1 - net.settings.readout_decay) * e @ net.readout[:, :-1]
    signals: list[np.ndarray] = []
    for layer, old, new, (_, slope, c) in reversed(list(zip(net.layers, states, new_states, activities, strict=True))):
        now = teaching_signal(slope * g, slope, layer.gain.mu)
        paired = scored & (old.scored[:, 0] > 0)
        track_loop_gain(layer.gain, now, Signal(old.s, old.delta, old.slope), paired, net.settings)
        new.scored = scored[:, None] * np.ones_like(slope)
        new.s, new.delta, new.slope = now.s, now.delta, new.scored * slope
        d = c * now.delta
        g = d @ layer.W[:, len(layer.W) : -1]
        signals.insert(0, d[scored])

    if scored.any():
        pre = [activity.pre[scored] for activity in activities]
        update(net, lr, w[scored, None], e[scored], with_one(new_states[-1].r)[scored], pre, signals)
    return Step(new_states, o, float(w @ loss), float(w.sum()), g)


def update(
    net: Network, lr: float, w: np.ndarray, e: np.ndarray, post: np.ndarray, pre: list[np.ndarray], d: list[np.ndarray]
) -> None:
    """The outer products, over the scored rows."""
    if net.normalized:
        rate, step_o, step_i = normalized_steps(net.norms, lr, e / w, post, pre, [signal / w for signal in d])
    else:
        rate, step_o, step_i = lr, lr / len(e), np.full((len(d), 1), lr / len(e))

    shrink = 1 - net.settings.weight_decay * rate
    net.readout[:, :-1] *= shrink
    net.readout -= net.settings.readout_lr_ratio * step_o * e.T @ post
    for layer, step, signal, z in zip(net.layers, step_i, d, pre, strict=True):
        layer.W = shrink * layer.W - (step * signal).T @ z
        if layer.neurons is not None:
            np.fill_diagonal(layer.W, 0)
