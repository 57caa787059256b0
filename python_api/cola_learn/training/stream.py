"""One long stream with a target at every step, such as a text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from cola_learn.training.loop import Call, Plan, checksum_of, gather

# A stream is scored in parallel stretches. Each starts from a zero state, so none is made shorter than this.
SHORTEST_STRETCH = 10_000
MOST_STRETCHES = 64


@dataclass(frozen=True)
class Stream:
    inputs: Tensor  # token ids [T], or values [T, D]
    targets: Tensor  # class ids [T], or values [T, K]

    @classmethod
    def next_step(cls, values: np.ndarray) -> Self:
        """Each step's target is the step after it."""
        steps = torch.from_numpy(values)
        return cls(steps[:-1], steps[1:])

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, which: slice) -> Self:
        return type(self)(self.inputs[which], self.targets[which])

    def split(self, share: float) -> tuple[Self, Self]:
        held = max(1, round(share * len(self)))
        return self[:-held], self[-held:]

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.inputs.to(device), self.targets.to(device))

    @property
    def metric(self) -> str:
        return "nats" if self.targets.dim() == 1 else "mse"

    @property
    def one_target(self) -> bool:
        return False

    def checksum(self) -> int:
        return checksum_of(self.inputs, self.targets)

    def window(self, starts: np.ndarray, steps: int) -> tuple[Tensor, Tensor]:
        """Inputs and targets, [steps, rows, ...]. The stream's end is joined to its start."""
        index = starts[:, None] % len(self) + np.arange(steps)
        if index[:, -1].max() >= len(self):
            index %= len(self)
        return gather(self.inputs, index), gather(self.targets, index)

    def calls(self, layer: Any, plan: Plan, skip: int) -> Iterator[Call]:
        """The rows start evenly spaced and go round the stream."""
        rows = plan.batch_size * plan.ranks
        starts = np.arange(plan.rank, rows, plan.ranks) * len(self) // rows
        total, size = max(1, round(plan.epochs * len(self) / rows)), plan.steps_per_call(len(starts), self.inputs)
        size += -size % getattr(layer, "window", 1)  # a call's end would cut a window short
        for first in range(skip * size, total, size):
            steps = min(size, total - first)
            inputs, targets = self.window(starts + first, steps)
            yield Call({"inputs": inputs, "targets": targets}, steps, (first + steps) / total, continues=True)

    def score(self, net: Any) -> Any:
        """The mean over every step."""
        rows = int(np.clip(len(self) // SHORTEST_STRETCH, 1, MOST_STRETCHES))
        length, size = -(-len(self) // rows), MOST_STRETCHES * 128 // rows
        starts, state, total = np.arange(rows) * length, None, torch.zeros((), dtype=torch.float64)
        for first in range(0, length, size):
            inputs, targets = self.window(starts + first, min(size, length - first))
            with torch.no_grad():
                outputs, state = net(inputs, state)
            if self.metric == "nats":
                chosen = targets.long()[..., None].expand(*outputs.shape[:-1], 1)
                losses = -outputs.log_softmax(-1).gather(-1, chosen)[..., 0]
            else:
                losses = (outputs - targets).square().mean(-1)
            inside = torch.from_numpy(starts + first + np.arange(len(inputs))[:, None] < len(self))
            total = total + (losses.cpu().double() * inside).sum((-2, -1))
        return (total / len(self)).tolist()
