"""The one implementation of RNN, GRU, LSTM and Recurrent."""

import json
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cola_kernels import cells, migrations
from cola_kernels.nn.base import Setting, keep_precision, master_dtype
from cola_kernels.nn.blueprint import MAX_LAYERS
from cola_kernels.nn.traces import Traces
from cola_kernels.ops.backends import BACKENDS
from cola_kernels.ops.scan import autograd
from cola_kernels.ops.scan.call import Options
from cola_kernels.ops.scan.checks import check_like
from cola_kernels.spec import design
from cola_kernels.spec.checks import check_memory, check_size, one_of
from cola_kernels.spec.design import GAIN
from cola_kernels.spec.scan import Layer, Weights
from cola_kernels.spec.settings import Settings
from cola_kernels.torch_private import in_autocast

State = Tensor | tuple[Tensor, ...]
COLA_SETTINGS = ("mu_max", "rho_alpha", "rho_mu", "alpha_max")
_FIXED = ("input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size", "mode", "cell")
_ONLINE_SETTINGS = frozenset(Settings._fields) - set(COLA_SETTINGS)


class ScanLayer(torch.nn.Module):
    """A stack of one cell under autograd. A subclass makes the weights, then calls `finish`.

    Its state is h alone, or a tuple of h and the cell's private planes, each [layers * directions, B, size].
    """

    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    batch_first: bool
    dropout: float
    cell: cells.Cell
    rule: str
    backend: str
    stats: Tensor  # [layers * directions, GAIN, H], in a layer whose cell has COLA
    _units: int
    _state_sizes: tuple[int, ...]
    _cell_key: str

    # Under autocast the state has the outputs' narrow type, as torch's has. Otherwise it stays in fp32.
    narrows_state: ClassVar[bool] = True
    # Under autocast on the CPU the results are at least as wide as the first state, as nn.GRU's are.
    promotes_on_cpu: ClassVar[bool] = False

    mu_max = Setting()
    rho_alpha = Setting()
    rho_mu = Setting()
    alpha_max = Setting()

    def direction_weights(self) -> list[Weights]:
        """Those of each layer's directions, in the order of the state."""
        raise NotImplementedError

    def finish(self, cell: cells.Cell, rule: str, backend: str, settings: dict[str, float | None]) -> None:
        self.use_cell(cell)
        self.settings = Settings(mu_max=Settings().mu_max / cell.max_slope)
        self.rule = rule
        self.backend = backend
        for name, value in settings.items():
            if value is not None:
                setattr(self, name, value)
        if self.has_cola:
            self.register_buffer("stats", self.fresh_stats(next(self.parameters())))

    def use_cell(self, cell: cells.Cell) -> None:
        units = self.hidden_size // cell.outputs
        sizes = self.hidden_size, *[units] * len(cell.state)
        vars(self).update(cell=cell, _cell_key=json.dumps(cell.config()), _units=units, _state_sizes=sizes)

    def forward(
        self, input: Tensor | PackedSequence, hx: State | None = None, *, traces: Traces | None = None
    ) -> tuple[Any, Any]:
        """The top layer's output at each step, and each layer's last state.

        With `traces` the call is one chunk of a stream: `hx` is detached, and the traces are moved on.
        """
        if not isinstance(input, Tensor):
            return self._forward_packed(input, hx, traces)
        shape = input.shape
        if len(shape) != 3:
            state = [part.unsqueeze(1) for part in self._read(shape, (2, 3), hx, ())]
            output, state = self._run(input.unsqueeze(1), None, 1, state, traces)
            return output.squeeze(1), _as_given([part.squeeze(1) for part in state])
        if self.batch_first:
            state = self._read(shape, (3,), hx, (shape[0],))
            output, state = self._run(input.transpose(0, 1), None, shape[0], state, traces)
            return output.transpose(0, 1), _as_given(state)
        output, state = self._run(input, None, shape[1], self._read(shape, (3,), hx, (shape[1],)), traces)
        return output, _as_given(state)

    def initial_traces(self, batch_size: int) -> Traces:
        """The traces of `batch_size` sequences that have not begun."""
        return Traces(self, check_size("batch_size", batch_size, least=0))

    @property
    def has_cola(self) -> bool:
        return self.cell.under_cola == "learns"

    @property
    def max_slope(self) -> float:
        return self.cell.max_slope

    @property
    def alpha(self) -> Tensor:
        """How much of each unit's teaching signal persists from step to step: [H], or [layers * directions, H]."""
        return self.stats[:, GAIN.index("alpha")].squeeze(0)

    @property
    def mu(self) -> Tensor:
        """Each unit's loop gain: [H], or [layers * directions, H]."""
        return self.stats[:, GAIN.index("mu")].squeeze(0)

    def fresh_stats(self, weight: Tensor) -> Tensor:
        """Zeros that suit a layer with this weight."""
        count = self.num_layers * (1 + self.bidirectional)
        return weight.new_zeros(count, len(GAIN), self.hidden_size, dtype=master_dtype(weight.dtype))

    def precise_tensors(self) -> list[Tensor]:
        """Those that stay in fp32 at least when the layer is narrowed."""
        return [self.stats] if self.has_cola else []

    def _forward_packed(self, input: Any, hx: State | None, traces: Traces | None) -> tuple[PackedSequence, State]:
        if not isinstance(input, PackedSequence):
            raise TypeError(f"input is a {type(input).__name__}, expected a tensor or a PackedSequence")
        if traces is not None:
            raise ValueError("traces do not go with a PackedSequence; feed a tensor, and call traces.reset(rows)")
        data, batch_sizes, order, inverse = input
        rows = int(batch_sizes[0]) if order is None else order.shape[0]
        state = self._read(data.shape, (2,), hx, (rows,))
        if not state:
            count = self.num_layers * (1 + self.bidirectional)
            state = [data.new_zeros(count, rows, size) for size in self._state_sizes]
        elif order is not None:
            state = [part.index_select(1, order) for part in state]
        output, state = self._run(data, batch_sizes, rows, state, None)
        if inverse is not None:
            state = [part.index_select(1, inverse) for part in state]
        return PackedSequence(output, batch_sizes, order, inverse), _as_given(state)

    def _read(self, shape: torch.Size, ranks: tuple[int, ...], hx: Any, rows: tuple[int, ...]) -> list[Tensor]:
        """Checks the input's shape, and returns the state as a list. The errors have the types that torch's have."""
        if len(shape) not in ranks:
            raise ValueError(f"input has shape {list(shape)}, expected {' or '.join(map(str, ranks))} dimensions")
        if shape[-1] != self.input_size:
            raise RuntimeError(f"input has {shape[-1]} features, expected input_size = {self.input_size}")
        if hx is None:
            return []
        sizes = self._state_sizes
        state = list(hx) if len(sizes) > 1 and isinstance(hx, tuple | list) else [hx]
        if len(state) != len(sizes):
            raise TypeError(f"hx has {len(state)} parts, expected the tuple ({', '.join(('h', *self.cell.state))})")
        count = 2 * self.num_layers if self.bidirectional else self.num_layers
        for index, part in enumerate(state):
            if not isinstance(part, Tensor):
                raise TypeError(f"hx holds a {type(part).__name__} in the place of one tensor")
            if part.shape != (expected := (count, *rows, sizes[index])):
                raise RuntimeError(f"hx has shape {list(part.shape)}, expected {list(expected)} for this input")
        return state

    def _run(
        self, x: Tensor, batch_sizes: Tensor | None, rows: int, state: list[Tensor], traces: Traces | None
    ) -> tuple[Tensor, list[Tensor]]:
        """The stack, on time-major inputs."""
        weights, returned = self.direction_weights(), None
        if weights[0].w_xh.itemsize < 4 or in_autocast():
            x, state, weights, returned = self._widened(x, state, weights)
        stats = self.stats if self.rule == "cola" and not self.cell.stateless else None
        if traces is not None:
            if not isinstance(traces, Traces):
                raise TypeError(f"traces is a {type(traces).__name__}, expected what initial_traces returned")
            traces.begin_chunk(self, rows, weights[0].w_xh, continues=bool(state))
            state = [part.detach() for part in state]
        elif stats is not None and torch.is_grad_enabled() and any(part.requires_grad for part in state[1:]):
            raise ValueError(
                f'rule="cola" has no gradient by the first {" and ".join(self.cell.state)}; detach the state, '
                'pass traces=layer.initial_traces(batch_size), or use rule="bptt"'
            )

        layers, directions = self.num_layers, 2 if self.bidirectional else 1
        finals = []
        for depth in range(layers):
            own_state, own_weights = state, weights
            if layers > 1:
                own = slice(depth * directions, (depth + 1) * directions)
                own_state, own_weights = [part[own] for part in state], weights[own]
                if depth and self.dropout and self.training:
                    x = torch.nn.functional.dropout(x, self.dropout)
            layer = Layer(self.cell, self._units, rows, x, batch_sizes, own_state, own_weights)
            options = Options(self.backend, self._cell_key, self.training, stats, depth, self.settings)
            results = autograd.run(layer, options) if traces is None else traces.run(layer, options)
            x = results.outputs
            finals.append(results.state)
        state = finals[0] if layers == 1 else [torch.cat(parts) for parts in zip(*finals, strict=True)]
        if returned is None:
            return x, state
        return x.to(returned), [part.to(returned) for part in state] if self.narrows_state else state

    def _widened(
        self, x: Tensor, state: list[Tensor], weights: list[Weights]
    ) -> tuple[Tensor, list[Tensor], list[Weights], torch.dtype]:
        """The arguments in fp32 at least, and the type that torch's layers would return."""
        like = weights[0].w_xh
        dtype, returned, device = master_dtype(like.dtype), like.dtype, like.device.type
        autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if autocast and like.dtype != torch.float64:
            returned = torch.get_autocast_dtype(device)
            if self.promotes_on_cpu and device == "cpu":
                returned = torch.promote_types(returned, (state[0] if state else x).dtype)
        if not (autocast and x.is_floating_point()):
            check_like("input", x, like)
        if returned == torch.float16 and self.cell.rate_target[0] and self.training and torch.is_grad_enabled():
            raise ValueError(
                "rate_penalty does not work in float16, where a GradScaler would scale the loss and not the penalty; "
                "use bfloat16, or leave it at 0 and add a penalty on outputs.mean((0, 1)) to your loss"
            )
        weights = [Weights._make(None if each is None else each.to(dtype) for each in own) for own in weights]
        return x.to(dtype), [part.to(dtype) for part in state], weights, returned

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a setting that would be stored and then ignored."""
        if "cell" in vars(self):
            self._check_setting(name, value)
        super().__setattr__(name, value)
        if name == "mu_max" and "stats" in self._buffers:
            self.mu.clamp_(-self.mu_max, self.mu_max)

    def _check_setting(self, name: str, value: Any) -> None:
        if name == "backend":
            one_of("backend", value, BACKENDS)
        if name == "rule" and one_of("rule", value, ("cola", "bptt")) == "cola" and not self.has_cola:
            raise ValueError(f"rule is 'cola', which cannot train the cell {type(self.cell).__name__}; expected 'bptt'")
        if name in COLA_SETTINGS and not self.has_cola:
            raise ValueError(f"{name} is a setting of COLA, which cannot train the cell {type(self.cell).__name__}")
        if name in _FIXED and name in vars(self) and value != vars(self)[name]:
            raise AttributeError(
                f"{name} is fixed once a layer is made; make a new one, and load this one's state_dict"
            )
        if type(self).__module__ != "cola_kernels":  # a subclass may have its own use for the names below
            return
        if name in _ONLINE_SETTINGS:
            raise AttributeError(f"{name} is a setting of OnlineRNN; this layer is trained by your optimiser")
        if name in [option.name for option in fields(self.cell)] + [constant.name for constant in self.cell.constants]:
            raise AttributeError(
                f"{name} belongs to the cell; give an option to its entry, as in cell=ck.cells.LIF(threshold=0.5), "
                "and a unit's constant to set_constants()"
            )

    def __getstate__(self) -> dict[str, Any]:
        plain = {"cell": self.cell.config(), "settings": self.settings._asdict()}
        return super().__getstate__() | plain

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state) if "cell" in state else migrations.upgrade_pickle(self, state)
        cell, settings = state.pop("cell"), state.pop("settings")
        super().__setstate__(state)
        self.use_cell(cells.resolve(cell))
        self.settings = Settings(**settings)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        precise = self.precise_tensors()
        kept = {id(each) for tensor in precise for each in (tensor, tensor.grad) if each is not None}
        return super()._apply(lambda tensor: (keep_precision(fn) if id(tensor) in kept else fn)(tensor), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A stock layer's weights come without statistics, so those start afresh."""
        weight = next((state_dict[key] for name in self._parameters if (key := prefix + name) in state_dict), None)
        if self.has_cola and prefix + "stats" not in state_dict and isinstance(weight, Tensor):
            state_dict[prefix + "stats"] = self.fresh_stats(weight)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self.has_cola:
            self.mu.clamp_(-self.mu_max, self.mu_max)


def check_sizes(cell: cells.Cell, input_size: int, hidden_size: int, num_layers: int, bidirectional: bool) -> None:
    """Refuses a stack that is too large to be made."""
    directions, layers = 1 + bool(bidirectional), check_size("num_layers", num_layers, MAX_LAYERS)
    D, H = check_size("input_size", input_size), check_size("hidden_size", hidden_size)
    if H % cell.outputs:
        raise ValueError(f"hidden_size is {H}, expected a multiple of {cell.outputs}, the outputs of each unit")
    shapes = [
        design.Layer(cell, inputs, H // cell.outputs).weight_shape for inputs in [D] + [directions * H] * (layers - 1)
    ]
    size = 4 * directions * sum(rows * columns for rows, columns in shapes)
    check_memory(f"the weights for input_size = {D} and hidden_size = {H}", size, "use fewer units or layers")


def _as_given(state: list[Tensor]) -> State:
    return state[0] if len(state) == 1 else tuple(state)
