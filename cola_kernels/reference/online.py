"""One time step of a recurrent network that learns by COLA."""

from typing import NamedTuple

import numpy as np

from cola_kernels.reference import averaging, losses
from cola_kernels.reference.cells import Gradient
from cola_kernels.reference.centring import centred, move_centre
from cola_kernels.reference.network import Activity, Network, forward, readout_trace, unstack, with_one
from cola_kernels.reference.rule import LoopGain, Signal, teaching_signal, track_loop_gain
from cola_kernels.reference.step_size import StepSize
from cola_kernels.spec.design import GAIN, NORMS, STATE

SIGNAL = slice(STATE.index("s"), STATE.index("scored"))
SCORED = STATE.index("scored")


class Outcome(NamedTuple):
    outputs: np.ndarray
    loss: float  # the sum of w l over the scored rows
    weight: float  # the sum of their w
    input_grad: np.ndarray  # d W_xh^T


def learn(net: Network, state: np.ndarray, u: np.ndarray, y: np.ndarray, w: np.ndarray, lr: float) -> Outcome:
    """A forward step, then the rule, with targets y and step weights w [rows]. Changes `net` and `state`."""
    activities, o = forward(net, state, u)
    loss, error, has_target = losses.compare(net.design.loss, o, y)
    w = np.where(has_target, w, 0)
    e = w[:, None] * error

    g = (1 - net.settings.readout_decay) * e @ net.weights["readout"][:, :-1]
    gradients: list[Gradient] = []
    for index, layer in reversed(list(enumerate(net.design.layers))):
        gradients.insert(0, teach(net, index, state[index, :, :, : layer.outputs], activities[index], g, w))
        g = np.hstack(list(gradients[0].x)) @ net.weights[f"weight_l{index}"][layer.recurrent_rows : -1].T

    if w.any():
        update(net, lr, w, e, with_one(readout_trace(net, state)), activities, gradients)
    return Outcome(o, float(w @ loss), float(w.sum()), g)


def teach(net: Network, index: int, state: np.ndarray, activity: Activity, g: np.ndarray, w: np.ndarray) -> Gradient:
    """From the gradient g by one layer's outputs to COLA's estimate of that by its sums. Moves its statistics."""
    cell, trained, scored = net.design.layers[index].cell, net.layer_lr_ratios[index] > 0, w > 0
    strength, target_rate = cell.rate_target
    if strength and scored.any():
        g = g + w[:, None] * strength * (activity.h[scored].mean(axis=0) - target_rate)

    stats = net.arrays["stats"][index, : len(GAIN), : g.shape[1]]
    gain = LoopGain(*stats)
    gain.mu = np.clip(gain.mu, -net.settings.mu_max, net.settings.mu_max)
    slope = np.tile(activity.step.slope, cell.outputs)
    now = teaching_signal(slope * g, slope, gain.mu)
    if trained and not cell.stateless:  # a unit without a loop keeps mu at 0
        track_loop_gain(gain, now, Signal(*state[SIGNAL]), scored & (state[SCORED, :, 0] > 0), net.settings)
    if trained:
        stats[:] = list(vars(gain).values())
    state[SIGNAL] = np.where(scored[:, None] & trained, now, 0)
    state[SCORED] = scored[:, None]

    after = np.zeros_like(activity.step.after)
    after[: cell.outputs] = unstack(now.delta, cell.outputs)
    return activity.step.backward(after)


def update(
    net: Network,
    lr: float,
    w: np.ndarray,
    e: np.ndarray,
    post: np.ndarray,
    activities: list[Activity],
    gradients: list[Gradient],
) -> None:
    """The outer products, over the scored rows. `post` is [r 1]."""
    scored, settings, normalized = w > 0, net.settings, net.design.update == "normalized"
    w, e, post = w[scored, None], e[scored], post[scored]
    sizes = StepSize(net.norm("mass"), net.norm("error"), lr, e / w) if normalized else None
    rate = sizes.rate if sizes else lr

    step_o = sizes.readout(net.norm("readout"), post) if sizes else lr / len(e)
    if settings.readout_lr_ratio:
        net.weights["readout"][:, :-1] *= 1 - settings.weight_decay * rate
        net.weights["readout"] -= settings.readout_lr_ratio * step_o * e.T @ post

    centres = []
    for index, (layer, ratio) in enumerate(zip(net.design.layers, net.layer_lr_ratios, strict=True)):
        if not ratio:
            continue
        z, d, d_recurrent = activities[index].z[scored], *(part[:, scored] for part in gradients[index][:2])
        step_i = np.full((1, 1), lr / len(e))
        if sizes:
            m = net.arrays.get(f"centre_l{index}", np.zeros(0))
            centres.append((m, z))
            pre, z = centred(z, m)
            signal_norm = net.arrays["stats"][index, len(GAIN) : len(GAIN) + layer.cell.gates, : layer.units]
            step_i = sizes.units(net.arrays["norms"][len(NORMS) + index, ...], pre, signal_norm, d / w)

        W, split = net.weights[f"weight_l{index}"], layer.recurrent_rows
        W *= 1 - settings.weight_decay * ratio * rate
        W[:split] -= ratio * z[:, :split].T @ np.hstack(list(step_i[:, None] * d_recurrent))
        W[split:] -= ratio * z[:, split:].T @ np.hstack(list(step_i[:, None] * d))
        if not layer.cell.self_connections:
            np.fill_diagonal(W[:split], 0)

    share = averaging.count_update(net) if lr else 0.0
    for m, z in centres:
        move_centre(m, z, share)
