"""ConvRNN's encoder: the default one, and how any encoder gets the recurrent layer's kind of step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.functional import conv2d, pad

from cola_kernels.nn.step_size import Pace, Scored, UnitSteps
from cola_kernels.spec.checks import check_size

_PRODUCTS = (nn.Conv2d, nn.Linear)
_SCALINGS = (nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d)


class HalvingConv(nn.Conv2d):
    """Marks a layer of the default encoder."""


def default_encoder(in_channels: int, widths: Sequence[int]) -> nn.Sequential:
    """For each width, a 3x3 convolution with stride 2 and a ReLU."""
    encoder = nn.Sequential()
    for before, after in pairwise([in_channels, *(check_size("a width in encoder", width) for width in widths)]):
        convolution = HalvingConv(before, after, 3, stride=2, padding=1, dtype=torch.float32)
        nn.init.normal_(convolution.weight, std=math.sqrt(2 / (9 * before)))
        nn.init.zeros_(convolution.bias)  # type: ignore[arg-type]
        encoder.extend([convolution, nn.ReLU(inplace=True)])
    return encoder


def widths_of(encoder: nn.Module) -> list[int] | None:
    """What `default_encoder` was given, or None if the encoder is another or has had layers added or replaced."""
    parts: list[Any] = list(encoder) if type(encoder) is nn.Sequential else [None]
    if list(map(type, parts)) != [HalvingConv, nn.ReLU] * (len(parts) // 2):
        return None
    return [layer.out_channels for layer in parts[::2]]


def _trained(layer: nn.Module) -> list[Any]:
    return [weight for weight in layer._parameters.values() if weight is not None and weight.requires_grad]


def layers_of(encoder: nn.Module) -> list[Any]:
    """The layers that can be trained. Raises if any other has a parameter that is not frozen."""
    layers = []
    for name, module in encoder.named_modules():
        if isinstance(module, _PRODUCTS + _SCALINGS) and module.weight is not None:
            layers.append(module)
        elif _trained(module):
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


def gradients(d: Tensor, x: Tensor, kernel: Tensor, stride: int, *wanted: bool) -> Any:
    """By the input, the kernel and the bias of a 3x3 convolution with padding 1, as far as `wanted`."""
    geometry = [stride, stride], [1, 1], [1, 1], False, [0, 0], 1
    return torch.ops.aten.convolution_backward.default(d, x, kernel, [len(kernel)], *geometry, wanted)


def patch_power(x: Tensor, taps: int, rows: Scored) -> float:
    """The mean squared length of `taps` positions of the maps x, [B, channels, ...]."""
    return taps * rows.power(x.movedim(1, -1) if x.stride(1) == 1 else x) / math.prod(x.shape[2:])


class Trainer:
    """Runs an encoder under autograd for one image per row, then gives each of its layers one step."""

    def __init__(self, encoder: Any, layers: list[Any], norms: Tensor, input_grad: bool) -> None:
        sizes = norm_sizes(layers)
        if sum(sizes) != len(norms):
            raise ValueError("the encoder's layers have changed since the ConvRNN was made; make a new ConvRNN")
        self.encoder, self.input_grad = encoder, input_grad
        self.weights = {layer: _trained(layer) for layer in layers}
        self.steps = {
            layer: UnitSteps(part)
            for layer, part in zip(layers, norms.split(sizes) if layers else (), strict=True)
            if self.weights[layer]
        }
        self.needed = input_grad or bool(self.steps)

    def forward(self, images: Tensor) -> Tensor:
        self.uses: dict[Any, list[tuple[Tensor, GradientEdge]]] = {}

        def note(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            if output.requires_grad:
                self.uses.setdefault(layer, []).append((arguments[0].detach(), get_gradient_edge(output)))

        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as hooks:
            for layer in self.steps:
                hooks.enter_context(layer.register_forward_hook(note))
            self.images = images.clone().requires_grad_(self.input_grad)
            self.features = self.encoder(self.images.clone() if self.input_grad else self.images)
        return self.features.detach()

    def update(self, grad: Tensor, rows: Scored, pace: Pace) -> Tensor | None:
        """`grad` is the gradient by the last `forward`'s result. Returns that by its images, if it was asked for."""
        if not self.features.requires_grad:
            return None
        wanted: list[Any] = [self.images] * self.input_grad
        for layer, uses in self.uses.items():
            wanted += [*(edge for _, edge in uses), *self.weights[layer]]
        with torch.inference_mode(False):
            grads = iter(torch.autograd.grad(self.features, wanted, grad, allow_unused=True))
        by_images = next(grads) if self.input_grad else None
        for layer, uses in self.uses.items():
            reached = [(x, d) for (x, _), d in zip(uses, grads, strict=False) if d is not None]
            changes = [next(grads) for _ in self.weights[layer]]
            if reached:
                signals = [d.movedim(-1, 1) if isinstance(layer, nn.Linear) else d for _, d in reached]
                joined = torch.cat([d.reshape(*d.shape[:2], -1) for d in signals], 2) if signals[1:] else signals[0]
                power = sum(_read_power(layer, x, rows) for x, _ in reached) / len(reached)
                self._step(layer, joined, power, changes, rows, pace)
        return by_images

    def _step(self, layer: Any, d: Tensor, power: float, changes: Any, rows: Scored, pace: Pace) -> None:
        step, per_channel = self.steps[layer](pace, rows, d, 1 + power)
        for weight, change in zip(self.weights[layer], changes, strict=True):
            if pace.shrink != 1:
                weight.mul_(pace.shrink)
            weight.addcmul_(change, per_channel.view(-1, *[1] * (weight.dim() - 1)), value=-step)


def _read_power(layer: Any, x: Tensor, rows: Scored) -> float:
    """The mean squared length of what one output reads. A normalisation's scale reads one value of unit variance."""
    if isinstance(layer, nn.Linear):
        return patch_power(x.movedim(-1, 1), 1, rows)
    return patch_power(x, math.prod(layer.kernel_size), rows) / layer.groups if isinstance(layer, nn.Conv2d) else 1.0


class _HalvingTrainer(Trainer):
    """The same for the default encoder, written out. Autograd would take longer than its small convolutions."""

    def forward(self, images: Tensor) -> Tensor:
        self.maps = [images]
        for layer in self.weights:
            self.maps.append(conv2d(self.maps[-1], layer.weight, layer.bias, 2, 1).relu_())
        return self.maps[-1]

    def update(self, grad: Tensor, rows: Scored, pace: Pace) -> Tensor | None:
        for index, layer in reversed(list(enumerate(self.weights))):
            x, d = self.maps[index], torch.ops.aten.threshold_backward.default(grad, self.maps[index + 1], 0)
            if index or self.input_grad:
                grad = _transposed(d, layer.weight, x)
            changes = gradients(d, x, layer.weight, 2, False, True, True)[1:]
            self._step(layer, d, patch_power(x, 9, rows), changes, rows, pace)
        return grad if self.input_grad else None


def _transposed(d: Tensor, kernel: Tensor, x: Tensor) -> Tensor:
    """The gradient by x of a 3x3 convolution with stride 2, several times faster than torch's on few channels.

    The even and odd rows and columns of x make four maps, each a 2x2 convolution of d.
    """
    (B, _, Y, X), (after, before) = d.shape, kernel.shape[:2]
    taps = pad(kernel.flatten(), (0, 1)).take(_taps(after, before, d.device)).permute(0, 3, 1, 2)
    parts = conv2d(d, taps, padding=1).permute(0, 2, 3, 1)[:, 1:, 1:].view(B, Y, X, 2, 2 * before)
    woven = parts.transpose(2, 3).reshape(B, 2 * Y, 2 * X, before).permute(0, 3, 1, 2)
    return woven if woven.shape == x.shape else woven[:, :, : x.shape[2], : x.shape[3]]


@cache
def _taps(after: int, before: int, device: torch.device) -> Tensor:
    """Where each weight of those four convolutions is in the 3x3 kernel; -1 where there is none."""
    places = pad(torch.arange(9 * after * before, device=device).view(after, before, 3, 3), (1, 0, 1, 0), value=-1)
    places = places.view(after, before, 2, 2, 2, 2).flip(2, 4)  # axes 3 and 5 are the parities
    return places.permute(3, 5, 1, 2, 4, 0).reshape(4 * before, 2, 2, after)


def trainer_for(encoder: Any, norms: Tensor, input_grad: bool) -> Trainer:
    """The written-out trainer serves a default encoder that has not been frozen or hooked."""
    if widths_of(encoder) is not None:
        layers = list(encoder)[::2]
        hooked = any(part._forward_hooks or part._forward_pre_hooks for part in (encoder, *encoder))
        if not hooked and all(len(_trained(layer)) == 2 for layer in layers):
            return _HalvingTrainer(encoder, layers, norms, input_grad)
    return Trainer(encoder, layers_of(encoder), norms, input_grad)
