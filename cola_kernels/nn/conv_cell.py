"""ConvRNN's time step. Maps are [B, channels, Y, X], laid out with the channels last."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from cola_kernels.nn.cell_state import Cell
from cola_kernels.nn.conv_encoder import evaluating, gradients, patch_power, trainer_for
from cola_kernels.nn.step_size import Pace, Scored, UnitSteps
from cola_kernels.nn.time_loop import Call
from cola_kernels.spec.design import STATE

ROWS = STATE[:6]


def _channels_first(maps: Tensor) -> Tensor:
    return maps.permute(0, 3, 1, 2)


class _Owed(NamedTuple):
    """What the input convolution and the encoder have yet to learn: sums over the steps that showed one image."""

    delta: Tensor
    step: Tensor  # [H]
    w: Tensor | None  # [B, 1]; None if it was always 1
    rate: float
    shrink: float  # a product
    steps: int


class ConvCell(Cell):
    def __init__(self, net: Any, call: Call, input_grad: bool) -> None:
        super().__init__(net, net._state_shape(call))
        self.still, self.encoder, self.normalized = call.still, net.encoder, net.update == "normalized"
        self.K_hh, self.K_xh = (_channels_first(weight.detach()) for weight in (net.weight, net.input_weight))
        self.bias, self.learning = net.bias.detach(), call.batch.targets is not None
        if self.learning:
            self.steps, self.trainer = UnitSteps(net.norms), trainer_for(net.encoder, net.encoder_norms, input_grad)
        self.encoder_lr_ratio = net.encoder_lr_ratio
        self.twice_drive: Any = None
        self.owed: _Owed | None = None

    def forward(self, x: Tensor, live: Tensor | None, scored: bool) -> Tensor:
        if self.twice_drive is None or not self.still:
            self.features = self._encode(x, live, scored)
            drive = conv2d(self.features, self.K_xh, self.bias, padding=1)
            self.twice_drive = drive.add_(drive)
        h = _channels_first(self.now.h)
        if self.blank_before:
            h.copy_(self.twice_drive)
        else:
            self.h_prev = _channels_first(self.before.h)
            torch.add(self.twice_drive, conv2d(self.h_prev, self.K_hh, padding=1), alpha=2, out=h)
        return self.tanh_of_half_(h).mean((2, 3))

    def _encode(self, x: Tensor, live: Tensor | None, scored: bool) -> Tensor:
        """The encoder gets a copy, which it may write, without the padding, which would spoil batch statistics."""
        self.live = live
        images = (x if live is None else x[live]).clone(memory_format=torch.channels_last)
        if not self.learning:
            with evaluating(self.encoder):
                features = self.encoder(images)
        else:
            features = self.trainer.forward(images) if scored or self.still else self.encoder(images)
        return self._padded(features).contiguous(memory_format=torch.channels_last)

    def _padded(self, values: Tensor) -> Tensor:
        if self.live is None:
            return values
        return values.new_zeros(len(self.live), *values.shape[1:]).index_put_((self.live,), values)

    def update(self, g: Tensor, rows: Scored, pace: Pace, input_grad: Tensor | None) -> None:
        now, (B, Y, X, H) = self.now, self.now.h.shape
        torch.addcmul(self.one, now.h, now.h, value=-1, out=now.slope)
        torch.mul(now.slope, g.div_(Y * X).view(B, 1, 1, H), out=now.s)
        self.teach(None if rows.mask is None else rows.mask.repeat_interleave(Y * X))

        delta = _channels_first(now.delta)
        power = (
            1 + patch_power(self.features, 9, rows) + (0 if self.blank_before else patch_power(self.h_prev, 9, rows))
        )
        factor, step = self.steps(pace, rows, delta, power)
        step *= factor
        if pace.shrink != 1:
            self.K_hh.mul_(pace.shrink)
        if not self.blank_before:
            change = gradients(delta, self.h_prev, self.K_hh, 1, False, True, False)[1]
            self.K_hh.addcmul_(change, step.view(H, 1, 1, 1), value=-1)

        self._owe(delta, step, rows, pace)
        if not self.still:
            self._update_input_layers(input_grad)

    def _owe(self, delta: Tensor, step: Tensor, rows: Scored, pace: Pace) -> None:
        w: Any = rows.weights
        if rows.mask is not None:
            w = rows.mask[:, None] * (self.one if w is None else w)
        if (old := self.owed) is None:
            self.owed = _Owed(delta.clone() if self.still else delta, step, w, pace.rate, pace.shrink, 1)
            return
        if w is not None or old.w is not None:
            w = (1 if w is None else w) + (old.steps if old.w is None else old.w)
        sums = old.delta.add_(delta), old.step.add_(step), w, old.rate + pace.rate
        self.owed = _Owed(*sums, old.shrink * pace.shrink, old.steps + 1)

    def _update_input_layers(self, input_grad: Tensor | None) -> None:
        """K_xh and the bias learn the summed signal at the mean step size; the encoder learns the mean signal."""
        assert self.owed is not None
        (delta, step, w, rate, shrink, steps), self.owed = self.owed, None
        grad, kernel_change, bias_change = gradients(
            delta, self.features, self.K_xh, 1, self.trainer.needed, True, True
        )
        if shrink != 1:
            self.K_xh.mul_(shrink)
            self.bias.mul_(shrink)
        self.K_xh.addcmul_(kernel_change, step.view(-1, 1, 1, 1), value=-1 / steps)
        self.bias.addcmul_(bias_change, step, value=-1 / steps)
        if not self.trainer.needed:
            return

        rows = Scored(len(delta))
        if w is not None:
            grad, w = (grad, w) if self.live is None else (grad[self.live], w[self.live])
            scored = w[:, 0] > 0
            rows = Scored(int(scored.sum()), (w / steps).where(w > 0, 1), None if scored.all() else scored)
        rate *= self.encoder_lr_ratio / steps
        pace = Pace(rate, 1 - self.settings.weight_decay * rate, self.normalized)
        by_images = self.trainer.update(grad.div_(steps) if steps > 1 else grad, rows, pace)
        if input_grad is not None and by_images is not None:
            torch.mul(self._padded(by_images), steps, out=input_grad)

    def finish(self, input_grad: Tensor | None) -> None:
        if self.owed is not None:
            self._update_input_layers(input_grad)
        for steps in (self.steps, *self.trainer.steps.values()):
            steps.averages.write_back()
