"""ConvRNN's encoders: the built-in one, and what learning needs to know of any other."""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cola_kernels.spec.conv import EncoderLayer
from cola_kernels.torch_private import has_forward_hooks, replica

PRODUCTS = (nn.Conv2d, nn.Linear)
SCALINGS = (nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d)
_HALVING = {
    "kernel_size": (3, 3),
    "stride": (2, 2),
    "padding": (1, 1),
    "dilation": (1, 1),
    "groups": 1,
    "padding_mode": "zeros",
}


def built_in(in_channels: int, widths: Sequence[int]) -> nn.Sequential:
    """For each width, a 3x3 convolution with stride 2 and a ReLU."""
    encoder = nn.Sequential()
    for before, after in pairwise([in_channels, *widths]):
        convolution = nn.Conv2d(before, after, 3, stride=2, padding=1, dtype=torch.float32)
        nn.init.normal_(convolution.weight, std=math.sqrt(2 / (9 * before)))
        nn.init.zeros_(convolution.bias)  # type: ignore[arg-type]
        encoder.extend([convolution, nn.ReLU(inplace=True)])
    return encoder


def widths_of(encoder: nn.Module) -> list[int] | None:
    """The widths with which `built_in` makes an encoder like this one, or None."""
    if type(encoder) is not nn.Sequential:
        return None
    names, parts = list(dict(encoder.named_children())), list(encoder)
    if names != [str(index) for index in range(len(parts))]:
        return None
    if list(map(type, parts)) != [nn.Conv2d, nn.ReLU] * (len(parts) // 2):
        return None
    layers: list[Any] = parts[::2]
    if all(_HALVING.items() <= vars(layer).items() and layer.bias is not None for layer in layers):
        return [layer.out_channels for layer in layers]
    return None


def kernel_layers(encoder: Any, learns: bool) -> list[EncoderLayer] | None:
    """The encoder as the kernels take it, or None if it is not the built-in one as it was made, or no encoder."""
    if type(encoder) is nn.Identity:
        return None if has_forward_hooks(encoder) else []
    if widths_of(encoder) is None or has_forward_hooks(encoder):
        return None
    parts = list(encoder)
    layers = [(layer.weight, layer.bias) for layer in parts[::2]]
    if any(map(has_forward_hooks, parts)) or any(weight.requires_grad != bias.requires_grad for weight, bias in layers):
        return None
    if len({weight.data_ptr() for weight, _ in layers}) < len(layers):
        return None
    return [EncoderLayer(weight, bias, learns and weight.requires_grad) for weight, bias in layers]


def trained(layer: nn.Module) -> list[Tensor]:
    return [weight for weight in layer.parameters(recurse=False) if weight.requires_grad]


def layers_of(encoder: nn.Module) -> list[Any]:
    """The layers that can be trained. Raises if any other has a parameter that is not frozen."""
    layers = []
    for name, module in encoder.named_modules():
        if isinstance(module, PRODUCTS + SCALINGS) and module.weight is not None:
            layers.append(module)
        elif trained(module):
            kinds = ", ".join(kind.__name__ for kind in PRODUCTS + SCALINGS)
            raise ValueError(
                f"the encoder's {type(module).__name__} {name!r} has weights to train, but learn trains only {kinds}. "
                "Freeze it with requires_grad_(False), or run the encoder in front of a ConvRNN with "
                "encoder=nn.Identity() and train it through result.loss.backward()"
            )
    return layers


def norm_sizes(encoder: nn.Module) -> list[int]:
    """How many of `encoder_norms` each layer has."""
    return [2 + len(layer.weight) for layer in layers_of(encoder)]


def averaged_tensors(encoder: nn.Module) -> list[Tensor]:
    """Those that `encoder_lead` covers. Running statistics are among them, so that they fit the averaged weights."""
    found: dict[int, Tensor] = {}
    for module in encoder.modules():
        if isinstance(module, PRODUCTS + SCALINGS):
            named = dict(module.named_parameters(recurse=False))
            tensors: list[Any] = [
                named[name] for name in sorted(named, reverse=True)
            ]  # weight, then bias, even if one is pruned
            tensors += [getattr(module, name, None) for name in ("running_mean", "running_var")]
            found |= {id(tensor): tensor for tensor in tensors if tensor is not None}
    return list(found.values())


def for_inference(encoder: nn.Module) -> nn.Module:
    """The encoder in evaluation mode, so that it moves no batch statistics. Its own flags stay as they are."""
    if not any(module.training for module in encoder.modules()):
        return encoder
    if isinstance(encoder, torch.jit.ScriptModule):
        return copy.deepcopy(encoder).eval()
    twin = replica(encoder, for_inference)
    twin.training = False
    return twin
