"""BPTT and truncated BPTT, on nn.RNN."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cola_kernels as ck
from bench.rivals.learner import Batch, Learner


class ReadsLastStep(ck.OnlineRNN):
    def pool(self, outputs: Tensor, lengths: Any = None) -> Tensor:
        return outputs[-1]


class BPTT(Learner):
    """Updates after each `window` steps, or after each batch, with the gradient's norm clipped at 1.

    With `last_step`, only a sequence's last step has a loss and gives the answer.
    """

    def __init__(self, net: ck.OnlineRNN, window: int | None = None, last_step: bool = False) -> None:
        self.rnn, self.head = net.to_torch()
        self.parameters = [*self.rnn.parameters(), *self.head.parameters()]
        super().__init__(net, self.parameters)
        self.window, self.last_step = window, last_step
        self.h: Tensor | None = None
        self.layer: torch.nn.Module = self.rnn

    def fuse(self) -> None:
        """From now on, gets the same gradient from the fused loop."""
        self.layer = ck.convert(self.rnn, rule="bptt")

    def learn(self, batch: Batch) -> None:
        if not batch.continues:
            self.h = None
        for part in zip(*(tensor.split(self.window or len(tensor)) for tensor in batch[:3]), strict=True):
            self.optimizer.zero_grad()
            self.loss(*part).backward()
            torch.nn.utils.clip_grad_norm_(self.parameters, 1, foreach=True)
            self.optimizer.step()

    def loss(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        hidden, h = self.layer(inputs, self.h)
        self.h = h.detach()
        if self.last_step:
            hidden, targets, weights = h, targets[-1:], torch.ones(1)
        if self.net.loss == "mse":
            losses = (self.head(hidden) - targets).square().sum(-1) / 2
        else:
            losses = functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten(), reduction="none")
        return (losses.view(len(weights), -1) * weights[:, None]).mean()

    def trained(self) -> ck.OnlineRNN:
        kind = ReadsLastStep if self.last_step else ck.OnlineRNN
        return kind.from_torch(self.rnn, self.head, tokens=self.net.tokens, loss=self.net.loss)
