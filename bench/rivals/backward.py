"""BPTT and truncated BPTT as PyTorch users write them, on nn.RNN, nn.GRU or nn.LSTM."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import cola_kernels as ck
from bench.rivals.learner import Batch, Learner


class BPTT(Learner):
    """A stock copy of `net`, trained with its window and its rate. The gradient's norm is clipped at 1."""

    def __init__(self, net: ck.OnlineRNN) -> None:
        self.rnn, self.head = net.to_torch()
        self.parameters = [*self.rnn.parameters(), *self.head.parameters()]
        super().__init__(net, self.parameters)
        self.state: Any = None

    def learn(self, batch: Batch) -> None:
        if not batch.continues:
            self.state = None
        for inputs, targets, weights in zip(*(tensor.split(self.net.window) for tensor in batch[:3]), strict=True):
            hidden, state = self.rnn(inputs, self.state)
            self.state = state.detach() if isinstance(state, Tensor) else tuple(part.detach() for part in state)
            if scored := int(weights.count_nonzero()):  # they are the last steps
                self.optimizer.zero_grad()
                self.loss(hidden[-scored:], targets[-scored:], weights[-scored:]).backward()
                torch.nn.utils.clip_grad_norm_(self.parameters, 1, foreach=True)
                self.optimizer.step()

    def loss(self, hidden: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        if self.net.loss == "mse":
            losses = (self.head(hidden) - targets).square().sum(-1) / 2
        else:
            losses = functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view(len(weights), -1).mean(1) @ (weights / weights.sum()).to(losses)

    def trained(self) -> ck.OnlineRNN:
        options = {name: getattr(self.net, name) for name in ("tokens", "loss", "sequence_loss")}
        return ck.OnlineRNN.from_torch(self.rnn, self.head, **options)
