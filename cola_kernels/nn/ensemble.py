"""Many small nets in one launch."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from cola_kernels import checkpoint
from cola_kernels.nn import calls
from cola_kernels.nn.arguments import Data, read_lr
from cola_kernels.nn.base import Result, public
from cola_kernels.nn.egru import EGRU
from cola_kernels.nn.online_rnn import OnlineRNN
from cola_kernels.ops.online.call import Request
from cola_kernels.spec.checks import check_rate


@checkpoint.register
@public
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
            _check_match(index, net, nets[0])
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
        first, M = self._first(), len(self)
        first.check_averaged()
        rate, schedule = read_lr(lr)
        if lr_scale is None:
            models = [net.model_for_learning(rate) for net in self]
        else:
            scales = torch.as_tensor(lr_scale, dtype=torch.float64)
            if scales.shape != (M,):
                raise ValueError(f"lr_scale has shape {list(scales.shape)}, expected [{M}]: one factor per member")
            models = [
                net.model_for_learning(check_rate("lr_scale", scale) * (net.lr if rate is None else rate))
                for net, scale in zip(self, scales.tolist(), strict=True)
            ]
        batch = first.read_batch(
            inputs,
            state,
            lengths=lengths,
            resets=resets,
            targets=targets,
            step_weights=step_weights,
            schedule=schedule,
            members=(M,),
            shared=shared,
        )
        request = Request(first.backend, first.batch_first, True, bool(return_outputs))
        result = calls.learn(first.design, models, batch, request)
        first.look_at(batch)
        return result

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
        first = self._first()
        batch = first.read_batch(inputs, state, lengths=lengths, resets=resets, members=(len(self),), shared=shared)
        request = Request(first.backend, first.batch_first, True)
        results = calls.infer(first.design, [net.model() for net in self], batch, request)
        return calls.as_given(results.outputs, first.batch_first), results.state

    def config(self) -> dict[str, Any]:
        return {"members": [net.config() for net in self], "egru": all(isinstance(net, EGRU) for net in self)}

    @classmethod
    def from_config(cls, members: list[dict[str, Any]], egru: bool = False) -> Self:
        return cls((EGRU.from_config if egru else OnlineRNN)(**config) for config in members)

    def _first(self) -> OnlineRNN:
        """The member whose `batch_first` and `backend` the call uses. They may have been changed since the start."""
        first = self[0]
        for index, net in enumerate(self):
            if net.form != first.form or net.backend != first.backend:
                _check_match(index, net, first)
        return first


def _check_match(index: int, net: OnlineRNN, first: OnlineRNN) -> None:
    names = ["cell", "input_size", "hidden_size", "output_size", "num_layers", "tokens", "loss", "sequence_loss"]
    names += ["rule", "window", "update", "batch_first", "backend"]
    pairs = {name: (getattr(net, name), getattr(first, name)) for name in names}
    pairs |= {name: (getattr(net.norms, name), getattr(first.norms, name)) for name in ("dtype", "device")}
    for name, (own, expected) in pairs.items():
        if own != expected:
            raise ValueError(f"member {index} has {name}={own!r}, expected member 0's {expected!r}")
