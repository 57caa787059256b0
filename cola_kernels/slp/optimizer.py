"""SLP on the steps of any torch optimiser."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from cola_kernels.cpu.slp import Rule
from cola_kernels.slp import matrices
from cola_kernels.slp.operators import propagate
from cola_kernels.slp.rule import FORMS, check_range, check_strengths, preset, radii
from cola_kernels.spec.checks import one_of


class Handle:
    """SLP stays on until `remove()`, or the end of a `with` block."""

    def __init__(self, optimizer: Optimizer, rule: Rule, fraction: float, params: set[Tensor] | None) -> None:
        self._rule, self._fraction, self._params = rule, fraction, params
        self._before: dict[Tensor, Tensor] = {}
        self._hooks = optimizer.register_step_pre_hook(self._remember), optimizer.register_step_post_hook(self._spread)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _remember(self, optimizer: Optimizer, *call: Any) -> None:
        chosen = (p for p in _weights(optimizer) if p.requires_grad and (self._params is None or p in self._params))
        self._before = {p: p.detach().clone() for p in chosen}

    @torch.no_grad()
    def _spread(self, optimizer: Optimizer, *call: Any) -> None:
        while self._before:
            weight, before = self._before.popitem()
            rule = self._rule._replace(radii=radii(weight.shape[::-1], self._fraction)).transposed()
            step = weight - before
            step = matrices.like(step, propagate(rule, matrices.to_numpy(step), name="the optimiser's step"))
            torch.add(before, step, out=weight)


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.ndim == 2]


def attach(
    optimizer: Optimizer,
    strengths: Sequence[float] = preset(),
    *,
    fraction: float = 0.2,
    params: Iterable[Tensor] | None = None,
    form: str = "share",
) -> Handle:
    """From now on, the step that `optimizer` takes on each 2-D parameter goes through SLP.

    The parameters are read as [post, pre], the layout of `nn.Linear` and `nn.RNN`. The optimiser's state is untouched.

    Args:
        strengths: (pre-LTP, pre-LTD, post-LTP, post-LTD).
        fraction: how much of an axon and of a dendrite a change reaches.
        params: limits SLP to the 2-D parameters among these.
        form: "share" or "copy" for `spread`, or "gain".
    """
    one_of("form", form, FORMS)
    rule, fraction = Rule(form, check_strengths(strengths)), check_range("fraction", fraction)
    weights, chosen = set(_weights(optimizer)), None
    if params is not None:
        chosen = {p for p in ([params] if isinstance(params, Tensor) else params) if p.ndim == 2}
        if not chosen <= weights:
            raise ValueError(
                f"params has {len(chosen - weights)} weights that the optimiser does not train, expected 0"
            )
    if not (weights if chosen is None else chosen):
        raise ValueError("found no 2-D parameter for SLP to act on, expected weights [post, pre] such as nn.Linear's")
    return Handle(optimizer, rule, fraction, chosen)
