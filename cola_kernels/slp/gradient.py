"""The gradient engine: LIF layers and a linear readout, trained by SGD on a surrogate gradient from autograd."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import cross_entropy

from cola_kernels.cpu import slp as kernels
from cola_kernels.cpu.slp import Encoding, Layer, Lesson
from cola_kernels.slp.operators import next_layer_gain, propagate
from cola_kernels.slp.options import Options
from cola_kernels.slp.rule import NO_SLP

_STEPS_AT_ONCE = 2000  # samples times steps in one pass without learning, which bounds its memory


class _InputCurrents(torch.autograd.Function):
    """Draws input spikes, and returns spikes @ weight + bias as [B, T, H] without forming the spikes."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, encoding: Encoding, inputs: np.ndarray) -> Tensor:
        ctx.encoding, ctx.inputs = encoding, inputs
        return kernels.currents(encoding, inputs, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *kernels.currents_backward(ctx.encoding, ctx.inputs, grad), None, None


class _Lif(torch.autograd.Function):
    """Currents to spikes, [B, T, H]. A spike resets to 0, and its slope is taken to be max(0, 1 - |u - 1|)."""

    @staticmethod
    def forward(ctx: Any, currents: Tensor, leak: float) -> Tensor:
        potentials = currents.new_empty(currents.shape)
        ctx.leak = leak
        ctx.save_for_backward(potentials)
        return kernels.lif(leak, currents, potentials, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return kernels.lif(ctx.leak, grad, *ctx.saved_tensors, backward=True), None


def _forward(
    weights: list[Tensor], biases: list[Tensor], leak: float, encoding: Encoding, inputs: np.ndarray
) -> tuple[Tensor, list[Tensor]]:
    """The logits, and the spikes of each hidden layer."""
    spikes = [_Lif.apply(_InputCurrents.apply(weights[0], biases[0], encoding, inputs), leak)]
    for weight, bias in zip(weights[1:-1], biases[1:-1], strict=True):
        spikes.append(_Lif.apply(spikes[-1] @ weight + bias, leak))
    return torch.addmm(biases[-1], spikes[-1].sum(1), weights[-1], alpha=1 / encoding.steps), spikes


@torch.autocast("cpu", enabled=False)
def infer(
    options: Options, encoding: Encoding, layers: list[Layer], inputs: np.ndarray, rates: Tensor | None
) -> Tensor:
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    scores = biases[-1].new_empty(len(inputs), len(biases[-1]))
    size = max(_STEPS_AT_ONCE // encoding.steps, 1)
    for first in range(0, len(inputs), size):
        part = slice(first, first + size)
        scores[part], spikes = _forward(weights, biases, options.leak, encoding, inputs[part])
        if rates is not None:
            rates[part] = torch.cat([layer.mean(1) for layer in spikes], 1)
    return scores


@torch.inference_mode(False)
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def learn(options: Options, encoding: Encoding, layers: list[Layer], inputs: np.ndarray, lesson: Lesson) -> Tensor:
    weights = [layer.weight.detach().requires_grad_() for layer in layers]
    biases = [layer.bias.detach().requires_grad_() for layer in layers]
    scores = biases[-1].new_empty(len(lesson.order), len(biases[-1]))
    for batch, scale in enumerate(lesson.lr_scale):
        first = batch * options.batch_size
        samples = lesson.order[first : first + options.batch_size]
        with torch.enable_grad():
            logits, _ = _forward(
                weights, biases, options.leak, encoding._replace(first=encoding.first + first), inputs[samples]
            )
            labels = torch.from_numpy(lesson.labels[samples])
            loss = cross_entropy(logits, labels, reduction="sum", label_smoothing=options.label_smoothing)
            # Descent, so that the signs are those of LTP and LTD.
            steps = torch.autograd.grad(loss / -options.batch_size, [*weights, *biases])
        _update(options, layers, steps, float(scale))
        lesson.seen.add_(len(samples))
        scores[first : first + len(samples)] = logits
    return scores


def _update(options: Options, layers: list[Layer], steps: tuple[Tensor, ...], scale: float) -> None:
    """`steps` are for a learning rate of 1, which SLP commutes with: those of the weights, then of the biases."""
    updates = [
        (step if layer.mask is None else step * layer.mask).numpy() for layer, step in zip(layers, steps, strict=False)
    ]
    for index, layer in enumerate(layers):
        if layer.rule == NO_SLP:
            continue
        column_gain = None
        if layer.rule.form == "gain" and index + 1 < len(layers):
            column_gain = next_layer_gain(updates[index + 1], options.next_strength, options.sigma)
        try:
            mask = None if layer.mask is None else layer.mask.numpy()
            updates[index] = propagate(layer.rule, updates[index], mask, column_gain)
        except ValueError as error:
            raise FloatingPointError("learning diverged, and this batch was not applied; lower lr") from error
    for layer, update, bias_step in zip(layers, updates, steps[len(layers) :], strict=True):
        lr = layer.lr * scale
        if options.weight_decay:
            layer.weight.mul_(1 - lr * options.weight_decay)
        layer.weight.add_(torch.from_numpy(update), alpha=lr)
        layer.bias.add_(bias_step, alpha=lr)
