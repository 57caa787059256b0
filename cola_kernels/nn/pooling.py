"""From a sequence's outputs to its one answer."""

import torch
from torch import Tensor

from cola_kernels.nn.arguments import Data
from cola_kernels.ops.on_device import label_weights


def _steps_and_lengths(outputs: Tensor, lengths: Data | None) -> tuple[Tensor, Tensor]:
    T, B = outputs.shape[-3:-1]
    lengths = torch.as_tensor([T] * B if lengths is None else lengths, device=outputs.device)
    if lengths.shape != (B,) or not ((lengths >= 0) & (lengths <= T)).all():
        raise ValueError(f"lengths is {lengths}, expected {B} values from 0 to T = {T}")
    return torch.arange(1, T + 1, device=outputs.device)[:, None], lengths


def sequence_weights(steps: int, lengths: Tensor, *, ramp: bool, classes: bool) -> Tensor:
    """[T, B], float64: the weights that `learn` gives the steps of sequences with one target each."""
    t = torch.arange(1, steps + 1, device=lengths.device)[:, None]
    return label_weights(t, lengths.double(), ramp=ramp, classes=classes)


def pool(outputs: Tensor, lengths: Data | None, *, ramp: bool, classes: bool) -> Tensor:
    """[..., T, B, K] to [..., B, K]: class scores averaged with the steps' weights, or the last step's values."""
    t, lengths = _steps_and_lengths(outputs, lengths)
    weights = sequence_weights(len(t), lengths, ramp=ramp, classes=True) if classes else (t == lengths).double()
    weights = weights / weights.sum(0).clamp(min=1e-30)
    return (outputs * weights.to(outputs.dtype)[..., None]).sum(-3)
