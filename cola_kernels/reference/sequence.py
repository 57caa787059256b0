"""The time loop: which rows take part in a step, and with what target and weight."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cola_kernels.reference.cells import State
from cola_kernels.reference.losses import ramp
from cola_kernels.reference.online import Network, forward, learn


@dataclass
class Sequences:
    inputs: np.ndarray  # [T, B, D], or token ids [T, B]
    lengths: np.ndarray | None = None  # [B]
    resets: np.ndarray | None = None  # [T, B]
    targets: np.ndarray | None = None  # None for inference
    step_weights: np.ndarray | None = None  # [T, B]
    schedule: np.ndarray | None = None  # [T]; multiplies lr
    per_sequence: bool = field(default=False, kw_only=True)  # targets have no time axis


class Run(NamedTuple):
    outputs: np.ndarray  # [T, B, K]
    loss: float
    input_grad: np.ndarray  # [T, B, D]
    hidden: np.ndarray  # [L, T, B, H]
    potentials: np.ndarray  # [L, T, B, H]


def step_weights(net: Network, data: Sequences, t: int, lengths: np.ndarray) -> np.ndarray:
    if data.step_weights is not None:
        return data.step_weights[t]
    if data.per_sequence and net.layers[0].neurons is None:
        return ramp(t, lengths, net.classes)
    return np.ones(len(lengths))


def run(net: Network, state: np.ndarray, data: Sequences) -> Run:
    """Runs all steps, changing `state` ([L, the fields of State, B, H]) and, given targets, `net`."""
    (T, B), (L, _, _, H) = data.inputs.shape[:2], state.shape
    D, K = net.layers[0].W.shape[1] - H - 1, len(net.readout)
    lengths = np.full(B, T) if data.lengths is None else data.lengths
    outputs, input_grad = np.zeros((T, B, K)), np.zeros((T, B, D))
    hidden, potentials = np.zeros((2, L, T, B, H))
    loss = weight = 0.0

    for t in range(lengths.max(initial=0)):
        live = t < lengths  # past its length a row is frozen
        if data.resets is not None:
            state[:, :, live & (data.resets[t] != 0)] = 0
        states = [State(*layer) for layer in state[:, :, live]]
        u = data.inputs[t, live]
        if u.ndim == 1:
            u = u[:, None] == np.arange(D)

        if data.targets is None:
            states, _, outputs[t, live] = forward(net, states, u)
        else:
            y = data.targets if data.per_sequence else data.targets[t]
            lr = net.settings.lr * (1 if data.schedule is None else data.schedule[t])
            step = learn(net, states, u, y[live], step_weights(net, data, t, lengths)[live], lr)
            states, outputs[t, live], input_grad[t, live] = step.states, step.outputs, step.input_grad
            loss, weight = loss + step.loss, weight + step.weight

        for index, new in enumerate(states):
            state[index][:, live] = list(vars(new).values())
            hidden[index, t, live], potentials[index, t, live] = new.h, new.v

    weight = weight or 1.0
    return Run(outputs, loss / weight, input_grad / weight, hidden, potentials)
