"""What a ConvRNN hands to a back end: `run(model, batch, images, results)`, which returns a fault's code.

The maps have Y x X positions, H hidden channels and F feature channels. `images` is frames [T, B, C, Y', X'] or stills
[B, C, Y', X'], and the batch's own inputs are a placeholder [T, B, 0]. States are [STATE, Y, X, B, H]. Otherwise the
contract is that of `spec.online`, except that the inputs' gradient is shaped like `images` and is given as zeros.
"""

from typing import NamedTuple

from torch import Tensor

from cola_kernels.spec.design import GAIN, NORMS, Design
from cola_kernels.spec.settings import Settings

WEIGHTS = ("weight", "input_weight", "bias", "readout")
# What the kernel tells an encoder outside it about the last images that it learnt from: how many steps were scored, the
# sum of their rates, and the share of the average's snapshot. Each row's sum of step weights follows.
SHOWING = ("count", "rate", "share")


class EncoderLayer(NamedTuple):
    """One of the built-in encoder's 3x3 convolutions, which have stride 2 and are followed by a ReLU."""

    kernel: Tensor  # [out, in, 3, 3]
    bias: Tensor
    trained: bool


class ConvModel(NamedTuple):
    # The readout sees each channel's mean as the output of one layer of H units. This is the design of that net.
    head: Design
    tensors: dict[str, Tensor]  # as in `shapes`, with the encoder's
    encoder: list[EncoderLayer]  # empty for a user's own module, which runs in torch
    settings: Settings
    encoder_lr_ratio: float


def shapes(head: Design, feature_channels: int) -> dict[str, tuple[int, ...]]:
    """A ConvRNN's tensors, but for two whose sizes depend on the encoder.

    `encoder_norms` has for each of its layers the averages of 1, of |patch|^2 and of each channel's (d / w)^2. In an
    averaged net, `encoder_lead` has the leads of each layer's weight, bias and running statistics, flattened.
    """
    H, F = head.width, feature_channels
    weights = {"weight": (H, 3, 3, H), "input_weight": (H, 3, 3, F), "bias": (H,), "readout": (head.outputs, H + 1)}
    leads = {f"{name}_lead": shape for name, shape in weights.items() if head.averaged}
    return weights | {"stats": (len(GAIN) + 1, H), "norms": (len(NORMS) + 1,)} | leads
