"""Sequences of one length with a class at some of their steps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cola_learn.training.sequences import Sequences

UNSCORED = -100


@dataclass(frozen=True)
class Tagged(Sequences):
    """`targets` is [N, S]: the classes of each sequence's last S steps."""

    @property
    def metric(self) -> str:
        return "accuracy"

    @property
    def one_target(self) -> bool:
        return False

    def batch(self) -> dict[str, Any]:
        targets = np.full((self.lengths[0], len(self)), UNSCORED)
        targets[-self.targets.shape[1] :] = self.targets.T
        return {"inputs": self.padded(), "targets": targets}

    def answers(self, net: Any) -> torch.Tensor:
        """[..., N, S * K], so that they lie like pooled outputs."""
        inputs, scored = self.padded(), self.targets.shape[1]
        return net(inputs)[0][..., -scored:, :, :].transpose(-3, -2).flatten(-2)

    def score(self, net: Any) -> Any:
        scores = self.predict(net).unflatten(-1, (self.targets.shape[1], -1)).numpy()
        return (scores.argmax(-1) == self.targets).mean((-2, -1)).tolist()
