"""Gives any encoder the recurrent layer's kind of step, through autograd."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from cola_kernels.ops.conv.encoders import layers_of, norm_sizes, trained
from cola_kernels.ops.conv.step_size import Pace, Rows, unit_steps


class Trainer:
    """Runs an encoder for one image per row, and then gives each of its layers one step."""

    def __init__(self, encoder: nn.Module, norms: Tensor, learns: bool, input_grad: bool) -> None:
        self.encoder, self.input_grad = encoder, input_grad
        layers, sizes = layers_of(encoder), norm_sizes(encoder)
        parts = zip(layers, norms.split(sizes) if layers else (), strict=True)
        self.norms = {layer: part for layer, part in parts if learns and trained(layer)}
        self.needs_gradient = input_grad or bool(self.norms)

    def forward(self, images: Tensor) -> Tensor:
        """The encoder may write into `images`."""
        self.uses: dict[Any, list[tuple[Tensor, GradientEdge]]] = {}

        def note(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            if output.requires_grad:
                self.uses.setdefault(layer, []).append((arguments[0].detach(), get_gradient_edge(output)))

        with torch.set_grad_enabled(self.needs_gradient), ExitStack() as hooks:
            for layer in self.norms:
                hooks.enter_context(layer.register_forward_hook(note))
            self.images = images.requires_grad_(self.input_grad)
            self.features = self.encoder(images.clone() if self.input_grad else images)
        return self.features.detach()

    def update(self, grad: Tensor, pace: Pace, shrink: Tensor) -> Tensor | None:
        """`grad` is the gradient by the last `forward`'s result. Returns that by its images, if it was asked for."""
        wanted: list[Any] = [self.images] if self.input_grad else []
        for layer, uses in self.uses.items():
            wanted += [*(edge for _, edge in uses), *trained(layer)]
        if not (wanted and self.features.requires_grad):
            return None
        grads = iter(torch.autograd.grad(self.features, wanted, grad, allow_unused=True))
        by_images = next(grads) if self.input_grad else None
        for layer, uses in self.uses.items():
            reached = [(x, d) for (x, _), d in zip(uses, grads, strict=False) if d is not None]
            changes = [next(grads) for _ in trained(layer)]
            if not reached:
                continue
            steps = self._steps(layer, reached, pace)
            for weight, change in zip(trained(layer), changes, strict=True):
                weight.mul_(shrink).addcmul_(change, steps.view(-1, *[1] * (weight.dim() - 1)), value=-1)
        return by_images

    def _steps(self, layer: Any, uses: list[tuple[Tensor, Tensor]], pace: Pace) -> Tensor:
        """`uses` has the layer's input and the gradient by its output, for each time that it was called."""
        signals = [d.movedim(-1, 1) if isinstance(layer, nn.Linear) else d for _, d in uses]
        joined = torch.cat([d.reshape(*d.shape[:2], -1) for d in signals], 2) if len(signals) > 1 else signals[0]
        power = sum(_read_power(layer, x, pace.rows) for x, _ in uses) / len(uses)
        norms = self.norms[layer]
        if pace.normalized:
            norms[0].lerp_(pace.rows.any, pace.rows.speed)
        return unit_steps(pace, norms[0], norms[1], norms[2:], power, joined)


def _read_power(layer: Any, x: Tensor, rows: Rows) -> Tensor | float:
    """The mean squared length of what one output reads. A normalisation's scale reads one value of unit variance."""
    if isinstance(layer, nn.Linear):
        return rows.patch_power(x.movedim(-1, 1), 1)
    if isinstance(layer, nn.Conv2d):
        return rows.patch_power(x, math.prod(layer.kernel_size)) / layer.groups
    return 1.0
