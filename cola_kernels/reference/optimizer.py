"""The update at the end of a window: Adam with decoupled weight decay, or a plain step."""

from typing import NamedTuple

import numpy as np

from cola_kernels.cells import Constant
from cola_kernels.reference.network import Network
from cola_kernels.spec.adam import BETAS, CLIP_EPS, EPS, MOST_LOGIT_STEP, MOST_NORM


class Gradients(NamedTuple):
    weights: dict[str, np.ndarray]  # by name
    constants: dict[int, np.ndarray]  # by layer


class Learner(NamedTuple):
    """A weight, or one constant of a layer's units."""

    values: np.ndarray
    gradient: np.ndarray
    lr_ratio: float
    moments: np.ndarray | None
    constant: Constant | None = None


def learners(net: Network, gradients: Gradients) -> list[Learner]:
    found = [
        Learner(net.weights[name], gradients.weights[name], ratio, net.arrays.get(f"{name}_moments"))
        for name, ratio in net.lr_ratios().items()
    ]
    all_moments = net.arrays.get("neurons_moments")
    for index, layer in enumerate(net.design.layers):
        for row, constant in enumerate(layer.cell.constants if net.design.learns_constants(layer) else ()):
            values, gradient = net.constants(index)[row], gradients.constants[index][row]
            learner = Learner(
                values=values,
                gradient=gradient * values * (1 - values) if constant.logit else gradient,
                lr_ratio=net.layer_lr_ratios[index] * constant.lr_ratio,
                moments=None if all_moments is None else all_moments[:, index, row, : layer.units],
                constant=constant,
            )
            found.append(learner)
    return [learner for learner in found if learner.lr_ratio]


def update(net: Network, gradients: Gradients, lr: float) -> None:
    trained = learners(net, gradients)
    norm = np.sqrt(sum(np.sum(learner.gradient**2) for learner in trained))
    clip = min(1, MOST_NORM / (norm + CLIP_EPS))
    for values, gradient, lr_ratio, moments, constant in trained:
        rate = lr * lr_ratio
        step = rate * (gradient if moments is None else adam(moments, clip * gradient, net.norm("age") + 1))
        if constant is None:
            values[:] = values * (1 - net.settings.weight_decay * rate) - step
        elif constant.logit:  # sigmoid(logit(values) - step), which also holds at 0 and 1
            values[:] = values / (values + (1 - values) * np.exp(np.clip(step, -MOST_LOGIT_STEP, MOST_LOGIT_STEP)))
        else:
            values -= step
        if constant is not None:
            np.clip(values, constant.low, constant.high, out=values)


def adam(moments: np.ndarray, gradient: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Moves the two moments, and returns the direction of the `count`-th step."""
    (m, v), (beta_m, beta_v) = moments, BETAS
    m += (1 - beta_m) * (gradient - m)
    v += (1 - beta_v) * (gradient**2 - v)
    return m / (1 - beta_m**count) / (np.sqrt(v / (1 - beta_v**count)) + EPS)
