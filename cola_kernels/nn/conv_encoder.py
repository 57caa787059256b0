"""ConvRNN's encoder: the default one, and how any encoder gets the recurrent layer's kind of step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from cola_kernels.nn.base import check_size
from cola_kernels.nn.step_size import Pace, Scored, UnitSteps

_PRODUCTS = (nn.Conv2d, nn.Linear)
_SCALINGS = (nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d)


def default_encoder(in_channels: int, widths: Sequence[int]) -> nn.Sequential:
    """For each width, a 3x3 convolution with stride 2 and a ReLU."""
    encoder = nn.Sequential()
    for before, after in pairwise([in_channels, *(check_size("a width in encoder", width) for width in widths)]):
        convolution = nn.Conv2d(before, after, 3, stride=2, padding=1, dtype=torch.float32)
        nn.init.normal_(convolution.weight, std=math.sqrt(2 / (9 * before)))
        nn.init.zeros_(convolution.bias)  # type: ignore[arg-type]
        encoder.extend([convolution, nn.ReLU(inplace=True)])
    return encoder


def layers_of(encoder: nn.Module) -> list[Any]:
    """The layers that can be trained. Raises if any other has a parameter that is not frozen."""
    layers = []
    for name, module in encoder.named_modules():
        own = list(module.parameters(recurse=False))
        if own and isinstance(module, _PRODUCTS + _SCALINGS):
            layers.append(module)
        elif any(parameter.requires_grad for parameter in own):
            kinds = ", ".join(kind.__name__ for kind in _PRODUCTS + _SCALINGS)
            raise ValueError(
                f"the encoder's {type(module).__name__} {name!r} has weights to train, but learn trains only {kinds}. "
                "Freeze it with requires_grad_(False), or run the encoder in front of a ConvRNN with "
                "encoder=nn.Identity() and train it through result.loss.backward()"
            )
    return layers


def norm_sizes(layers: list[Any]) -> list[int]:
    """How many averages each layer keeps: see UnitSteps."""
    return [2 + len(layer.weight) for layer in layers]


@contextmanager
def evaluating(encoder: nn.Module) -> Iterator[None]:
    """So that a pass which does not learn moves no batch statistics."""
    training = [module for module in encoder.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class EncoderTrainer:
    """Runs the encoder under autograd for one image per row, then gives each of its layers one step."""

    def __init__(self, encoder: nn.Module, norms: Tensor, input_grad: bool) -> None:
        layers = layers_of(encoder)
        if sum(norm_sizes(layers)) != len(norms):
            raise ValueError("the encoder's layers have changed since the ConvRNN was made; make a new ConvRNN")
        self.encoder, self.input_grad = encoder, input_grad
        self.steps = {
            layer: UnitSteps(part)
            for layer, part in zip(layers, norms.split(norm_sizes(layers)) if layers else (), strict=True)
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False))
        }
        self.needed = input_grad or bool(self.steps)
        self.uses: list[tuple[Any, Tensor, GradientEdge]] = []

    def forward(self, images: Tensor) -> Tensor:
        self.uses = []

        def note(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            if output.requires_grad:
                self.uses.append((layer, arguments[0].detach(), get_gradient_edge(output)))

        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as hooks:
            for layer in self.steps:
                hooks.enter_context(layer.register_forward_hook(note))
            self.images = (images.clone() if images.is_inference() else images.detach()).requires_grad_(self.input_grad)
            self.features = self.encoder(self.images.clone() if self.input_grad else self.images)
        return self.features.detach()

    def update(self, grad: Tensor, rows: Scored, pace: Pace) -> Tensor | None:
        """`grad` is the gradient by the last `forward`'s result. Returns that by its images, if it was asked for."""
        if not self.features.requires_grad:
            return None
        uses: dict[Any, list[int]] = {}
        for index, (layer, _, _) in enumerate(self.uses):
            uses.setdefault(layer, []).append(index)
        weights = [(layer, p) for layer in uses for p in layer.parameters(recurse=False) if p.requires_grad]
        wanted: list[Any] = [
            *(edge for *_, edge in self.uses),
            *(p for _, p in weights),
            *[self.images] * self.input_grad,
        ]
        with torch.inference_mode(False):
            grads = torch.autograd.grad(self.features, wanted, grad, allow_unused=True)

        steps = {}
        for layer, indices in uses.items():
            if reached := [index for index in indices if grads[index] is not None]:
                signals = [_by_position(layer, grads[index]) for index in reached]
                power = sum(_pre_power(layer, self.uses[index][1], rows) for index in reached) / len(reached)
                steps[layer] = self.steps[layer](
                    pace, rows, torch.cat(signals, 1) if reached[1:] else signals[0], power
                )
        for (layer, parameter), weight_grad in zip(weights, grads[len(self.uses) :], strict=False):
            if layer in steps:
                step, per_channel = steps[layer]
                per_channel = per_channel.view(-1, *[1] * (parameter.dim() - 1))
                parameter.mul_(pace.shrink).addcmul_(weight_grad, per_channel, value=-step)
        return grads[-1] if self.input_grad else None

    def finish(self) -> None:
        for steps in self.steps.values():
            steps.averages.write_back()


def _by_position(layer: Any, d: Tensor) -> Tensor:
    """[B, positions, channels]."""
    d = d if isinstance(layer, nn.Linear) else d.movedim(1, -1)
    return d.reshape(len(d), -1, d.shape[-1])


def _pre_power(layer: Any, x: Tensor, rows: Scored) -> float:
    """The mean of |[what one output reads, 1]|^2. A normalisation's scale reads one value of unit variance."""
    if isinstance(layer, _SCALINGS):
        return 2.0
    x = x.movedim(1, -1) if x.dim() == 4 and x.stride(1) == 1 else x
    return 1 + math.prod(layer.weight.shape[1:]) * rows.power(x) / math.prod(x.shape[1:])
