"""A net's arrays, and its forward step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cola_kernels.reference import cells
from cola_kernels.spec.design import NORMS, STATE, Design
from cola_kernels.spec.settings import Settings


@dataclass
class Network:
    design: Design
    arrays: dict[str, np.ndarray]  # as in Design.tensors
    settings: Settings
    layer_lr_ratios: tuple[float, ...]
    # The weights in use, by name. While an averaged net learns, they run ahead of those in `arrays`.
    weights: dict[str, np.ndarray] = field(init=False)

    def __post_init__(self) -> None:
        self.weights = {tensor.name: self.arrays[tensor.name] for tensor in self.design.tensors if tensor.is_weight}

    def lr_ratios(self) -> dict[str, float]:
        """Each weight's rate over lr. One with 0 is frozen."""
        return dict(zip(self.weights, (*self.layer_lr_ratios, self.settings.readout_lr_ratio), strict=True))

    def norm(self, name: str) -> np.ndarray:
        """A view of one of the norms."""
        return self.arrays["norms"][NORMS.index(name), ...]

    def constants(self, index: int) -> np.ndarray:
        """A view of one layer's, [constants, units]."""
        layer = self.design.layers[index]
        if not layer.cell.constants:
            return np.zeros((0, layer.units))
        return self.arrays["neurons"][index, : len(layer.cell.constants), : layer.units]


class Activity(NamedTuple):
    """What a layer's forward step leaves for a rule."""

    z: np.ndarray  # [h_prev u 1]: [rows, Z]
    step: cells.Step
    h: np.ndarray  # [rows, H]


def with_one(*parts: np.ndarray) -> np.ndarray:
    return np.hstack([*parts, np.ones((len(parts[0]), 1))])


def unstack(columns: np.ndarray, count: int) -> np.ndarray:
    """[rows, count * units] as [count, rows, units]. np.hstack undoes it."""
    return np.array(np.split(columns, count, axis=1))


def forward(net: Network, state: np.ndarray, u: np.ndarray) -> tuple[list[Activity], np.ndarray]:
    """Runs the layers bottom-up on inputs [rows, D], and returns their activities and the outputs.

    Moves the cells' planes and the readout's trace in `state`, [L, planes, rows, width].
    """
    activities = []
    for index, layer in enumerate(net.design.layers):
        cell, W, split = layer.cell, net.weights[f"weight_l{index}"], layer.recurrent_rows
        h = state[index, STATE.index("h"), :, : layer.outputs]
        private = state[index, len(STATE) : len(STATE) + len(cell.state), :, : layer.units]

        z = with_one(h[:, :split], u)
        x = unstack(z[:, split:] @ W[split:], cell.gates)
        recurrent = unstack(z[:, :split] @ W[:split], cell.gates)
        before = np.concatenate([unstack(h, cell.outputs), private])
        step = cells.step(cell, x, recurrent, before, net.constants(index))

        u = np.hstack(list(step.after[: cell.outputs]))
        h[:] = u
        private[:] = step.after[cell.outputs :]
        activities.append(Activity(z, step, u))

    r, kappa = readout_trace(net, state), net.settings.readout_decay
    r[:] = kappa * r + (1 - kappa) * u
    return activities, with_one(r) @ net.weights["readout"].T


def readout_trace(net: Network, state: np.ndarray) -> np.ndarray:
    """A view of r, the leaky trace of the top layer's h that the readout reads."""
    return state[-1, STATE.index("r"), :, : net.design.layers[-1].outputs]
