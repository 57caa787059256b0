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

    def answers(self, layer: Any, outputs: Tensor) -> Tensor:
        """From the layer's outputs for `padded()`."""
        return layer.pool(outputs, self._ragged_lengths())

    def packed(self, rows: int, layer: Any) -> dict[str, Any]:
        """Arguments for one `learn` call that runs the sequences end to end, in order, cut into rows of like length."""
        begins = self.lengths.cumsum() - self.lengths
        row = (2 * begins + self.lengths) * rows // (2 * self.lengths.sum())  # where each one's middle falls
        row_lengths = np.bincount(row, self.lengths, rows).astype(int)
        shape = rows, row_lengths.max()
        # A row's last sequence also covers the row's padding, which `lengths` then hides.
        spans, last = self.lengths.copy(), np.flatnonzero(np.diff(row, append=rows))
        spans[last] += shape[1] - row_lengths[row[last]]
        shape, row_lengths = (len(last), shape[1]), row_lengths[row[last]]

        def per_step(values: np.ndarray) -> np.ndarray:
            return values.repeat(spans, axis=0).reshape(*shape, *values.shape[1:])

        t = np.arange(shape[0] * shape[1]).reshape(shape) - per_step(spans.cumsum() - spans)
        arguments = {
            "inputs": self._inputs(np.minimum(per_step(self.starts) + t, len(self.steps) - 1)),
            "targets": per_step(self.targets).swapaxes(0, 1),
            "resets": (t == 0).T,
            "lengths": None if row_lengths.min() == shape[1] else row_lengths,
        }
        lengths, which = np.unique(self.lengths, return_inverse=True)
        weights = layer.sequence_weights(int(lengths[-1]), torch.from_numpy(lengths)).numpy().T
        arguments["step_weights"] = weights[per_step(which), np.minimum(t, lengths[-1] - 1)].T
        return arguments

    def calls(self, layer: Any, plan: Plan, skip: int) -> Iterator[Call]:
        """An OnlineRNN gets many batches of short sequences in one call, and other layers one batch."""
        rows = min(plan.batch_size, -(-len(self) // plan.ranks))
        batches = max(1, round(plan.steps_per_call(rows, self.steps) / self.lengths.mean()))
        long_and_even = self._ragged_lengths() is None and self.lengths[0] >= LEAST_UNPACKED_STEPS
        pack = isinstance(layer, ck.OnlineRNN) and self.one_target and not long_and_even
        batches = batches if pack else 1
        total = plan.ranks * max(1, round(plan.epochs * len(self) / plan.ranks))
        seen = 0
        for number, order in enumerate(shuffled(len(self), total, batches * rows * plan.ranks, plan.seed)):
            seen += len(order)
            if number < skip:
                continue
            part = self[order[plan.rank :: plan.ranks]]
            arguments = part.packed(rows, layer) if pack else part.batch()
            yield Call(arguments, len(arguments["inputs"]), seen / total)

    def predict(self, net: Any) -> Tensor:
        """Each sequence's pooled outputs, [N, K], on the CPU. An Ensemble's lead with M."""
        order, pooled, start = np.argsort(-self.lengths, kind="stable"), [], 0
        while start < len(self):
            fitting = Plan(1, 1).steps_per_call(self.lengths[order[start]], self.steps)
            part = self[order[start : start + np.clip(fitting, 16, MOST_ROWS_TO_PREDICT)]]
            with torch.no_grad():
                outputs, _ = net(part.padded(), lengths=part._ragged_lengths())
            pooled.append(part.answers(first_layer(net), outputs).cpu())
            start += len(part)
        return torch.cat(pooled, dim=-2)[..., np.argsort(order), :]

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
