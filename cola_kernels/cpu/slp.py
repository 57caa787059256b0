"""Hands arrays and tensors to the SLP kernels. Callers have checked shapes and types; the kernels check contents."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cola_kernels.cpu.runtime import extension


class Rule(NamedTuple):
    form: str  # "gain", "share" or "copy"
    strengths: tuple[float, float, float, float]
    radii: tuple[int, int] = (0, 0)
    sigma: str = "max"

    def transposed(self) -> "Rule":
        """The same rule for a matrix that is [post, pre]."""
        a, b, c, d = self.strengths
        return Rule(self.form, (c, d, a, b), (self.radii[1], self.radii[0]), self.sigma)


class Fault(IntEnum):
    NONE = 0
    VALUE = 1
    ROW_STARTS = 2
    COLUMN = 3
    ORDER = 4


class Encoding(NamedTuple):
    """Sample s of a call draws `steps` steps of input spikes from the random stream `first + s * step`."""

    steps: int
    first: int
    step: int


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    mask: Tensor | None
    rule: Rule
    lr: float


class Lesson(NamedTuple):
    labels: np.ndarray
    order: np.ndarray
    lr_scale: np.ndarray  # one for each batch
    seen: Tensor  # counts the samples learnt from, so that it is right after Ctrl-C too


# `gain` and `spread` on a small NumPy array with plain arguments, which they check. Otherwise they return None.
small_gain, small_spread = extension.slp_small_gain, extension.slp_small_spread


def dense(
    rule: Rule, update: np.ndarray, mask: np.ndarray | None, column_gain: np.ndarray | None
) -> tuple[int, np.ndarray]:
    result = np.empty_like(update)
    return extension.slp_dense(rule, update, mask, column_gain, result, torch.get_num_threads()), result


def sparse(
    rule: Rule,
    shape: tuple[int, int],
    starts: np.ndarray,
    indices: np.ndarray,
    update: np.ndarray,
    column_gain: np.ndarray | None,
) -> tuple[int, np.ndarray]:
    result = np.empty_like(update)
    fault = extension.slp_sparse(rule, *shape, starts, indices, update, column_gain, result, torch.get_num_threads())
    return fault, result


def network(
    options: Any,
    encoding: Encoding,
    layers: list[Layer],
    inputs: np.ndarray,
    lesson: Lesson | None = None,
    rates: Tensor | None = None,
) -> Tensor:
    """Runs the spiking or the rate engine, and returns the scores."""
    bias = layers[-1].bias
    scores = bias.new_empty(len(lesson.order if lesson else inputs), len(bias))
    extension.slp_network(
        options, encoding, *layers, inputs, lesson or (None,) * 4, scores, rates, torch.get_num_threads()
    )
    return scores


def currents(encoding: Encoding, inputs: np.ndarray, weight: Tensor, bias: Tensor) -> Tensor:
    result = weight.new_empty(len(inputs), encoding.steps, len(bias))
    extension.slp_currents(encoding, False, inputs, weight, bias, result, torch.get_num_threads())
    return result


def currents_backward(encoding: Encoding, inputs: np.ndarray, grad: Tensor) -> tuple[Tensor, Tensor]:
    weight, bias = grad.new_empty(inputs.shape[1], grad.shape[2]), grad.new_empty(grad.shape[2])
    extension.slp_currents(encoding, True, inputs, weight, bias, grad.contiguous(), torch.get_num_threads())
    return weight, bias


def lif(leak: float, values: Tensor, potentials: Tensor, *, backward: bool) -> Tensor:
    """Currents to spikes, filling `potentials`; or backward, from the spikes' gradient to the currents'."""
    result = torch.empty_like(potentials)
    extension.slp_lif(leak, backward, values.contiguous(), potentials, result, torch.get_num_threads())
    return result
