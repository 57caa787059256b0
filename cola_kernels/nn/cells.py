"""Each cell's default settings and starting weights. None of it looks at data."""

import math

import torch
from torch import Tensor

from cola_kernels.job import Design
from cola_kernels.nn.base import defaults_for
from cola_kernels.reference import Settings

CELLS = ("tanh", "rlif", "radlif")


def default_settings(design: Design) -> Settings:
    settings = Settings() if design.cell == "tanh" else Settings(lr=0.08, readout_decay=0.9)
    return defaults_for(design.update, settings)


def default_gain(design: Design) -> float:
    return 0.8 if design.cell == "tanh" else 1.0


def _only_shapes() -> bool:
    """As in ck.load. Arithmetic on the meta device would import torch's compiler, which takes seconds."""
    return torch.get_default_device().type == "meta"


def _normal(rows: int, columns: int, deviation: float) -> Tensor:
    return torch.randn(rows, columns, dtype=torch.float32) * deviation


def initial_weights(design: Design, gain: float) -> list[Tensor]:
    """Laid out as in Design.weight_shapes. Drawn in fp32, so that a seed gives the same net in every type."""
    if _only_shapes():
        return [torch.empty(shape) for shape in design.weight_shapes()]
    H, spiking = design.hidden_size, design.cell != "tanh"
    weights = []
    for layer in range(design.num_layers):
        fan_in = H if layer else design.input_size
        # |u|^2 of a token, of a tenth of the inputs spiking, or of inputs with unit variance.
        power = 1 if design.tokens and not layer else 0.1 * fan_in if spiking else fan_in
        recurrent = _normal(H, H, gain / math.sqrt(H))
        if spiking:
            recurrent.fill_diagonal_(0)
        inputs = _normal(fan_in, H, (3 if spiking else 0.5) / math.sqrt(power))
        weights.append(torch.cat([recurrent, inputs, inputs.new_zeros(1, H)]))
    readout = _normal(design.output_size, H, 1 / math.sqrt(H))
    return [*weights, torch.nn.functional.pad(readout, (0, 1))]


def initial_neurons(design: Design) -> Tensor | None:
    """[L, 4, H]: lam, beta, a and b. With a < 0 a silent unit could be unstable, so a starts at 0, not at -1."""
    if design.cell == "tanh":
        return None
    if _only_shapes():
        return torch.empty(design.num_layers, 4, design.hidden_size)

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(design.num_layers, design.hidden_size, dtype=torch.float32).uniform_(low, high)

    lam = torch.exp(-1 / uniform(5, 25))
    if design.cell == "rlif":
        return torch.stack([lam, *[torch.zeros_like(lam)] * 3], dim=1)
    return torch.stack([lam, torch.exp(-1 / uniform(30, 120)), uniform(0, 1), uniform(0, 2)], dim=1)
