"""Looks at a net's first few hundred steps of learning, and says once if they are of a kind that it cannot learn."""

import warnings

import torch
from torch import Tensor

from cola_kernels.spec.design import GAIN, Design
from cola_kernels.spec.online import Batch, Model

STEPS = 256  # after these it stops looking
MOST_VALUES = 1024  # kept from one call
SMALLEST, LARGEST = 0.05, 10.0  # the scales of data that are still about 1


class FirstLook:
    def __init__(self) -> None:
        self.steps_left = STEPS
        self.samples_left = STEPS
        self.values: dict[str, list[Tensor]] = {"inputs": [], "targets": []}
        self.single_steps = 0

    def see(self, design: Design, model: Model, batch: Batch) -> None:
        """Follows a call of `learn` while `steps_left` is positive."""
        like = model.tensors["norms"]
        if like.is_meta or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        T, B = batch.size(design.tokens)
        if self.samples_left > 0 and T * B:
            self._keep_values(design, batch)
            self.samples_left -= T * B
            if self.samples_left <= 0:
                self._judge_scale(design)
        if T == 1 and batch.state is not None and design.window > 1 and design.rule == "bptt":
            self.single_steps += 1
            if self.single_steps == 2:
                _warn(
                    'a call\'s end closes its window, so rule="bptt" called one step at a time carries no credit back. '
                    'Use rule="eprop", or pass a whole window of steps in each call'
                )
        self.steps_left -= T
        if self.steps_left <= 0:
            _judge_loop_gain(design, model)

    def _keep_values(self, design: Design, batch: Batch) -> None:
        """Takes steps evenly from the whole call, and leaves out the padding."""
        T, _ = batch.size(design.tokens)
        steps = torch.arange(0, T, 1 + T // 67)
        given = {"inputs": None if design.tokens else batch.inputs, "targets": batch.targets}
        for name, values in given.items():
            if values is None or (name == "targets" and design.loss.scores):
                continue
            values = values.detach()
            if name == "inputs" or not batch.per_sequence:
                values = values[..., :: 1 + T // 67, :, :]
                if batch.lengths is not None:
                    live = steps.to(values.device)[:, None] < batch.lengths[..., None, :]
                    values = values[live.expand(values.shape[:-1])]
            self.values[name].append(_sample(values))

    def _judge_scale(self, design: Design) -> None:
        for name, parts in self.values.items():
            sizes = torch.cat(parts).nan_to_num(0).abs() if parts else torch.zeros(0)
            sizes = sizes[sizes > 0]
            parts.clear()
            if len(sizes) < 16:
                continue
            typical, largest = float(sizes.quantile(0.75)), float(sizes.max())
            if typical > LARGEST or largest < SMALLEST:
                _warn(
                    f"the {name} have a typical size of {typical:.3g}, but the layer learns well only near "
                    "a scale of 1 and does not rescale its data. Subtract their mean and divide by their standard "
                    "deviation, or use the estimators of cola_learn, which do"
                )


def _sample(values: Tensor) -> Tensor:
    """Up to MOST_VALUES of them, at an irregular stride so that no feature is always missed."""
    if values.numel() > MOST_VALUES:
        spread = torch.arange(MOST_VALUES, dtype=torch.float64) * (5**0.5 - 1) / 2 % 1
        values = values.take((spread * values.numel()).long().to(values.device))
    return values.flatten().to("cpu", torch.float32, copy=True)


def _judge_loop_gain(design: Design, model: Model) -> None:
    """The average Q stays 0 until two steps in a row have been scored."""
    if design.rule != "cola" or not model.settings.mu_max:
        return
    for index, layer in enumerate(design.layers):
        stats = model.tensors["stats"][index]
        has_learnt = bool(stats[len(GAIN)].any())
        if has_learnt and not layer.cell.stateless and not stats[GAIN.index("Q")].any():
            _warn(
                "no sequence has had a loss at two steps in a row, so COLA's loop gain mu stays 0 and this is one-step "
                'BPTT. Give targets at most steps and carry the state between calls, or use rule="eprop"'
            )
            return


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=2)
