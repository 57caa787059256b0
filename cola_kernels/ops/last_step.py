"""Refuses a loss on one step alone, from which COLA would learn badly without any sign of it."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from cola_kernels.scan_job import Layer


def check_loss_reaches_steps(layer: Layer, g: Tensor | None, g_n: Tensor | None) -> bool:
    """Returns whether the gradients settle the matter. Zeros do not, nor do sequences of one step."""
    if layer.batch_sizes is None and layer.inputs.shape[0] == 1:
        return False
    if layer.inputs.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    B = layer.rows()
    if g is None:
        scored = torch.zeros(*layer.inputs.shape[:-1], layer.directions, dtype=torch.bool, device="cpu")
    else:
        scored = g.unflatten(-1, (layer.directions, -1)).any(-1).cpu()
    if layer.batch_sizes is None:
        lengths = torch.full((B,), len(scored), device="cpu")
    else:
        scored, lengths = pad_packed_sequence(PackedSequence(scored, layer.batch_sizes))

    rows, ends = torch.arange(B, device="cpu"), (torch.zeros_like(lengths), lengths - 1)
    settled = False
    for direction, steps in enumerate(scored.unbind(-1)):
        first, last = ends[direction], ends[1 - direction]
        if g_n is not None:
            steps[last, rows] |= g_n[direction].any(-1).cpu()
        if steps.sum(0).max() > 1:
            settled = True
        elif steps.sum() > steps[first, rows].sum():
            raise RuntimeError(
                'the loss reaches only one step of each sequence, such as the last step or h_n. With rule="cola" the '
                "earlier steps then get no signal, and the layer learns badly. Use a loss at every step, or pooling "
                'over steps (such as output.mean over time), or rule="bptt"'
            )
    return settled
