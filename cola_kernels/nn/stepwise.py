"""The layers whose products are torch's and whose time loop is in Python: what they offer, and how a call ends."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from cola_kernels.cells import Tanh
from cola_kernels.nn import calls, pooling
from cola_kernels.nn.arguments import Data, Form, read_lr
from cola_kernels.nn.base import OnlineModule, Result, defaults_for, not_a_parameter
from cola_kernels.nn.cell_state import Cell
from cola_kernels.nn.time_loop import Call, Loop, within
from cola_kernels.ops.backends import BACKENDS
from cola_kernels.ops.online.faults import diverged
from cola_kernels.reference import Settings
from cola_kernels.spec.checks import check_rate, check_size, one_of
from cola_kernels.spec.design import GAIN, Design, Layer
from cola_kernels.spec.losses import LOSSES


def frozen(values: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(values, requires_grad=False)


class StepwiseModule(OnlineModule):
    """A cell and a linear readout with OnlineRNN's `learn` and `forward`. A subclass adds `weight`."""

    weight_names: ClassVar[tuple[str, ...]] = ("weight", "readout")
    rows_per_unit: ClassVar[int] = 1  # of the weights, each with a step size of its own

    stats: Tensor  # [GAIN, H]
    norms: Tensor  # see step_size.UnitSteps
    readout_norms: Tensor  # the averages of 1, |e / w|^2 and |[r 1]|^2

    def __init__(
        self,
        defaults: Settings,
        sizes: dict[str, int],
        loss: str,
        update: str,
        gain: float | None,
        batch_first: bool,
        backend: str,
        **settings: float | None,
    ) -> None:
        """`sizes` holds the input, hidden and output size, under the names that the subclass gives them."""
        if unknown := settings.keys() - set(Settings._fields):
            raise TypeError(f"{type(self).__name__} got an unexpected argument {unknown.pop()!r}")
        super().__init__()
        self.use_settings(defaults_for(update, defaults), settings)
        self.sizes = {name: check_size(name, size) for name, size in sizes.items()}
        D, H, K = self.sizes.values()
        one_of("loss", loss, ("cross_entropy", "mse"))
        self.design = Design((Layer(Tanh(), D, H),), K, LOSSES[loss], one_of("update", update, ("normalized", "sgd")))
        self.gain = 1.0 if gain is None else check_rate("gain", gain)
        self.batch_first, self.backend = bool(batch_first), one_of("backend", backend, BACKENDS)
        self.readout = frozen(torch.nn.functional.pad(torch.randn(K, H, dtype=torch.float32) * H**-0.5, (0, 1)))
        self.register_buffer("stats", torch.zeros(len(GAIN), H))
        self.register_buffer("norms", torch.zeros(2 + self.rows_per_unit * H))
        self.register_buffer("readout_norms", torch.zeros(3))

    def _call(self, inputs: Data, state: Tensor | None, *arguments: Any) -> Call:
        """Checks a call's arguments, given as to `make_batch`."""
        raise NotImplementedError

    def _state_shape(self, call: Call) -> tuple[int, ...]:
        raise NotImplementedError

    def _cell(self, call: Call, input_grad: bool) -> Cell:
        raise NotImplementedError

    def _form(self, features: tuple[int, ...], state: tuple[int, ...]) -> Form:
        return Form(features, (self.output_size,) if self.loss == "mse" else (), state, self.batch_first)

    def learn(
        self,
        inputs: Data,
        targets: Data,
        state: Tensor | None = None,
        *,
        lr: float | Data | None = None,
        lengths: Data | None = None,
        resets: Data | None = None,
        step_weights: Data | None = None,
        return_outputs: bool = True,
    ) -> Result:
        """Runs all T steps, each with its update. A call that raises changes nothing."""
        self.check_averaged()
        if targets is None:
            raise TypeError("targets is None; to run without learning, call the layer itself")
        learn = torch.compiler.disable(self._learn) if torch.compiler.is_compiling() else self._learn
        return learn(lr, return_outputs, inputs, state, lengths, resets, targets, step_weights)

    def _learn(self, lr: float | Data | None, return_outputs: bool, *arguments: Any) -> Result:
        rate, schedule = read_lr(lr)
        settings = self.settings if rate is None else self.settings._replace(lr=rate)
        call = self._call(*arguments, schedule)
        for name in self.weight_names:
            if name not in self._parameters:
                raise not_a_parameter(name)
        wanted = call.inputs.requires_grad and torch.is_grad_enabled()
        input_grad = self.stats.new_zeros(call.inputs.shape) if wanted else None

        modules = list(self.modules())
        weights = [tensor.detach() for part in modules for tensor in part._parameters.values() if tensor is not None]
        tensors = weights + [tensor for part in modules for tensor in part._buffers.values() if tensor is not None]
        before = [tensor.clone() for tensor in tensors]
        try:
            loop = Loop(self, call, settings, input_grad)
            outputs, state = loop.run(partial(self._cell, call, wanted), self._state_shape(call), return_outputs)
            loss = self.stats.new_tensor(loop.loss / (loop.weight or 1))
            averages = torch.cat([loss[None], self.norms, self.readout_norms])
            if not (all(map(within, weights)) and within(averages, torch.finfo(loss.dtype).max)):
                raise diverged([])
        except BaseException:
            for tensor, values in zip(tensors, before, strict=True):
                tensor.copy_(values)
            raise
        if input_grad is not None:
            loss = calls.LossOfInputs.apply(call.inputs, loss, input_grad.div_(loop.weight or 1))
        return Result(outputs, loss, state)

    def forward(
        self, inputs: Data, state: Tensor | None = None, *, lengths: Data | None = None, resets: Data | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the new state, without learning."""
        infer = torch.compiler.disable(self._infer) if torch.compiler.is_compiling() else self._infer
        return infer(inputs, state, lengths, resets)

    def _infer(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        call = self._call(*arguments)
        return Loop(self, call, self.settings).run(partial(self._cell, call, False), self._state_shape(call), True)

    def pool(self, outputs: Tensor, lengths: Data | None = None) -> Tensor:
        """Each sequence's answer, [B, K]: the mean of its class scores, or its last values."""
        outputs = calls.as_given(outputs, self.batch_first)
        return pooling.pool(outputs, lengths, ramp=False, classes=self.loss == "cross_entropy")

    @property
    def output_size(self) -> int:
        return self.design.output_size

    @property
    def loss(self) -> str:
        return self.design.loss.name

    @property
    def update(self) -> str:
        return self.design.update

    @property
    def alpha(self) -> Tensor:
        """How much of each unit's teaching signal persists from step to step: [H]."""
        return self.stats[GAIN.index("alpha")]

    @property
    def mu(self) -> Tensor:
        """Each unit's loop gain: [H]."""
        return self.stats[GAIN.index("mu")]

    def config(self) -> dict[str, Any]:
        """The constructor's arguments for a net like this one."""
        options = {name: getattr(self, name) for name in ("loss", "update", "gain", "batch_first")}
        return self.sizes | self.settings._asdict() | options

    def extra_repr(self) -> str:
        names = ("loss", "update", "lr", "mu_max", "batch_first")
        return ", ".join([*map(str, self.sizes.values()), *(f"{name}={getattr(self, name)!r}" for name in names)])
