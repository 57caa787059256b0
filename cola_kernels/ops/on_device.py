"""The losses, the averaging schedule and the checks of values in torch, for time loops that never wait for the device.

`reference` has the same equations under the same names.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from cola_kernels.reference import averaging
from cola_kernels.spec.design import NORMS, Design
from cola_kernels.spec.losses import LIMIT, MOST_LABEL_WEIGHT, MOST_LOG_VARIANCE, NO_CLASS, Loss
from cola_kernels.spec.online import Batch

# Values are checked this many steps at a time, so that the check's memory does not grow with T.
CHECKED_STEPS = 1024
# Errors below this are set to 0. Their squares would be denormal, and denormals are slow.
NEGLIGIBLE = 1e-17


def _cross_entropy(o: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    onehot, log_p = y[:, None] == torch.arange(o.shape[1], device=o.device), o.log_softmax(1)
    return -log_p.where(onehot, 0), log_p.exp() - onehot.to(o.dtype)


def _mse(o: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return (o - y).square() / 2, o - y


def _bce(o: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return softplus(o, threshold=40) - y * o, o.sigmoid() - y


def _gaussian(o: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    mean, given = o.chunk(2, 1)
    log_variance = given.clamp(-MOST_LOG_VARIANCE, MOST_LOG_VARIANCE)
    by_mean = (mean - y) * torch.exp(-log_variance)
    surprise = (mean - y) * by_mean
    by_log_variance = (1 - surprise) / 2
    outwards = (given - log_variance) * by_log_variance < 0
    return (log_variance + surprise) / 2, torch.cat([by_mean, by_log_variance.masked_fill(outwards, 0)], 1)


_LOSSES = {"cross_entropy": _cross_entropy, "mse": _mse, "bce": _bce, "gaussian": _gaussian}


def compare(loss: Loss, o: Tensor, y: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, e / w, and w. All three are 0 in a row that has no target or no weight."""
    y = y.long() if loss.ids else y.to(o.dtype)
    known = ((y != NO_CLASS)[:, None] if loss.ids else y == y) & (w > 0)[:, None]
    losses, error = _LOSSES[loss.name](o, y)
    error = torch.hardshrink(error.where(known.repeat(1, loss.outputs_per_target), 0), NEGLIGIBLE)
    return losses.where(known, 0).sum(1), error, w.where(known.any(1), 0)


def label_weights(t: Tensor, lengths: Tensor, *, ramp: bool, classes: bool) -> Tensor:
    """The weights of steps t [steps, 1], counted from 1, in sequences with one target each. `lengths` is float [B]."""
    weights = 2 * t / (lengths + 1) if ramp else torch.ones_like(t * lengths)
    if ramp and classes:
        weights *= MOST_LABEL_WEIGHT / lengths.clamp(min=MOST_LABEL_WEIGHT)
    return weights * (t <= lengths)


def snapshot_share(norms: Tensor, counts: Tensor) -> Tensor:
    """If `counts`, adds one update to the norms. Returns how far the average now moves to the weights: mostly 0."""
    age, waited = norms[NORMS.index("age")], norms[NORMS.index("waited")]
    age.add_(counts).clamp_(max=averaging.MOST_AGE)
    waited.add_(counts)
    due = counts & (waited >= (1 + age // averaging.WAIT_GROWTH).clamp(max=averaging.MOST_WAIT))
    share = (waited / (averaging.SPAN_SHARE * age).clamp(1, averaging.MOST_SPAN)).clamp(max=1) * due
    waited.mul_(~due)
    return share


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_bad_input(design: Design, batch: Batch, images: Tensor | None = None) -> Tensor:
    """Whether `ops.online.faults.check_values` would raise for one model's batch, as a bool on the device."""
    T, device = len(batch.inputs), (batch.inputs if images is None else images).device
    good = [torch.ones((), dtype=torch.bool, device=device)]
    if batch.schedule is not None:
        good.append(batch.schedule.isfinite() & (batch.schedule >= 0))
    if batch.state is not None:
        good.append(batch.state.isfinite())
    if batch.lengths is not None:
        good.append(_within(batch.lengths.long(), 0, T))
    if images is not None and images.dim() == 4:
        good.append(_within_limit(images, 3))
    bad = ~torch.stack([part.all() for part in good]).all()

    for first in range(0, T, CHECKED_STEPS):
        steps = slice(first, min(first + CHECKED_STEPS, T))
        t = torch.arange(steps.start, steps.stop, device=device)[:, None]
        for fine in _good_steps(design, batch, images, steps):
            bad |= ~(fine if batch.lengths is None else fine | (t >= batch.lengths)).all()
    return bad


def _good_steps(design: Design, batch: Batch, images: Tensor | None, steps: slice) -> list[Tensor]:
    """Masks that are true where a step of a row is acceptable."""
    good = []
    if images is None:
        inputs = batch.inputs[steps]
        good.append(_within(inputs.long(), 0, design.input_size - 1) if design.tokens else _within_limit(inputs, 1))
    elif images.dim() == 5:
        good.append(_within_limit(images[steps], 3))
    if batch.targets is not None:
        y = batch.targets if batch.per_sequence else batch.targets[steps]
        if design.loss.ids:
            good.append(_within(y.long(), 0, design.output_size - 1) | (y.long() == NO_CLASS))
        else:
            good.append((_within(y, design.loss.low, design.loss.high) | y.isnan()).all(-1))
    if batch.step_weights is not None:
        good.append(_within(batch.step_weights[steps], 0, LIMIT))
    return good


def _within(values: Tensor, low: float, high: float) -> Tensor:
    return (values >= low) & (values <= high)


def _within_limit(values: Tensor, axes: int) -> Tensor:
    last = tuple(range(-axes, 0))
    return (values.amin(last) >= -LIMIT) & (values.amax(last) <= LIMIT)
