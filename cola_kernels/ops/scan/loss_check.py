"""Says so when a loss gives COLA nothing to work with, since the layer would otherwise learn badly in silence.

COLA estimates the gradient of later steps from that of the present one, and fits mu to neighbouring steps. So it
needs a loss at most steps.
"""

import warnings

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from cola_kernels.spec.scan import Cola, Incoming, Layer

ONE_SCORED_STEP = (
    'the loss reaches only one step of each sequence, such as the last step or h_n. With rule="cola" the earlier steps '
    "then get no signal, and the layer learns badly. Use a loss at every step, or pooling over steps (such as "
    'output.mean over time), or rule="bptt"'
)
ONE_STEP_CALL = (
    'with rule="cola", a call of one step has no neighbouring step to fit mu to. While mu is 0 the gradient is that of '
    "BPTT, through every state that you do not detach. For COLA's gradient, pass "
    "traces=layer.initial_traces(batch_size)"
)
NO_NEIGHBOURS = (
    'the loss never reaches two steps in a row, so rule="cola" cannot fit mu. While mu is 0 the gradient is that of '
    'BPTT cut after every step. Use a loss at most steps, or rule="bptt"'
)


def check_loss_suits_cola(layer: Layer, incoming: Incoming, cola: Cola) -> None:
    """A loss on one step alone is an error until the layer has learnt from a better one, and a warning from then on."""
    fits_mu = cola.prev is None and cola.settings.mu_max > 0
    if (layer.inputs if layer.batch_sizes is None else layer.batch_sizes).shape[0] == 1:
        if fits_mu:
            warnings.warn(ONE_STEP_CALL, stacklevel=1)
        return
    if incoming.outputs is not None and _has_scored_neighbours(layer, incoming.outputs):
        return

    for scored, first in _scored_steps(layer, incoming):
        only_first = scored.sum() == first.sum()  # no step comes before it, so none misses a signal
        if scored.sum(0).max() <= 1 and not only_first:
            if not cola.stats.any():
                raise RuntimeError(ONE_SCORED_STEP)
            warnings.warn(ONE_SCORED_STEP, stacklevel=1)
        elif fits_mu and cola.track and not only_first and not (scored[1:] & scored[:-1]).any():
            warnings.warn(NO_NEIGHBOURS, stacklevel=1)


def _has_scored_neighbours(layer: Layer, g: Tensor) -> bool:
    """A glance at two steps of the first row, which settles most passes without reading all of g."""
    pair = g[-2:, 0] if layer.batch_sizes is None else g[: layer.rows + 1 : layer.rows]
    return all(any(step[i : i + layer.units]) for step in pair.tolist() for i in range(0, len(step), layer.units))


def _scored_steps(layer: Layer, incoming: Incoming) -> list[tuple[Tensor, Tensor]]:
    """For each direction, where the gradient is not 0: at every step [T, B], and at each row's first step [B]."""
    B, directions, by_final_h = layer.rows, len(layer.weights), incoming.state[0]
    if incoming.outputs is None:
        scored = torch.zeros(*layer.inputs.shape[:-1], directions, dtype=torch.bool, device="cpu")
    else:
        scored = incoming.outputs.unflatten(-1, (directions, -1)).any(-1).cpu()
    if layer.batch_sizes is None:
        lengths = torch.full((B,), len(scored), device="cpu")
    else:
        scored, lengths = pad_packed_sequence(PackedSequence(scored, layer.batch_sizes))

    rows, ends = torch.arange(B, device="cpu"), (torch.zeros_like(lengths), lengths - 1)
    found = []
    for direction, steps in enumerate(scored.unbind(-1)):
        first, last = ends[direction], ends[1 - direction]
        if by_final_h is not None:
            steps[last, rows] |= by_final_h[direction].any(-1).cpu()
        found.append((steps, steps[first, rows]))
    return found
