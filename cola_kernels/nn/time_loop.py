"""The time loop, readout and loss of the layers that take their steps in torch.

A row that is past its length keeps running, on zeros and unscored; its state was set aside when it ended. The
arguments are read a span of steps at a time, so that memory does not depend on T.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from cola_kernels.nn.calls import as_given
from cola_kernels.nn.cell_state import Cell
from cola_kernels.nn.step_size import Averages, Pace, Scored, checked, readout_step
from cola_kernels.ops.online.faults import check_values
from cola_kernels.reference import Settings
from cola_kernels.spec.design import Design
from cola_kernels.spec.losses import LIMIT, NO_CLASS
from cola_kernels.spec.online import Batch

SPAN_STEPS, SPAN_ELEMENTS = 128, 2**19
# Errors and traces below this are set to 0. Their squares would be denormal, and denormals are slow.
NEGLIGIBLE = 1e-17


class Call(NamedTuple):
    """A call's checked arguments."""

    batch: Batch  # with `images`, its inputs are only a placeholder [T, B, 0]
    images: Tensor | None = None  # frames [T, B, C, Y, X] or stills [B, C, Y, X]

    @property
    def inputs(self) -> Tensor:
        return self.batch.inputs if self.images is None else self.images

    @property
    def still(self) -> bool:
        return self.inputs.dim() == 4


class Targets:
    """The loss over a span of steps."""

    def __init__(self, part: Batch, live: Tensor | None, design: Design, like: Tensor) -> None:
        assert part.targets is not None
        (T, B), K = part.inputs.shape[:2], design.output_size
        self.classes = design.loss.ids
        if self.classes:
            ids = part.targets.long().expand(T, B)[..., None]
            y = like.new_zeros(T, B, K).scatter_(2, ids.clamp(0, K - 1), 1.0)
            known = ids != NO_CLASS
        else:
            y = part.targets.to(like.dtype).expand(T, B, K)
            known = ~y.isnan()
        weights = None if part.step_weights is None else part.step_weights.to(like.dtype)[..., None]
        if live is not None:
            known = known & live[..., None]
        if weights is not None:
            known = known & (weights > 0)
        scored = known.any(2, keepdim=True)
        self.known: Tensor | None = None if known.all() else known.to(like.dtype)
        self.y = y if self.known is None else y.where(known, 0)
        self.w = scored.to(like.dtype) if weights is None else weights.where(scored, 0)
        divisors = None if weights is None else weights.where(scored, 1)
        self.rows = [
            Scored(count, None if divisors is None else divisors[t], None if count == B else scored[t, :, 0])
            for t, count in enumerate(scored.sum((1, 2)).tolist())
        ]

    def error(self, t: int, o: Tensor) -> Tensor:
        """e / w."""
        error = (o.softmax(1) if self.classes else o) - self.y[t]
        return hardshrink(error if self.known is None else error.mul_(self.known[t]), NEGLIGIBLE)

    def total(self, o: Tensor) -> tuple[float, float]:
        """The sums of w l and of w."""
        losses = o.log_softmax(2).mul_(self.y).neg_() if self.classes else (o - self.y).square_().div_(2)
        if self.known is not None:
            losses *= self.known
        return losses.mul_(self.w).sum().item(), self.w.sum().item()


class Loop:
    """One call. Afterwards, `loss` and `weight` hold the sums of w l and of w."""

    def __init__(self, net: Any, call: Call, settings: Settings, input_grad: Tensor | None = None) -> None:
        self.design, self.batch_first, self.readout = net.design, net.batch_first, net.readout.detach()
        self.call, self.settings, self.input_grad = call, settings, input_grad
        self.averages, self.output_weights = Averages(net.readout_norms), self.readout[:, :-1]
        self.loss = self.weight = 0.0

    def run(self, make_cell: Callable[[], Cell], state_shape: tuple[int, ...], keep: bool) -> tuple[Any, Tensor]:
        """Returns the outputs if `keep`, and the state."""
        batch, like = self.call.batch, self.readout
        T, B = batch.inputs.shape[:2]
        outputs = like.new_zeros(T, B, len(like)) if keep else None
        state = None
        if T and B:
            with torch.inference_mode(), torch.autocast(like.device.type, enabled=False):
                state = self._steps(make_cell, outputs)
        if state is None:
            state = like.new_zeros(state_shape) if batch.state is None else batch.state.detach().clone()
        return as_given(outputs, self.batch_first), state

    def _steps(self, make_cell: Callable[[], Cell], outputs: Tensor | None) -> Tensor | None:
        """Returns the new state, or None if no row took a step."""
        batch, like, still = self.call.batch, self.readout, self.call.still
        T, B = batch.inputs.shape[:2]
        lengths = None if batch.lengths is None else batch.lengths.long()
        ends = {T} if lengths is None else set(lengths.tolist())
        if (
            min(ends) < 0
            or max(ends) > T
            or not (batch.state is None or within(batch.state, torch.finfo(like.dtype).max))
        ):
            self._refuse()
        cell = make_cell()
        cell.unpack(batch.state)
        kappa, readout, state, shortest = self.settings.readout_decay, like.T, batch.state, min(ends)

        for start, part, x, live in self._spans(lengths, max(ends)):
            stop = start + len(x)
            targets = None if part.targets is None else Targets(part, live, self.design, like)
            o = like.new_empty(len(x), B, len(like)) if outputs is None else outputs[start:stop]
            resetting = None if part.resets is None else part.resets.any(1).tolist()
            rates = None if part.schedule is None else part.schedule.tolist()
            for t, (x_t, o_t) in enumerate(zip(x, o, strict=True)):
                step = start + t
                if resetting and resetting[t]:
                    cell.unpack(cell.pack().masked_fill_(part.resets[t, :, None], 0))  # type: ignore[index]
                cell.advance()
                scored = targets is not None and targets.rows[t].n > 0
                cell.r.lerp_(cell.forward(x_t, None if live is None or step < shortest else live[t], scored), 1 - kappa)
                torch.mm(cell.post, readout, out=o_t)
                if targets is not None and scored:
                    rows = targets.rows[t]
                    lr = self.settings.lr * (1 if rates is None else rates[t])
                    g, pace = self._learn_readout(targets.error(t, o_t), cell.post, rows, lr)
                    cell.update(g, rows, pace, None if self.input_grad is None or still else self.input_grad[step])
                if step + 1 in ends:
                    state = _set_aside(cell, state, None if lengths is None else lengths == step + 1)
            cell.r.copy_(hardshrink(cell.r, NEGLIGIBLE))
            if live is not None:
                o.masked_fill_(~live[..., None], 0)
            if targets is not None:
                loss, weight = targets.total(o)
                self.loss, self.weight = self.loss + loss, self.weight + weight

        if self.weight:
            cell.finish(self.input_grad if still else None)
            self.averages.write_back()
        return state if max(ends) else None

    def _learn_readout(self, error: Tensor, post: Tensor, rows: Scored, lr: float) -> tuple[Tensor, Pace]:
        """Returns the gradient by the cell's output, through the readout as it was before this update."""
        settings, normalized = self.settings, self.design.update == "normalized"
        rate, step = readout_step(self.averages, lr, error, post, rows) if normalized else (lr, lr / rows.n)
        e = error if rows.weights is None else error * rows.weights
        g = e @ self.output_weights
        pace = Pace(rate, checked(1 - settings.weight_decay * rate), normalized)
        if pace.shrink != 1:
            self.output_weights.mul_(pace.shrink)
        self.readout.addmm_(e.T, post, alpha=-checked(settings.readout_lr_ratio * step))
        return g.mul_(1 - settings.readout_decay) if settings.readout_decay else g, pace

    def _spans(self, lengths: Tensor | None, steps: int) -> Iterator[tuple[int, Batch, Tensor, Tensor | None]]:
        """Each span's first step, its checked arguments, its inputs in the layer's type, and its live rows."""
        batch, inputs, still, like = self.call.batch, self.call.inputs, self.call.still, self.readout
        per_step = batch.inputs.shape[1] * len(like) + (0 if still else inputs[0].numel())
        span = max(1, min(SPAN_STEPS, SPAN_ELEMENTS // per_step))
        for start in range(0, steps, span):
            cut = slice(start, min(start + span, steps))
            count, live = cut.stop - start, None
            x = (inputs if still else inputs[cut]).to(like.dtype)
            if lengths is not None:
                live = torch.arange(start, cut.stop, device=like.device)[:, None] < lengths
                x = x if still else x.where(live.view(live.shape + (1,) * (x.dim() - 2)), 0)
            part = Batch(
                batch.inputs[cut, :, :0],
                None,
                None if lengths is None else (lengths - start).clamp(0, count),
                _cut(batch.resets, cut),
                batch.targets if batch.per_sequence else _cut(batch.targets, cut),
                _cut(batch.step_weights, cut),
                _cut(batch.schedule, cut),
                batch.per_sequence,
            )
            if not (within(x) and self._accepts(part)):
                self._refuse()
            yield start, part, x.expand(count, *x.shape) if still else x, live

    def _accepts(self, part: Batch) -> bool:
        """Whether all but the inputs are in range. The usual arguments need only their extremes looked at."""
        top = LIMIT if not self.design.loss.ids else self.design.output_size - 1
        ranges = (
            (part.targets, -LIMIT if top == LIMIT else 0, top),
            (part.step_weights, 0, LIMIT),
            (part.schedule, 0, 1),
        )
        if all(values is None or within(values, high, low) for values, low, high in ranges):
            return True
        try:
            check_values(part, self.design, self.batch_first)
        except ValueError:
            return False
        return True

    def _refuse(self) -> None:
        """Looks through the whole call, so that the error names a position in the caller's own arguments."""
        check_values(self.call.batch, self.design, self.batch_first, self.call.images)


def _set_aside(cell: Cell, state: Tensor | None, ending: Tensor | None) -> Tensor:
    """The cell's state in the rows that are `ending`, and `state` in the others. None stands for all rows."""
    packed = cell.pack()
    with torch.inference_mode(False), torch.no_grad():
        return packed if ending is None else packed.where(ending[:, None], 0 if state is None else state)


def _cut(tensor: Tensor | None, cut: slice) -> Tensor | None:
    return None if tensor is None else tensor[cut]


def within(values: Tensor, high: float = LIMIT, low: float | None = None) -> bool:
    """Whether all values are numbers from `low`, by default -high, to `high`. Takes one pass."""
    least, most = values.aminmax()
    return (-high if low is None else low) <= least.item() and most.item() <= high
