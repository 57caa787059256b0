"""Many small nets in one launch."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from cola_kernels import checkpoint
from cola_kernels.nn import calls
from cola_kernels.nn.arguments import Data, check_rate, make_batch, read_lr
from cola_kernels.nn.base import Result
from cola_kernels.nn.online_rnn import OnlineRNN
from cola_kernels.ops.online import Request


@checkpoint.register
class Ensemble(torch.nn.Module):
    """M nets that differ only in their weights and numeric settings: a sweep, or one model per sensor.

    `ensemble[i]` is the net that was passed in, and it learns when the ensemble does. Results and states lead with
    M. With `shared=False`, so does every other argument.
    """

    def __init__(self, nets: Iterable[OnlineRNN]) -> None:
        super().__init__()
        nets = list(nets)
        if not nets:
            raise ValueError("an Ensemble needs at least one net")
        for index, net in enumerate(nets):
            if not isinstance(net, OnlineRNN):
                raise TypeError(f"member {index} is a {type(net).__name__}, expected an OnlineRNN")
            first, own = _must_match(nets[0]), _must_match(net)
            for name in first:
                if own[name] != first[name]:
                    raise ValueError(f"member {index} has {name}={own[name]!r}, expected member 0's {first[name]!r}")
        if len(set(nets)) < len(nets):
            raise ValueError("the same net is in the Ensemble twice; use copy.deepcopy for a second member")
        self.nets = torch.nn.ModuleList(nets)

    def __len__(self) -> int:
        return len(self.nets)

    def __iter__(self) -> Iterator[OnlineRNN]:
        return iter(self.nets)  # type: ignore[arg-type]

    def __getitem__(self, index: int) -> OnlineRNN:
        return self.nets[index]  # type: ignore[return-value]

    def learn(
        self,
        inputs: Data,
        targets: Data,
        state: Tensor | None = None,
        *,
        shared: bool = True,
        lr_scale: Data | None = None,
        lr: float | Data | None = None,
        lengths: Data | None = None,
        resets: Data | None = None,
        step_weights: Data | None = None,
        return_outputs: bool = True,
    ) -> Result:
        """As OnlineRNN.learn. `lr_scale`, [M], multiplies each member's rate. If one member fails, none changes."""
        first, M = self[0], len(self)
        first.check_averaged()
        rate, schedule = read_lr(lr)
        if lr_scale is None:
            models = [net.model(rate) for net in self]
        else:
            scales = torch.as_tensor(lr_scale, dtype=torch.float64)
            if scales.shape != (M,):
                raise ValueError(f"lr_scale has shape {list(scales.shape)}, expected [{M}]: one factor per member")
            models = [
                net.model(check_rate("lr_scale", scale) * (net.lr if rate is None else rate))
                for net, scale in zip(self, scales.tolist(), strict=True)
            ]
        batch = make_batch(
            first.form, first.stats, inputs, state, lengths, resets, targets, step_weights, schedule, (M,), shared
        )
        request = Request(first.backend, first.batch_first, True, bool(return_outputs))
        return calls.learn(first.design, models, batch, request)

    def forward(
        self,
        inputs: Data,
        state: Tensor | None = None,
        *,
        shared: bool = True,
        lengths: Data | None = None,
        resets: Data | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Every member's outputs and new state, without learning."""
        first = self[0]
        batch = make_batch(first.form, first.stats, inputs, state, lengths, resets, members=(len(self),), shared=shared)
        request = Request(first.backend, first.batch_first, True)
        results = calls.infer(first.design, [net.model() for net in self], batch, request)
        return calls.as_given(results.outputs, first.batch_first), results.state

    def config(self) -> dict[str, Any]:
        return {"members": [net.config() for net in self]}

    @classmethod
    def from_config(cls, members: list[dict[str, Any]]) -> Self:
        return cls(OnlineRNN(**config) for config in members)


def _must_match(net: OnlineRNN) -> dict[str, Any]:
    rest = {
        "batch_first": net.batch_first,
        "backend": net.backend,
        "dtype": net.stats.dtype,
        "device": net.stats.device,
    }
    return net.design._asdict() | rest
