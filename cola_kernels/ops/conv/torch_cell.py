"""ConvRNN's step on torch's convolutions. Maps are [B, channels, Y, X], laid out with the channels last.

Compare `reference.conv_rnn`. Nothing here reads a value from the device.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad

from cola_kernels.ops import teaching_signal
from cola_kernels.ops.conv.step_size import Pace, Rows, readout_step, unit_steps
from cola_kernels.ops.on_device import compare
from cola_kernels.spec.conv import ConvModel
from cola_kernels.spec.design import GAIN, NORMS


class State(NamedTuple):
    """Each part has the rows on its fourth axis from the end."""

    h: Tensor  # [B, Y, X, H]
    r: Tensor  # [B, 1, 1, H]
    signal: Tensor  # [4, B, Y, X, H]: s, delta, slope and scored

    def where(self, rows: Tensor, other: "State | None") -> "State":
        """This state in the chosen rows, and `other` or zeros in the rest."""
        others: Any = other or (0, 0, 0)
        parts = zip(self, others, strict=True)
        return State(*(part.where(rows.view(-1, 1, 1, 1), rest) for part, rest in parts))


@dataclass
class Showing:
    """Sums over the scored steps at which the rows have shown their present images."""

    count: Tensor
    delta: Tensor
    steps: Tensor
    w: Tensor
    rate: Tensor
    shrink: Tensor  # a product

    def add(self, other: "Showing") -> "Showing":
        return Showing(
            count=self.count + other.count,
            delta=self.delta + other.delta,
            steps=self.steps + other.steps,
            w=self.w + other.w,
            rate=self.rate + other.rate,
            shrink=self.shrink * other.shrink,
        )


def _channels_first(maps: Tensor) -> Tensor:
    return maps.permute(0, 3, 1, 2)


def _gradients(d: Tensor, x: Tensor, kernel: Tensor, *wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
    """By the input, the kernel and the bias of a 3x3 convolution with padding 1, as far as `wanted`."""
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    return torch.ops.aten.convolution_backward.default(d, x, kernel, [len(kernel)], *geometry, wanted)


class Cell:
    def __init__(self, model: ConvModel, backend: str) -> None:
        tensors = model.tensors
        self.head, self.settings = model.head, model.settings
        self.K_hh, self.K_xh = _channels_first(tensors["weight"]), _channels_first(tensors["input_weight"])
        self.bias, self.readout = tensors["bias"], tensors["readout"]
        self.at_rest = False  # set for a step whose state is all zeros, so that K_hh has nothing to read
        self.stats, self.norms = tensors["stats"], tensors["norms"]
        limits = ("mu_max", "rho_alpha", "rho_mu", "alpha_max")
        self.rule: dict[str, Any] = {name: getattr(model.settings, name) for name in limits} | {"backend": backend}

    def show(self, features: Tensor) -> None:
        self.features = features.contiguous(memory_format=torch.channels_last)
        self.drive = conv2d(self.features, self.K_xh, self.bias, padding=1)

    def forward(self, state: State) -> tuple[State, Tensor]:
        """The new state, still with the old signal, and the outputs."""
        x = self.drive if self.at_rest else conv2d(_channels_first(state.h), self.K_hh, padding=1).add_(self.drive)
        # Through the sigmoid, because torch's tanh is ten times slower on some CPUs.
        h = (x + x).sigmoid_().mul_(2).sub_(1).permute(0, 2, 3, 1)
        r = torch.lerp(h.mean((1, 2), keepdim=True), state.r, self.settings.readout_decay)
        return State(h, r, state.signal), torch.addmm(self.readout[:, -1], r.flatten(1), self.readout[:, :-1].T)

    def learn(
        self, h_prev: Tensor, state: State, o: Tensor, y: Tensor, w: Tensor, lr: Tensor | float
    ) -> tuple[State, Tensor, Showing]:
        """Updates the readout and K_hh after `forward`. Returns the state with its new signal, and the sum of w l."""
        settings, (B, Y, X, H) = self.settings, state.h.shape
        losses, error, w = compare(self.head.loss, o, y, w)
        rows, e, post = Rows(w), error * w[:, None], pad(state.r.flatten(1), (0, 1), value=1.0)
        g = e @ self.readout[:, :-1] * ((1 - settings.readout_decay) / (Y * X))

        slope = torch.addcmul(self.norms.new_ones(()), state.h, state.h, value=-1)
        s, scored = slope * g.view(B, 1, 1, H), rows.scored[:, None].expand(B, Y * X).flatten()
        gain, prev = self.stats[: len(GAIN)], None if self.at_rest else state.signal.flatten(1, 3)
        delta, signal = teaching_signal(s.reshape(-1, H), slope.reshape(-1, H), gain, prev, scored, **self.rule)
        delta, h_prev = _channels_first(delta.view(B, Y, X, H)), _channels_first(h_prev)

        if self.head.update == "normalized":
            pace, step_o = readout_step(self.norms, lr, rows, error, post)
        else:
            pace, step_o = Pace(lr * rows.any, rows, False), lr * rows.any / rows.n
        shrink = 1 - settings.weight_decay * pace.rate
        if settings.readout_lr_ratio:
            self.readout[:, :-1].mul_(shrink)
            self.readout.sub_(settings.readout_lr_ratio * step_o * (e.T @ post))
        power = rows.patch_power(self.features, 9) + rows.patch_power(h_prev, 9)
        steps = unit_steps(pace, self.norms[0], self.norms[len(NORMS)], self.stats[len(GAIN)], power, delta)
        self.K_hh.mul_(shrink)
        if not self.at_rest:
            change = _gradients(delta, h_prev, self.K_hh, False, True, False)[1]
            self.K_hh.addcmul_(change, steps.view(H, 1, 1, 1), value=-1)

        showing = Showing(count=rows.any, delta=delta, steps=steps, w=w, rate=pace.rate, shrink=shrink)
        return state._replace(signal=signal.view(4, B, Y, X, H)), w @ losses, showing

    def end_showing(self, showing: Showing, pass_down: bool) -> Tensor:
        """K_xh and the bias learn the summed signal at the mean step. Returns the summed gradient by the features."""
        grad, kernel_change, bias_change = _gradients(showing.delta, self.features, self.K_xh, pass_down, True, True)
        steps = showing.steps / showing.count.clamp(min=1)
        self.K_xh.mul_(showing.shrink).addcmul_(kernel_change, steps.view(-1, 1, 1, 1), value=-1)
        self.bias.mul_(showing.shrink).addcmul_(bias_change, steps, value=-1)
        return grad
