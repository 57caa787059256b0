"""Sequences with one target each, packed many to a call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import cola_kernels as ck
from cola_kernels.nn.arguments import as_tensor
from cola_learn.training.loop import Call, Plan, checksum_of, first_layer, gather
from cola_learn.training.packing import Packing, step_weights

MOST_ROWS_TO_PREDICT = 256
LEAST_UNPACKED_STEPS = 200  # a batch of sequences this long hides Python's share by itself


@dataclass(frozen=True)
class Sequences:
    """Made by `Sequences.of`. Sequence i is steps[starts[i] : starts[i] + lengths[i]]."""

    steps: Tensor  # [all steps, ...], in the type they came in
    starts: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray  # class ids [N], or values [N, K]
    prepare: Callable[[Tensor], Tensor] | None = None  # applied to each call's own copy of its inputs, [T, B, ...]

    @classmethod
    def of(cls, inputs: Any, targets: Any = None, prepare: Callable[[Tensor], Tensor] | None = None) -> Self:
        """`inputs` is an array [N, T, ...] or a list of arrays [T_i, ...]. `predict` needs no targets."""
        if len(inputs) == 0:
            raise ValueError("there are no sequences, expected at least one")
        if isinstance(inputs, list | tuple):
            lengths, steps = np.array([len(each) for each in inputs]), np.concatenate(inputs)
        else:
            lengths, steps = np.full(len(inputs), inputs.shape[1]), np.asarray(inputs).reshape(-1, *inputs.shape[2:])
        targets = np.zeros(len(lengths), int) if targets is None else np.asarray(targets)
        if len(targets) != len(lengths):
            raise ValueError(f"there are {len(lengths)} sequences and {len(targets)} targets, expected one for each")
        if not lengths.all():
            raise ValueError(f"sequence {lengths.argmin()} is empty, expected at least one step")
        return cls(
            as_tensor("inputs", steps, torch.device("cpu")), lengths.cumsum() - lengths, lengths, targets, prepare
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, which: slice | np.ndarray) -> Self:
        """Some of the sequences, without a copy of their steps."""
        return replace(self, starts=self.starts[which], lengths=self.lengths[which], targets=self.targets[which])

    def split(self, share: float) -> tuple[Self, Self]:
        order, held = np.random.default_rng(0).permutation(len(self)), max(1, round(share * len(self)))
        if held >= len(self):
            raise ValueError(f"cannot hold out {held} of {len(self)} sequences and still train; give more data")
        return self[np.sort(order[held:])], self[np.sort(order[:held])]

    def to(self, device: torch.device | str) -> Self:
        return replace(self, steps=self.steps.to(device))

    @property
    def metric(self) -> str:
        return "accuracy" if self.targets.ndim == 1 else "mse"

    @property
    def one_target(self) -> bool:
        return True

    def checksum(self) -> int:
        return checksum_of(self.steps, self.starts, self.lengths, self.targets)

    def padded(self) -> Tensor:
        """[longest, N, ...]. A shorter sequence repeats its last step."""
        longest = int(self.lengths.max())
        if self._ragged_lengths() is None and not (self.starts % longest).any() and len(self.steps) % longest == 0:
            whole = self.steps.unflatten(0, (-1, longest))  # one copy for each sequence, and not one for each step
            inputs = whole.index_select(0, torch.from_numpy(self.starts // longest).to(whole.device)).transpose(0, 1)
            return self.prepare(inputs) if self.prepare else inputs
        offsets = np.minimum(np.arange(longest), self.lengths[:, None] - 1)
        return self._inputs(self.starts[:, None] + offsets)

    def batch(self) -> dict[str, Any]:
        """Arguments for one `learn` call with a row for each sequence."""
        return {"inputs": self.padded(), "targets": self.targets, "lengths": self._ragged_lengths()}

    def packed(self, packing: Packing, layer: Any, start: int, stop: int) -> dict[str, Any]:
        """Arguments for one `learn` call, which runs the steps start to stop of the packing's rows."""
        which, t, lengths = packing.stretch(start, stop)
        return {
            "inputs": self._inputs(np.minimum(self.starts[which] + t, len(self.steps) - 1)),
            "targets": self.targets.take(which, axis=0).swapaxes(0, 1),
            "resets": (t == 0).T,
            "lengths": lengths,
            "step_weights": step_weights(layer, self.lengths, which, t).T,
        }

    def calls(self, layer: Any, plan: Plan, skip: int) -> Iterator[Call]:
        """An OnlineRNN gets many batches of short sequences in one call, or a stretch of very long ones.

        Any other layer gets one batch.
        """
        rows = min(plan.batch_size, -(-len(self) // plan.ranks))
        call_steps = plan.steps_per_call(rows, self.steps)
        long_and_even = self._ragged_lengths() is None and LEAST_UNPACKED_STEPS <= self.lengths[0] <= call_steps
        pack = isinstance(layer, ck.OnlineRNN) and self.one_target and not long_and_even
        batches = max(1, round(call_steps / self.lengths.mean())) if pack else 1
        total = plan.ranks * max(1, round(plan.epochs * len(self) / plan.ranks))
        seen = number = 0
        for order in shuffled(len(self), total, batches * rows * plan.ranks, plan.seed):
            # Counted from all ranks' sequences, so that each rank makes as many calls.
            stretches = max(1, int(self.lengths[order].max()) // call_steps) if pack else 1
            part = self[order[plan.rank :: plan.ranks]]
            packing = Packing(part.lengths, rows)
            size = -(-packing.steps // stretches)
            size += -size % getattr(layer, "window", 1)  # a call's end would cut a window short
            for index in range(max(0, skip - number), stretches):
                start, stop = min(index * size, packing.steps), min((index + 1) * size, packing.steps)
                arguments = part.packed(packing, layer, start, stop) if pack else part.batch()
                done = (seen + len(order) * (index + 1) / stretches) / total
                yield Call(arguments, len(arguments["inputs"]), done, continues=index + 1 < stretches)
            seen += len(order)
            number += stretches

    @torch.no_grad()
    def predict(self, net: Any) -> Tensor:
        """Each sequence's pooled outputs, [N, K], on the CPU. An Ensemble's lead with M."""
        order, pooled, start = np.argsort(-self.lengths, kind="stable"), [], 0
        while start < len(self):
            fitting = Plan(1, 1).steps_per_call(self.lengths[order[start]], self.steps)
            part = self[order[start : start + np.clip(fitting, 16, MOST_ROWS_TO_PREDICT)]]
            pooled.append(part.answers(net).cpu())
            start += len(part)
        return torch.cat(pooled, dim=-2)[..., np.argsort(order), :]

    def answers(self, net: Any) -> Tensor:
        """`predict`, for one batch."""
        layer, lengths = first_layer(net), self._ragged_lengths()
        call_steps = Plan(1, 1).steps_per_call(len(self), self.steps)
        if isinstance(layer, ck.OnlineRNN) and self.lengths.max() > 2 * call_steps:
            return self._answers_in_stretches(net, call_steps)
        if isinstance(net, ck.OnlineRNN):
            return net.predict(self.padded(), lengths=lengths)
        return layer.pool(net(self.padded(), lengths=lengths)[0], lengths)

    def _answers_in_stretches(self, net: Any, call_steps: int) -> Tensor:
        layer, lengths, state = first_layer(net), self.lengths[:, None], None
        which, sums, mass = np.arange(len(self))[:, None], torch.zeros(()), torch.zeros(())
        for start in range(0, lengths.max(), call_steps):
            t = np.arange(start, min(start + call_steps, lengths.max()))
            outputs, state = net(self._inputs(self.starts[:, None] + np.minimum(t, lengths - 1)), state)
            # As in the layer's `pool`: scores are averaged, and values are those of the last step.
            weights = step_weights(layer, self.lengths, which, t) if layer.design.loss.scores else t == lengths - 1
            factors = torch.from_numpy((weights * (t < lengths)).T[..., None])
            sums = sums + (outputs.cpu().double() * factors).sum(-3)
            mass = mass + factors.sum(0)
        return (sums / mass).to(outputs.dtype)

    def score(self, net: Any) -> Any:
        outputs = self.predict(net).double().numpy()
        if self.metric == "accuracy":
            return (outputs.argmax(-1) == self.targets).mean(-1).tolist()
        return ((outputs - self.targets) ** 2).mean((-2, -1)).tolist()

    def _ragged_lengths(self) -> np.ndarray | None:
        return self.lengths if np.ptp(self.lengths) else None

    def _inputs(self, index: np.ndarray) -> Tensor:
        inputs = gather(self.steps, index)
        return self.prepare(inputs) if self.prepare else inputs


def shuffled(count: int, total: int, size: int, seed: int) -> Iterator[np.ndarray]:
    """`total` indices below `count`, `size` at a time: one permutation after another, so a call may span epochs."""
    rng, waiting = np.random.default_rng(seed), np.empty(0, int)
    for start in range(0, total, size):
        if len(waiting) < size:
            epochs = np.tile(np.arange(count), (-(-size // count), 1))
            waiting = np.append(waiting, rng.permuted(epochs, axis=1))
        yield waiting[: min(size, total - start)]
        waiting = waiting[size:]
