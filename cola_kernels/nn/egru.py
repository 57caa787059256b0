"""The event-based GRU (Subramoney et al., 2023). `reference.egru` has the equations."""

from typing import Any

import torch
from torch import Tensor

from cola_kernels import checkpoint
from cola_kernels.job import STATE
from cola_kernels.nn.arguments import Data, check_state, make_batch
from cola_kernels.nn.base import master_dtype
from cola_kernels.nn.cell_state import Cell
from cola_kernels.nn.step_size import Pace, Scored, UnitSteps
from cola_kernels.nn.stepwise import StepwiseModule, frozen
from cola_kernels.nn.time_loop import Call
from cola_kernels.reference import Settings
from cola_kernels.reference.egru import MAX_SLOPE, SURROGATE_HEIGHT

ROWS = (*STATE[:6], "c")
DEFAULTS = Settings(lr=0.05, readout_lr_ratio=3.0, readout_decay=0.9, mu_max=0.9 / MAX_SLOPE)


@checkpoint.register
class EGRU(StepwiseModule):
    """A GRU whose units speak only above a threshold, with a linear readout. It learns by COLA at every time step.

    The arguments, `learn` and `forward` are OnlineRNN's; docs/cells.md has the differences.
    """

    max_slope = MAX_SLOPE
    rows_per_unit = 3

    threshold: Tensor  # [H]; not trained

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        output_size: int,
        *,
        loss: str = "cross_entropy",
        update: str = "normalized",
        gain: float | None = None,
        batch_first: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: float | None,
    ) -> None:
        sizes = {"input_size": input_size, "hidden_size": hidden_size, "output_size": output_size}
        # The trace gathers evidence for a class, but would blur values that change from step to step.
        defaults = DEFAULTS._replace(readout_decay=0.0) if loss == "mse" else DEFAULTS
        super().__init__(defaults, sizes, loss, update, gain, batch_first, backend, **settings)
        self.input_size, self.hidden_size = D, H = self.design.input_size, self.design.hidden_size
        # [V W b] transposed, with the gates z, f and n side by side.
        weight = torch.randn(H + D + 1, 3 * H, dtype=torch.float32)
        weight[:H] *= self.gain * H**-0.5
        weight[H:] *= D**-0.5
        weight[-1] = 0
        self.weight = frozen(weight)
        self.register_buffer("threshold", torch.empty(H, dtype=torch.float32).uniform_(0.1, 0.5))
        self.to(device=device, dtype=master_dtype(dtype))

    def initial_state(self, batch_size: int) -> Tensor:
        """The state that `state=None` stands for: zeros."""
        return self.stats.new_zeros(len(ROWS), batch_size, self.hidden_size)

    def state_parts(self, state: Tensor) -> dict[str, Tensor]:
        """Views of a state by name, each [B, H]: "h" is the output, and "c" what a unit holds back."""
        state = check_state(state, (len(ROWS), state.shape[-2], self.hidden_size), self.stats)
        return dict(zip(ROWS, state, strict=True))

    def _call(self, inputs: Data, state: Tensor | None, *arguments: Any) -> Call:
        form = self._form((self.input_size,), (len(ROWS), self.hidden_size))
        return Call(make_batch(form, self.stats, inputs, state, *arguments))

    def _state_shape(self, call: Call) -> tuple[int, ...]:
        return len(ROWS), call.inputs.shape[1], self.hidden_size

    def _cell(self, call: Call, input_grad: bool) -> Cell:
        return _EGRUCell(self, self._state_shape(call))


class _EGRUCell(Cell):
    def __init__(self, net: EGRU, state_shape: tuple[int, ...]) -> None:
        super().__init__(net, state_shape)
        (_, B, H), D, new = state_shape, net.input_size, net.stats.new_ones
        self.threshold, self.steps = net.threshold, UnitSteps(net.norms)
        self.V, self.W = net.weight.detach().split([H, D + 1])
        self.x1, self.k = new(B, D + 1), new(B, H)
        self.x = self.x1[:, :-1]
        self.gates, self.recurrent, self.d = new(3, B, 3 * H)
        self.z, self.f, self.n_in = self.gates.chunk(3, 1)
        self.zf, self.recurrent_zf, self.m = self.gates[:, :-H], self.recurrent[:, :-H], self.recurrent[:, -H:]
        self.dz, self.df, self.dn = self.d.chunk(3, 1)

    def forward(self, x: Tensor, live: Tensor | None, scored: bool) -> Tensor:
        now, before = self.now, self.before
        if self.blank_before:
            before.whole.zero_()
        self.x.copy_(x)
        torch.mm(self.x1, self.W, out=self.gates)
        torch.mm(before.h, self.V, out=self.recurrent)
        self.zf.add_(self.recurrent_zf).sigmoid_()
        n = torch.addcmul(self.n_in, self.f, self.m)
        self.n = self.tanh_of_half_(n.add_(n))
        self.v = torch.lerp(self.n, before.rest[0], self.z)
        torch.gt(self.v, self.threshold, out=self.k)
        torch.addcmul(self.v, self.k, self.threshold, value=-1, out=now.rest[0])
        return torch.mul(self.k, self.v, out=now.h)

    def update(self, g: Tensor, rows: Scored, pace: Pace, input_grad: Tensor | None) -> None:
        now, y_prev, v, n, f = self.now, self.before.h, self.v, self.n, self.f
        triangle = torch.sub(self.one, (v - self.threshold).abs_()).relu_()
        torch.addcmul(self.k, v, triangle, value=SURROGATE_HEIGHT, out=now.slope)
        torch.mul(now.slope, g, out=now.s)
        self.teach(rows.mask)

        q = torch.addcmul(now.delta, now.delta, self.z, value=-1)  # delta (1 - z)
        torch.mul(q, v.sub_(n), out=self.dz)  # v - n = z (c' - n)
        torch.addcmul(q, q * n, n, value=-1, out=self.dn)
        through_f = (self.dn * self.m).mul_(f)
        torch.addcmul(through_f, through_f, f, value=-1, out=self.df)
        if input_grad is not None:
            torch.mm(self.d, self.W[:-1].T, out=input_grad)

        step, per_row = self.steps(pace, rows, self.d, rows.power(y_prev) + rows.power(self.x1))
        self.W.addmm_(self.x1.T, self.d.mul_(per_row), beta=pace.shrink, alpha=-step)
        self.dn.mul_(f)
        self.V.addmm_(y_prev.T, self.d, beta=pace.shrink, alpha=-step)

    def finish(self, input_grad: Tensor | None) -> None:
        self.steps.averages.write_back()
