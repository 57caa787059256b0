"""Learning a window at a time: truncated BPTT, and with traces e-prop (Bellec et al., 2020).

The weights stand still for a window's steps. Its loss is sum(w l) / sum(w), plus each layer's penalty on its firing
rate, and is backpropagated exactly through those steps and all layers. A call's end closes its window.
"""

from typing import NamedTuple

import numpy as np

from cola_kernels.reference import averaging, losses, optimizer
from cola_kernels.reference.network import Activity, Network, forward, readout_trace, unstack, with_one
from cola_kernels.reference.online import SCORED, SIGNAL
from cola_kernels.reference.sequence import Run, Sequences
from cola_kernels.reference.traces import credit_before, move_traces, traces_of


class Moment(NamedTuple):
    """What one forward step leaves for the backward pass. All but the masks hold the live rows alone."""

    live: np.ndarray
    reset: np.ndarray
    activities: list[Activity]
    post: np.ndarray  # [r 1]
    outputs: np.ndarray
    w: np.ndarray  # 0 where there is no target
    loss: np.ndarray
    error: np.ndarray  # the gradient of the loss by the outputs


def run(net: Network, state: np.ndarray, data: Sequences) -> Run:
    """As `sequence.run` with targets, for the rules "bptt" and "eprop"."""
    design = net.design
    T, B = data.inputs.shape[:2]
    outputs, input_grad = np.zeros((T, B, design.outputs)), np.zeros((T, B, design.input_size))
    loss = weight = 0.0
    averaging.start_learning(net)
    for first in range(0, T, design.window):
        steps = range(first, min(first + design.window, T))
        entering = state.copy()
        moments = [advance(net, state, data, t) for t in steps]
        for t, moment in zip(steps, moments, strict=True):
            outputs[t, moment.live] = moment.outputs
            loss += moment.w @ moment.loss

        if window_weight := sum(moment.w.sum() for moment in moments):
            gradients, by_inputs = backpropagate(net, entering, moments, window_weight)
            input_grad[steps] = window_weight * by_inputs
            weight += window_weight
            if lr := data.lr_at(net, steps[-1]):
                optimizer.update(net, gradients, lr)
                averaging.count_update(net)
    averaging.stop_learning(net)

    weight = weight or 1.0
    unrecorded = np.zeros((len(design.layers), T, B, design.width))
    return Run(
        outputs=outputs, loss=loss / weight, input_grad=input_grad / weight, hidden=unrecorded, potentials=unrecorded
    )


def advance(net: Network, state: np.ndarray, data: Sequences, t: int) -> Moment:
    """Step t, forwards."""
    live = t < data.row_lengths()
    reset = live & (False if data.resets is None else data.resets[t] != 0)
    state[:, :, reset] = 0
    rows = state[:, :, live]
    activities, o = forward(net, rows, data.inputs_at(net.design, t)[live])
    rows[:, SIGNAL] = rows[:, SCORED] = 0
    if net.design.rule == "eprop":
        for index, layer in enumerate(net.design.layers):
            if net.layer_lr_ratios[index]:
                move_traces(layer, traces_of(net.design, rows, index), activities[index])
    state[:, :, live] = rows
    state[np.equal(net.layer_lr_ratios, 0), net.design.planes :] = 0  # a frozen layer keeps no traces

    loss, error, has_target = losses.compare(net.design.loss, o, data.targets_at(t)[live])
    return Moment(
        live=live,
        reset=reset,
        activities=activities,
        post=with_one(readout_trace(net, rows)),
        outputs=o,
        w=np.where(has_target, data.weights_at(net.design, t)[live], 0),
        loss=loss,
        error=error,
    )


def backpropagate(
    net: Network, entering: np.ndarray, moments: list[Moment], weight: float
) -> tuple[optimizer.Gradients, np.ndarray]:
    """The gradients of the window's loss by the net and by the inputs. `entering` is the state before the window."""
    gradients = optimizer.Gradients({}, {})
    g = _through_readout(net, moments, weight, gradients)
    for index in reversed(range(len(net.design.layers))):
        g = _through_layer(net, index, entering, moments, g, gradients)
    return gradients, g


def _through_readout(net: Network, moments: list[Moment], weight: float, gradients: optimizer.Gradients) -> np.ndarray:
    """Returns the gradient by the top layer's outputs, [steps, B, H]."""
    W, kappa = net.weights["readout"], net.settings.readout_decay
    by_W = gradients.weights["readout"] = np.zeros_like(W)
    g = np.zeros((len(moments), len(moments[0].live), W.shape[1] - 1))
    by_r = np.zeros_like(g[0])
    for t, moment in reversed(list(enumerate(moments))):
        e = moment.w[:, None] * moment.error / weight
        by_W += e.T @ moment.post
        by_r[moment.live] += e @ W[:, :-1]
        g[t] = (1 - kappa) * by_r
        by_r = kappa * by_r * ~moment.reset[:, None]
    return g


def _through_layer(
    net: Network, index: int, entering: np.ndarray, moments: list[Moment], g: np.ndarray, gradients: optimizer.Gradients
) -> np.ndarray:
    """From the gradient by one layer's outputs to that by its inputs."""
    layer = net.design.layers[index]
    cell, W, split = layer.cell, net.weights[f"weight_l{index}"], layer.recurrent_rows
    strength, target_rate = cell.rate_target
    h = np.concatenate([moment.activities[index].h for moment in moments])
    g = g + strength * (h.mean(axis=0) - target_rate) / len(h)

    by_W, by_p = np.zeros_like(W), np.zeros_like(net.constants(index))
    by_inputs = np.zeros((*g.shape[:2], layer.inputs))
    through_weights = np.zeros_like(g[0])
    through_unit = np.zeros((cell.outputs + len(cell.state), g.shape[1], layer.units))
    for t, moment in reversed(list(enumerate(moments))):
        (z, step, _), live = moment.activities[index], moment.live
        after = through_unit[:, live]
        after[: cell.outputs] += unstack(g[t, live] + through_weights[live], cell.outputs)
        after[: cell.outputs] *= step.slope
        gradient = step.backward(after)

        d, d_recurrent = np.hstack(list(gradient.x)), np.hstack(list(gradient.recurrent))
        by_W[:split] += z[:, :split].T @ d_recurrent
        by_W[split:] += z[:, split:].T @ d
        by_p += gradient.p.sum(axis=1)
        by_inputs[t, live] = d @ W[split:-1].T
        through_weights[live, :split] = d_recurrent @ W[:split].T
        through_unit[:, live] = gradient.before
        through_weights[moment.reset] = through_unit[:, moment.reset] = 0

    if net.design.rule == "eprop":
        earlier_W, earlier_p = credit_before(layer, traces_of(net.design, entering, index), through_unit)
        by_W += earlier_W
        by_p += earlier_p
    if not cell.self_connections:
        np.fill_diagonal(by_W[:split], 0)
    gradients.weights[f"weight_l{index}"] = by_W
    gradients.constants[index] = by_p
    return by_inputs
