"""Any cell as an autograd layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cola_kernels import cells, checkpoint
from cola_kernels.nn.base import master_dtype, public
from cola_kernels.nn.scan_layer import COLA_SETTINGS, ScanLayer, State, check_sizes
from cola_kernels.nn.traces import Traces
from cola_kernels.spec import design
from cola_kernels.spec.checks import check_number, check_rate, one_of
from cola_kernels.spec.scan import Weights

_ARGUMENTS = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional", "rule")
_MOST_LOGIT = 40.0  # its sigmoid rounds to 1


@checkpoint.register
@public
class Recurrent(ScanLayer):
    """A stack of any of `ck.cells`, for any head, loss and optimiser. docs/rnn.md describes each argument.

    A unit's constants, such as its leak, are held as `raw_<name>_l0`: in a form that any step of an optimiser leaves
    valid, and scaled so that one lr suits them and the weights. `constants` and `set_constants` give and take values.
    """

    narrows_state = False

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        cell: str | cells.Cell = "tanh",
        *,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        rule: str = "bptt",
        gain: float | None = None,
        mu_max: float | None = None,
        rho_alpha: float | None = None,
        rho_mu: float | None = None,
        alpha_max: float | None = None,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        entry = cells.resolve(cell)
        check_sizes(entry, input_size, hidden_size, num_layers, bidirectional)
        self.input_size, self.hidden_size, self.num_layers = int(input_size), int(hidden_size), int(num_layers)
        self.bias, self.batch_first, self.bidirectional = bool(bias), bool(batch_first), bool(bidirectional)
        self.dropout = check_number("dropout", dropout, 0, 1)
        if self.dropout and num_layers == 1:
            raise ValueError(f"dropout is {dropout}, but it acts between layers and num_layers is 1; add an nn.Dropout")
        directions = ("", "_reverse")[: 1 + self.bidirectional]
        self._suffixes = [f"_l{depth}{direction}" for depth in range(num_layers) for direction in directions]

        self._gain = entry.default_gain if gain is None else check_rate("gain", gain)
        learns_constants = rule != "cola" or bool(getattr(entry, "learn_constants", None))
        like = torch.empty(0, device=device, dtype=dtype)
        for index, suffix in enumerate(self._suffixes):
            self._add_direction(entry, suffix, self._fan(entry, index), like, learns_constants)
        self.finish(entry, rule, backend, dict(zip(COLA_SETTINGS, (mu_max, rho_alpha, rho_mu, alpha_max), strict=True)))
        if not like.is_meta:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the weights and constants as the cell's entry says."""
        for index, suffix in enumerate(self._suffixes):
            fan = self._fan(self.cell, index)
            joined = self.cell.initial_weight(fan)
            for name, weight in self._split(self.cell, joined, fan).items():
                getattr(self, name + suffix).detach().copy_(weight)
            for constant, value in zip(self.cell.constants, self.cell.initial_constants(fan.units), strict=True):
                if constant in _used(self.cell):
                    getattr(self, f"raw_{constant.name}{suffix}").detach().copy_(_raw(constant, value))
        if self.has_cola:
            self.stats.zero_()

    def forward(
        self, inputs: Tensor | PackedSequence, state: State | None = None, *, traces: Traces | None = None
    ) -> tuple[Any, Any]:
        """The top layer's outputs, and each layer's last state: h, or a tuple of h and the cell's private planes.

        Spikes may be given as bool or integers.
        """
        data = inputs.data if isinstance(inputs, PackedSequence) else inputs
        if isinstance(data, Tensor) and not data.is_floating_point() and not data.is_complex():
            inputs = inputs.to(self.weight_ih_l0.dtype)  # type: ignore[arg-type]
        return super().forward(inputs, state, traces=traces)

    def constants(self, layer: int = 0) -> dict[str, Tensor]:
        """The values of each unit's constants, by name. `layer` counts layers and directions as the state does."""
        suffix = self._suffixes[layer]
        return {each.name: _value(each, getattr(self, f"raw_{each.name}{suffix}")) for each in _used(self.cell)}

    def set_constants(self, layer: int = 0, **values: Any) -> None:
        """Each keyword names a constant, and gives one value for all units or one for each."""
        known = {constant.name: constant for constant in _used(self.cell)}
        changes = []
        for name, given in values.items():
            constant = known[one_of("the constant", name, tuple(known))]
            raw = getattr(self, f"raw_{name}{self._suffixes[layer]}")
            value = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
            if value.shape not in ((), raw.shape):
                raise ValueError(f"{name} has shape {list(value.shape)}, expected one number or {list(raw.shape)}")
            for end in value.aminmax():
                check_number(name, float(end), constant.low, constant.high)
            changes.append((raw, _raw(constant, value)))
        for raw, new in changes:
            raw.detach().copy_(new)

    def direction_weights(self) -> list[Weights]:
        return [
            Weights(
                w_xh=getattr(self, f"weight_ih{suffix}"),
                w_hh=getattr(self, f"weight_hh{suffix}") if self.cell.has_recurrence else None,
                b_xh=getattr(self, f"bias{suffix}") if self.bias else None,
                constants=self._stacked_constants(index) if self.cell.constants else None,
            )
            for index, suffix in enumerate(self._suffixes)
        ]

    def precise_tensors(self) -> list[Tensor]:
        raw = [getattr(self, f"raw_{each.name}{suffix}") for each in _used(self.cell) for suffix in self._suffixes]
        return super().precise_tensors() + raw

    def config(self) -> dict[str, Any]:
        """The constructor's arguments for a layer like this one, as JSON values."""
        names = _ARGUMENTS + (COLA_SETTINGS if self.has_cola else ())
        return {name: getattr(self, name) for name in names} | {"cell": self.cell.config(), "gain": self._gain}

    def extra_repr(self) -> str:
        cell = cells.name_of(self.cell) or self.cell
        return f"{self.input_size}, {self.hidden_size}, {cell=}, num_layers={self.num_layers}, rule={self.rule!r}"

    def _fan(self, cell: cells.Cell, index: int) -> cells.Fan:
        directions = 1 + self.bidirectional
        upper = index >= directions
        inputs = directions * self.hidden_size if upper else self.input_size
        return cells.Fan(
            inputs=inputs, units=self.hidden_size // cell.outputs, tokens=False, upper=upper, gain=self._gain
        )

    def _split(self, cell: cells.Cell, joined: Tensor, fan: cells.Fan) -> dict[str, Tensor]:
        """[W_hh W_xh b] transposed as this layer's weights, by name."""
        weights = {"weight_ih": joined[-1 - fan.inputs : -1].T}
        if cell.has_recurrence:
            weights["weight_hh"] = joined[: self.hidden_size].T
        if self.bias:
            weights["bias"] = joined[-1]
        return weights

    def _add_direction(self, cell: cells.Cell, suffix: str, fan: cells.Fan, like: Tensor, learns: bool) -> None:
        joined = torch.empty(design.Layer(cell, fan.inputs, fan.units).weight_shape, device="meta")
        for name, weight in self._split(cell, joined, fan).items():
            self.register_parameter(name + suffix, torch.nn.Parameter(like.new_empty(weight.shape)))
        for constant in _used(cell):
            name, raw = f"raw_{constant.name}{suffix}", like.new_empty(fan.units, dtype=master_dtype(like.dtype))
            if constant.lr_ratio and cell.learns_constants:
                self.register_parameter(name, torch.nn.Parameter(raw, learns))
            else:
                self.register_buffer(name, raw)

    def _stacked_constants(self, layer: int) -> Tensor:
        values = self.constants(layer)
        like = next(iter(values.values()))
        rows = [
            values[each.name] if each.name in values else torch.full_like(like, each.low)
            for each in self.cell.constants
        ]
        return torch.stack(rows)


def _used(cell: cells.Cell) -> list[cells.Constant]:
    """The constants that can have more than one value."""
    return [constant for constant in cell.constants if constant.low < constant.high]


def _value(constant: cells.Constant, raw: Tensor) -> Tensor:
    scaled = raw * (constant.lr_ratio or 1)
    return scaled.sigmoid() if constant.logit else scaled.clamp(constant.low, constant.high)


def _raw(constant: cells.Constant, value: Tensor) -> Tensor:
    return (value.logit().clamp(-_MOST_LOGIT, _MOST_LOGIT) if constant.logit else value) / (constant.lr_ratio or 1)
