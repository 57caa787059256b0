"""The time loop: which rows take part in a step, and with what target and weight."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cola_kernels.reference import averaging
from cola_kernels.reference.losses import sequence_weight
from cola_kernels.reference.network import Network, forward
from cola_kernels.reference.online import SCORED, SIGNAL, learn
from cola_kernels.spec.design import STATE, Design


@dataclass
class Sequences:
    """As spec.online.Batch."""

    inputs: np.ndarray  # [T, B, D], or token ids [T, B]
    lengths: np.ndarray | None = None  # [B]
    resets: np.ndarray | None = None  # [T, B]
    targets: np.ndarray | None = None  # None for inference
    step_weights: np.ndarray | None = None  # [T, B]
    schedule: np.ndarray | None = None  # [T]; multiplies lr
    per_sequence: bool = False  # targets have no time axis

    def row_lengths(self) -> np.ndarray:
        T, B = self.inputs.shape[:2]
        return np.full(B, T) if self.lengths is None else self.lengths

    def inputs_at(self, design: Design, t: int) -> np.ndarray:
        """[B, D], with a token as a one-hot row."""
        return self.inputs[t, :, None] == np.arange(design.input_size) if design.tokens else self.inputs[t]

    def targets_at(self, t: int) -> np.ndarray:
        assert self.targets is not None
        return self.targets if self.per_sequence else self.targets[t]

    def weights_at(self, design: Design, t: int) -> np.ndarray:
        if self.step_weights is not None:
            return self.step_weights[t]
        lengths = self.row_lengths()
        return sequence_weight(design, t, lengths) if self.per_sequence else np.ones(len(lengths))

    def lr_at(self, net: Network, t: int) -> float:
        return net.settings.lr * (1 if self.schedule is None else self.schedule[t])


class Run(NamedTuple):
    """As spec.online.Results."""

    outputs: np.ndarray  # [T, B, K]
    loss: float
    input_grad: np.ndarray  # [T, B, D]
    hidden: np.ndarray  # [L, T, B, width]
    potentials: np.ndarray


def run(net: Network, state: np.ndarray, data: Sequences) -> Run:
    """Runs all steps, changing `state`, [L, planes, B, width]. Given targets, `net` learns by COLA."""
    design, lengths = net.design, data.row_lengths()
    T, B = data.inputs.shape[:2]
    outputs, input_grad = np.zeros((T, B, design.outputs)), np.zeros((T, B, design.input_size))
    hidden, potentials = np.zeros((2, len(design.layers), T, B, design.width))
    loss = weight = 0.0
    if data.targets is not None:
        averaging.start_learning(net)

    for t in range(lengths.max(initial=0)):
        live = t < lengths  # past its length a row is frozen
        if data.resets is not None:
            state[:, :, live & (data.resets[t] != 0)] = 0
        rows, u = state[:, :, live], data.inputs_at(design, t)[live]
        if data.targets is None:
            _, outputs[t, live] = forward(net, rows, u)
            rows[:, SIGNAL] = rows[:, SCORED] = 0
        else:
            step = learn(net, rows, u, data.targets_at(t)[live], data.weights_at(design, t)[live], data.lr_at(net, t))
            outputs[t, live], input_grad[t, live] = step.outputs, step.input_grad
            loss += step.loss
            weight += step.weight
        state[:, :, live] = rows

        for index, layer in enumerate(design.layers):
            hidden[index, t, live] = rows[index, STATE.index("h")]
            if layer.cell.has_potential:
                potentials[index, t, live] = rows[index, len(STATE)]

    if data.targets is not None:
        averaging.stop_learning(net)
    weight = weight or 1.0
    return Run(
        outputs=outputs, loss=loss / weight, input_grad=input_grad / weight, hidden=hidden, potentials=potentials
    )
