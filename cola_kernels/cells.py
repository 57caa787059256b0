"""The cells. An entry says what a cell's units are made of, and how they start; each back end has the equations.

A unit turns its `gates` summed inputs, its own last outputs and its private `state` into new outputs and a new state.
The outputs and the private state together are the unit's planes. Host code reads an entry, and never asks which cell
it is. docs/development.md says how to add one.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from cola_kernels.spec.checks import check_number, check_range, one_of

__all__ = ["EGRU", "GRU", "LIF", "LRU", "LSTM", "Cell", "Tanh"]

SURROGATES = ("triangle", "boxcar", "fast_sigmoid", "arctan")
RESETS = ("subtract", "zero")
# COLA's settings for values that are read from sparse outputs. A faster readout follows a slow target by its updates
# alone, which leaves the layer below nothing to learn from. More decay then silences the units for good.
SPARSE_VALUES = {"readout_lr_ratio": 0.05, "weight_decay": 2e-5}


class Constant(NamedTuple):
    """A number that each unit has, and the closed range in which it must lie."""

    name: str
    low: float
    high: float
    lr_ratio: float = 0.0  # its rate over the layer's where constants are learnt; with 0 it never is
    logit: bool = False  # it is learnt as sigmoid(p)


class Fan(NamedTuple):
    """What a layer's first weights depend on."""

    inputs: int
    units: int
    tokens: bool  # the inputs are one-hot
    upper: bool  # the inputs come from a layer below
    gain: float


def _normal(rows: int, columns: int, deviation: float) -> Tensor:
    """Drawn in fp32, so that a seed gives the same net in every type."""
    return torch.randn(rows, columns, dtype=torch.float32) * deviation


def _uniform(units: int, low: float, high: float) -> Tensor:
    return torch.empty(units, dtype=torch.float32).uniform_(low, high)


def _log_uniform(units: int, low: float, high: float) -> Tensor:
    return _uniform(units, math.log(low), math.log(high)).exp()


@dataclass(frozen=True)
class Cell:
    """What every entry supplies. These defaults describe a plain recurrent unit."""

    kernel: ClassVar[str]  # the name of its file in each back end
    gates: ClassVar[int] = 1  # summed inputs per unit
    outputs: ClassVar[int] = 1  # per unit; a layer's h holds all first outputs, then all second ones
    separate_sums: ClassVar[bool] = False  # it takes W_hh h and W_xh u + b apart, instead of their sum
    self_connections: ClassVar[bool] = True  # without, the diagonal of W_hh stays 0
    sparse: ClassVar[bool] = False  # most outputs are 0, so the products skip zeros
    has_potential: ClassVar[bool] = False  # `record` reports the first plane of its private state
    under_cola: ClassVar[str] = "learns"  # or "fixed", or "unsupported"
    max_slope: ClassVar[float] = 1.0
    ramp: ClassVar[bool] = True  # with one target per sequence, later steps weigh more
    default_gain: ClassVar[float] = 0.8
    adam_lr: ClassVar[float] = 0.004

    @property
    def has_recurrence(self) -> bool:
        """Whether the layer has a W_hh."""
        return getattr(self, "recurrent", True)

    @property
    def state(self) -> tuple[str, ...]:
        """The names of the private planes."""
        return ()

    @property
    def traced(self) -> tuple[int, ...]:
        """The planes through which a unit carries credit from one step to the next, other than through W_hh."""
        return tuple(range(self.outputs, self.outputs + len(self.state)))

    @property
    def stateless(self) -> bool:
        return not self.has_recurrence and not self.traced

    @property
    def constants(self) -> tuple[Constant, ...]:
        return ()

    @property
    def learns_constants(self) -> bool:
        """Whether the rules other than COLA learn the constants that have an `lr_ratio`."""
        return any(constant.lr_ratio for constant in self.constants)

    @property
    def rate_target(self) -> tuple[float, float]:
        """The strength and the target of the penalty strength / 2 * sum over units of (mean output - target)^2."""
        return 0.0, 0.0

    def options(self) -> dict[str, float]:
        """The numbers that the kernels read, the same for all units."""
        return {}

    def cola_defaults(self, scores: bool) -> dict[str, float]:
        """Settings that differ from `Settings()`. With `scores` the outputs are class scores, and not values."""
        return {}

    def initial_weight(self, fan: Fan) -> Tensor:
        """[W_hh W_xh b] transposed, with the gates side by side."""
        return self._joined(fan, 0.5 / math.sqrt(1 if fan.tokens else fan.inputs))

    def initial_constants(self, units: int) -> Tensor:
        """[constants, units]."""
        return torch.zeros(len(self.constants), units, dtype=torch.float32)

    def config(self) -> dict[str, Any]:
        """JSON values from which `resolve` makes an equal entry."""
        return {"cell": type(self).__name__} | asdict(self)

    def _joined(self, fan: Fan, input_deviation: float) -> Tensor:
        H, columns = self.outputs * fan.units, self.gates * fan.units
        recurrent = _normal(H if self.has_recurrence else 0, columns, fan.gain / math.sqrt(H))
        if not self.self_connections:
            recurrent.diagonal().zero_()
        inputs = _normal(fan.inputs, columns, input_deviation)
        return torch.cat([recurrent, inputs, inputs.new_zeros(1, columns)])

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Tanh(Cell):
    """h = tanh(x). With `recurrent=False` it is a dense layer."""

    recurrent: bool = True

    kernel = "tanh"

    def __post_init__(self) -> None:
        self._set("recurrent", bool(self.recurrent))

    def initial_weight(self, fan: Fan) -> Tensor:
        scale = 0.5 if self.recurrent else 1.0
        return self._joined(fan, scale / math.sqrt(1 if fan.tokens else fan.inputs))


@dataclass(frozen=True)
class ReLU(Cell):
    """h = max(x, 0), for `ck.RNN`. It has no name among the online cells, since it diverges on long streams."""

    kernel = "relu"


@dataclass(frozen=True)
class LIF(Cell):
    """The leaky integrate-and-fire neurons of Bittar and Garner (2022): RLIF, or RadLIF if `adaptive`.

    Each unit draws its time constants, in steps, from the ranges `tau` and `tau_adaptation`; one number serves all.
    """

    adaptive: bool = False
    threshold: float = 1.0
    tau: float | tuple[float, float] = (5.0, 25.0)
    tau_adaptation: float | tuple[float, float] = (30.0, 120.0)
    reset: str = "subtract"
    surrogate: str = "triangle"
    surrogate_width: float = 1.0
    recurrent: bool = True
    learn_constants: bool | None = None  # None: under every rule but COLA
    target_rate: float | None = None  # None: 0
    rate_penalty: float = 0.0

    kernel = "lif"
    self_connections = False
    sparse = True
    has_potential = True
    ramp = False
    default_gain = 1.0
    adam_lr = 0.01

    def __post_init__(self) -> None:
        one_of("reset", self.reset, RESETS)
        one_of("surrogate", self.surrogate, SURROGATES)
        for name in ("adaptive", "recurrent"):
            self._set(name, bool(getattr(self, name)))
        for name in ("threshold", "surrogate_width"):
            self._set(name, check_number(name, getattr(self, name), 1e-6, 1e6))
        for name in ("tau", "tau_adaptation"):
            self._set(name, check_range(name, getattr(self, name), 0.1, 1e5))
        self._set("rate_penalty", check_number("rate_penalty", self.rate_penalty, 0, 1e6))
        if self.learn_constants is not None:
            self._set("learn_constants", bool(self.learn_constants))
        if self.target_rate is not None:
            self._set("target_rate", check_number("target_rate", self.target_rate, 0, 1))
            if not self.rate_penalty:
                raise ValueError("target_rate has no effect while rate_penalty is 0; give a rate_penalty such as 0.1")

    @property
    def state(self) -> tuple[str, ...]:
        return ("v", "w") if self.adaptive else ("v",)

    @property
    def constants(self) -> tuple[Constant, ...]:
        """With a < 0 a silent unit could be unstable."""
        leak = Constant("lam", 0, 1, 0.3, logit=True)
        if not self.adaptive:
            return leak, Constant("beta", 0, 0), Constant("a", 0, 0), Constant("b", 0, 0)
        return leak, Constant("beta", 0, 1, 0.3, logit=True), Constant("a", 0, 1, 0.3), Constant("b", 0, 2, 0.3)

    @property
    def learns_constants(self) -> bool:
        return self.learn_constants is not False

    @property
    def rate_target(self) -> tuple[float, float]:
        return self.rate_penalty, self.target_rate or 0.0

    def options(self) -> dict[str, float]:
        return {
            "threshold": self.threshold,
            "reset": RESETS.index(self.reset),
            "surrogate": SURROGATES.index(self.surrogate),
            "surrogate_width": self.surrogate_width,
        }

    def cola_defaults(self, scores: bool) -> dict[str, float]:
        """The readout's trace gathers evidence for a class, but a long one would lag behind values that change."""
        if not scores:
            return {"lr": 0.14, "readout_decay": 0.6, **SPARSE_VALUES}
        # Without adaptation the units answer a new class late, and a faster readout gives its label to the old one.
        return {"lr": 0.04, "readout_decay": 0.9, "readout_lr_ratio": 1.0 if self.adaptive else 0.3}

    def initial_weight(self, fan: Fan) -> Tensor:
        """Made for inputs of which a tenth spike. An upper layer gets more drive, or it would be silent."""
        power = 1 if fan.tokens else 0.1 * fan.inputs
        upper_drive = 10 if self.adaptive else 7
        return self._joined(fan, (upper_drive if fan.upper else 3) / math.sqrt(power))

    def initial_constants(self, units: int) -> Tensor:
        lam = torch.exp(-1 / _uniform(units, *check_range("tau", self.tau)))
        if not self.adaptive:
            return torch.stack([lam, *[torch.zeros_like(lam)] * 3])
        beta = torch.exp(-1 / _uniform(units, *check_range("tau_adaptation", self.tau_adaptation)))
        return torch.stack([lam, beta, _uniform(units, 0, 1), _uniform(units, 0, 2)])


@dataclass(frozen=True)
class EGRU(Cell):
    """The event-based GRU of Subramoney et al. (2023), with the gates z, f and n.

    A unit speaks only above its threshold, which it draws from the range `threshold`.
    """

    threshold: float | tuple[float, float] = (0.1, 0.5)

    kernel = "egru"
    gates = 3
    separate_sums = True
    sparse = True
    max_slope = 1.7
    ramp = False
    default_gain = 1.0

    def __post_init__(self) -> None:
        self._set("threshold", check_range("threshold", self.threshold, 0, 1))

    @property
    def state(self) -> tuple[str, ...]:
        return ("c",)

    @property
    def constants(self) -> tuple[Constant, ...]:
        return (Constant("threshold", 0, 1),)

    def cola_defaults(self, scores: bool) -> dict[str, float]:
        """The readout's trace gathers evidence for a class, but would blur values that change at every step."""
        return {"lr": 0.03, "readout_decay": 0.9} if scores else {"lr": 0.03, **SPARSE_VALUES}

    def initial_weight(self, fan: Fan) -> Tensor:
        return self._joined(fan, 1 / math.sqrt(1 if fan.tokens else fan.inputs))

    def initial_constants(self, units: int) -> Tensor:
        return _uniform(units, *check_range("threshold", self.threshold))[None]


@dataclass(frozen=True)
class _Gated(Cell):
    memory: float | None = None  # the longest time scale at the start, in steps; None: 16

    under_cola = "unsupported"
    default_gain = 0.5

    def __post_init__(self) -> None:
        if self.memory is not None:
            self._set("memory", check_number("memory", self.memory, 2, 1e9))

    def _with_keep_bias(self, fan: Fan) -> Tensor:
        """The second gate keeps the state, for a time that is log-uniform from 2 steps to `memory`."""
        weight = self._joined(fan, 1 / math.sqrt(1 if fan.tokens else fan.inputs))
        weight[-1, fan.units : 2 * fan.units] = torch.log(_log_uniform(fan.units, 2, self.memory or 16) - 1)
        return weight


@dataclass(frozen=True)
class GRU(_Gated):
    """`nn.GRU`'s equations, with its gates r, z and n. Its b_hn, inside the reset gate, is a learnt constant."""

    kernel = "gru"
    gates = 3
    separate_sums = True

    @property
    def traced(self) -> tuple[int, ...]:
        return (0,)

    @property
    def constants(self) -> tuple[Constant, ...]:
        return (Constant("b_hn", -1e12, 1e12, 1.0),)

    def initial_weight(self, fan: Fan) -> Tensor:
        return self._with_keep_bias(fan)


@dataclass(frozen=True)
class LSTM(_Gated):
    """`nn.LSTM`'s equations, with its gates i, f, g and o."""

    kernel = "lstm"
    gates = 4

    @property
    def state(self) -> tuple[str, ...]:
        return ("c",)

    def initial_weight(self, fan: Fan) -> Tensor:
        weight = self._with_keep_bias(fan)
        weight[-1, : fan.units] = -weight[-1, fan.units : 2 * fan.units]
        return weight


@dataclass(frozen=True)
class LRU(Cell):
    """A bank of linear resonators (Orvieto et al., 2023), each with two outputs. COLA leaves it fixed.

    "even" spacing recalls the last `memory` steps, and "log" gives features at every time scale up to `memory`.
    """

    memory: float = 256.0
    spacing: str = "even"

    kernel = "lru"
    outputs = 2
    under_cola = "fixed"

    def __post_init__(self) -> None:
        self._set("memory", check_number("memory", self.memory, 1, 1e6))
        one_of("spacing", self.spacing, ("even", "log"))

    @property
    def has_recurrence(self) -> bool:
        return False

    @property
    def traced(self) -> tuple[int, ...]:
        return 0, 1

    @property
    def constants(self) -> tuple[Constant, ...]:
        return Constant("nu", -16, 4, 0.02), Constant("theta", -1e3, 1e3, 0.02)

    def initial_weight(self, fan: Fan) -> Tensor:
        """Each resonator's input vector has norm 1, or for a token a mean square of 1."""
        weight = self._joined(fan, 1.0)
        return weight / weight.norm(dim=0) * math.sqrt(fan.inputs if fan.tokens else 1)

    def initial_constants(self, units: int) -> Tensor:
        if self.spacing == "even":
            theta = math.pi * (torch.arange(units, dtype=torch.float32) + 0.5) / units
            tau = _uniform(units, self.memory / 2, 2 * self.memory)
        else:
            period = torch.logspace(math.log10(2.5), math.log10(max(self.memory, 2.5)), units, dtype=torch.float32)
            theta = 2 * math.pi / period
            tau = period * _log_uniform(units, 0.15, 1)
        return torch.stack([-tau.log(), theta])


NAMES: dict[str, Cell] = {
    "tanh": Tanh(),
    "rlif": LIF(),
    "radlif": LIF(adaptive=True),
    "egru": EGRU(),
    "gru": GRU(),
    "lstm": LSTM(),
    "lru": LRU(),
}
_KINDS = {type(cell).__name__: type(cell) for cell in (*NAMES.values(), ReLU())}


def resolve(cell: Any) -> Cell:
    """The entry for a name, an entry or an entry's `config`."""
    if isinstance(cell, dict):
        fields = dict(cell)
        return _KINDS[one_of("cell", fields.pop("cell", None), tuple(_KINDS))](**fields)
    if type(cell) in _KINDS.values():
        return cell
    if not isinstance(cell, str):
        raise TypeError(f"cell is {cell!r}, expected a name or an entry of ck.cells, such as ck.cells.LIF()")
    return NAMES[one_of("cell", cell, tuple(NAMES))]


def name_of(cell: Cell) -> str | None:
    """The name that stands for exactly this entry, if there is one."""
    return next((name for name, named in NAMES.items() if named == cell), None)
