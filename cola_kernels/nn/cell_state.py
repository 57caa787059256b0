"""What the time loop in torch asks of a cell, and the state that every such cell keeps."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from cola_kernels.nn.step_size import Pace, Scored
from cola_kernels.ops import teaching_signal


class Slot:
    """One step's state, [the state's rows, B, ..., H], and views of it. Taking a view costs as much as a small sum."""

    def __init__(self, like: Tensor, shape: tuple[int, ...]) -> None:
        with torch.inference_mode(False):  # the caller gets to keep it
            self.whole = like.new_empty(shape)
        self.h, self.r, self.s, self.delta, self.slope, _, *self.rest = self.whole.unbind()
        self.signal = self.whole[2:6].flatten(1, -2)
        self.flat_s, _, self.flat_slope, _ = self.signal.unbind()


class Cell(ABC):
    """A layer's working tensors during one call. In a caller's state, the rows' axis is the last but one."""

    def __init__(self, net: Any, state_shape: tuple[int, ...]) -> None:
        self.stats, self.settings = net.stats, net.settings
        limits = ("mu_max", "rho_alpha", "rho_mu", "alpha_max")
        self.options = {name: getattr(net.settings, name) for name in limits} | {"backend": net.backend}
        rows, *positions, B, H = state_shape
        self.now, self.before = (Slot(self.stats, (rows, B, *positions, H)) for _ in range(2))
        self.post = self.stats.new_ones(B, H + 1)  # [r 1]
        self.r, self.one, self.minus_one = self.post[:, :-1], self.stats.new_ones(()), self.stats.new_full((), -1)
        self.taught = self.taught_before = False  # whether the slot's signal has been written
        self.blank = True  # `now` stands for zeros and has not been written at all

    def unpack(self, state: Tensor | None) -> None:
        """Starts from a copy of `state`; None stands for zeros."""
        self.blank, self.taught = state is None, state is not None
        if state is None:
            self.r.zero_()
        else:
            self.now.whole.copy_(state.movedim(-2, 1))
            self.r.copy_(self.now.r.view(len(self.r), -1, self.r.shape[1])[:, 0])

    def pack(self) -> Tensor:
        """The present state, in memory that later steps reuse."""
        if self.blank:
            self.now.whole.zero_()
        elif not self.taught:
            self.now.signal.zero_()
        self.now.r.view(len(self.r), -1, self.r.shape[1]).copy_(self.r[:, None])
        return self.now.whole.movedim(1, -2)

    def advance(self) -> None:
        self.now, self.before = self.before, self.now
        self.taught, self.taught_before = False, self.taught
        self.blank, self.blank_before = False, self.blank

    def teach(self, scored: Tensor | None) -> None:
        """From `now`'s s and slope, fills in its delta and moves the statistics."""
        now, prev = self.now, self.before.signal if self.taught_before else None
        teaching_signal(now.flat_s, now.flat_slope, self.stats, prev, scored, out=now.signal, **self.options)
        self.taught = True

    def tanh_of_half_(self, x: Tensor) -> Tensor:
        """Through the sigmoid, because torch's tanh is ten times slower on some CPUs."""
        return torch.add(self.minus_one, x.sigmoid_(), alpha=2, out=x)

    @abstractmethod
    def forward(self, x: Tensor, live: Tensor | None, scored: bool) -> Tensor:
        """One step. Returns what the readout's trace follows, [B, H]. `update` comes next if `scored`."""

    @abstractmethod
    def update(self, g: Tensor, rows: Scored, pace: Pace, input_grad: Tensor | None) -> None:
        """g is the gradient of this step's loss by what `forward` returned."""

    @abstractmethod
    def finish(self, input_grad: Tensor | None) -> None:
        """Ends a call that learnt."""
