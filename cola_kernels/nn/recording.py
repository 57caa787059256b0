"""What `OnlineRNN.record` returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from cola_kernels.spec.design import Design
from cola_kernels.spec.online import Batch


class Recording(NamedTuple):
    """T and B are in the layer's order. A layer that is narrower than the widest one is padded with zeros."""

    outputs: Tensor  # [T, B, K]
    state: Tensor
    hidden: Tensor  # [L, T, B, H]; in a spiking cell, the spikes
    potentials: Tensor | None  # [L, T, B, H]; None unless a layer has them
    rates: Tensor  # [L, H]: the mean of `hidden` over all steps within the rows' lengths
    synaptic_operations: Tensor  # int64 [L + 1], for each layer and then the readout: see below


def synaptic_operations(design: Design, batch: Batch, hidden: Tensor) -> Tensor:
    """Counts each non-zero input and output of a layer once for every synapse of that layer which it drives."""
    T, B = batch.size(design.tokens)
    events = batch.inputs.new_ones(T, B, dtype=torch.long) if design.tokens else batch.inputs.count_nonzero(-1)
    if batch.lengths is not None:
        events = events * (torch.arange(T, device=events.device)[:, None] < batch.lengths)
    arriving, counts = events.sum(), []
    for layer, own in zip(design.layers, hidden.count_nonzero((1, 2, 3)), strict=True):
        fan_out = layer.weight_shape[1]
        recurrent_fan_out = fan_out if layer.cell.self_connections else fan_out - 1
        counts.append(arriving * fan_out + own * (recurrent_fan_out if layer.recurrent_rows else 0))
        arriving = own
    return torch.stack([*counts, arriving * design.outputs])
