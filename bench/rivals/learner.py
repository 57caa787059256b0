"""What the rivals share: their batches, their optimiser and their training loop."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import cola_kernels as ck
from cola_learn.training import Plan, Sequences, Stream
from cola_learn.training.sequences import shuffled

STREAM_STEPS = 256  # of a stream in one batch; a multiple of the windows in use


class Batch(NamedTuple):
    inputs: Tensor  # [T, B, D]; tokens are one-hot
    targets: Tensor  # class ids [T, B], or values [T, B, K]
    weights: Tensor  # [T]
    continues: bool = False  # goes on from the last batch's state


class Learner:
    """Trains an OnlineRNN's weights with Adam, in plain PyTorch."""

    def __init__(self, net: ck.OnlineRNN, parameters: Iterable[Tensor]) -> None:
        self.net = net
        self.optimizer = torch.optim.Adam(parameters, net.lr, betas=(0.9, 0.99), fused=True)

    def learn(self, batch: Batch) -> None:
        raise NotImplementedError

    def trained(self) -> Any:
        """A net that a data set can score."""
        return self.net

    def fit(self, data: Sequences | Stream, plan: Plan) -> None:
        """The rate falls linearly to 0, as COLA's does."""
        for done, batch in batches(self.net, data, plan):
            self.optimizer.param_groups[0]["lr"] = self.net.lr * (1 - done)
            self.learn(batch)


def batches(net: ck.OnlineRNN, data: Sequences | Stream, plan: Plan) -> Iterator[tuple[float, Batch]]:
    """Each batch, after the share of the plan that comes before it. Sequences are of one length."""
    if isinstance(data, Stream):
        done, one_hot = 0.0, torch.eye(net.input_size)
        for call in data.calls(net, replace(plan, call_steps=STREAM_STEPS), 0):
            inputs, targets = call.arguments["inputs"], call.arguments["targets"]
            if net.tokens:
                inputs, targets = torch.nn.functional.embedding(inputs.long(), one_hot), targets.long()
            yield done, Batch(inputs, targets, torch.ones(call.steps), continues=done > 0)
            done = call.done
        return
    steps, total = data.lengths[0], round(plan.epochs * len(data))
    weights = net.sequence_weights(steps, torch.tensor([steps]))[:, 0].float()
    for number, order in enumerate(shuffled(len(data), total, plan.batch_size, plan.seed)):
        part = data[order]
        targets = torch.from_numpy(part.targets)
        yield number * plan.batch_size / total, Batch(part.padded(), targets.expand(steps, *targets.shape), weights)
