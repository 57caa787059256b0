"""What an online net is made of: its layers, its list of tensors and its state.

T steps, B rows, D inputs, K outputs, L layers, M models. A layer has U units with G gates each, and H outputs.
Tensors that cover all layers are as wide as the widest layer's H. A narrower layer fills the start, and the rest is 0.
"""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from cola_kernels.cells import Cell, resolve
from cola_kernels.spec.losses import LOSSES, Loss

RULES = ("cola", "bptt", "eprop")
UPDATES = ("normalized", "sgd", "adam")
SEQUENCE_LOSSES = ("all", "last")

# The first planes of a layer's state. The cell's private planes follow, and under e-prop the traces after those.
# r is the readout's trace of the top layer's h. s, delta and slope are COLA's at the last step, and "scored" is 1 in
# all H columns; those four are 0 if that step was not scored, and the first three in a layer that COLA does not train.
STATE = ("h", "r", "s", "delta", "slope", "scored")
# The first rows of a layer's statistics. One row per gate follows: the running average of (d / w)^2.
GAIN = ("S", "Q", "alpha", "SAC", "SAA", "mu")
# The norms begin with these: see reference/step_size.py and averaging.py. Each layer's average of |z|^2 follows.
NORMS = ("mass", "error", "readout", "age", "waited")


class Layer(NamedTuple):
    cell: Cell
    inputs: int
    units: int
    tokens: bool = False  # its inputs are ids, and each picks a row of the weight

    @property
    def outputs(self) -> int:
        return self.cell.outputs * self.units

    @property
    def recurrent_rows(self) -> int:
        return self.outputs if self.cell.has_recurrence else 0

    @property
    def weight_shape(self) -> tuple[int, int]:
        """[W_hh W_xh b] transposed, so that a token or a spike picks a row. Gate g of unit i is column g U + i."""
        return self.recurrent_rows + self.inputs + 1, self.cell.gates * self.units

    @property
    def centred_rows(self) -> int:
        """How many of z's first entries the normalised update centres. It would make sparse ones dense."""
        if self.cell.sparse or self.cell.separate_sums or self.cell.under_cola != "learns":
            return 0
        return self.recurrent_rows + (0 if self.tokens else self.inputs)

    @property
    def trace_planes(self) -> int:
        """For each traced plane in turn: its derivative by the weight, [Z, G], then by the constants."""
        return len(self.cell.traced) * (self.weight_shape[0] * self.cell.gates + len(self.cell.constants))


class TensorSpec(NamedTuple):
    """One of a model's tensors. All are contiguous, and have one type: float32 or float64."""

    name: str
    shape: tuple[int, ...]
    is_weight: bool = False  # a Parameter that must stay within LIMIT; the others are buffers that must stay finite
    learnt: bool = True  # a call with targets changes it in place


@dataclass(frozen=True)
class Design:
    """What all models of a call have in common. It is fixed when a net is made."""

    layers: tuple[Layer, ...]
    output_size: int  # classes, or values in a target
    loss: Loss
    update: str = "normalized"
    rule: str = "cola"
    window: int = 1
    sequence_loss: str = "all"

    input_size: int = field(init=False, compare=False)
    tokens: bool = field(init=False, compare=False)
    outputs: int = field(init=False, compare=False)  # K
    width: int = field(init=False, compare=False)  # the widest H
    planes: int = field(init=False, compare=False)  # of a state, without traces
    trace_planes: int = field(init=False, compare=False)
    has_potentials: bool = field(init=False, compare=False)
    tensors: tuple[TensorSpec, ...] = field(init=False, compare=False, repr=False)
    learnt: tuple[str, ...] = field(init=False, compare=False, repr=False)  # the names of those that learning changes
    key: str = field(init=False, compare=False, repr=False)  # the whole design as text, for `parse`

    def __post_init__(self) -> None:
        cells = [layer.cell for layer in self.layers]
        values = vars(self)  # the class is frozen
        values["input_size"] = self.layers[0].inputs
        values["tokens"] = self.layers[0].tokens
        values["outputs"] = self.output_size * self.loss.outputs_per_target
        values["width"] = max(layer.outputs for layer in self.layers)
        values["planes"] = len(STATE) + max(len(cell.state) for cell in cells)
        values["trace_planes"] = max(layer.trace_planes for layer in self.layers) if self.rule == "eprop" else 0
        values["has_potentials"] = any(cell.has_potential for cell in cells)
        values["tensors"] = tuple(self._tensors())
        values["learnt"] = tuple(spec.name for spec in self.tensors if spec.learnt)
        layers = [layer._asdict() | {"cell": layer.cell.config()} for layer in self.layers]
        rest = {name: values[name] for name in ("output_size", "update", "rule", "window", "sequence_loss")}
        values["key"] = json.dumps({"layers": layers, "loss": self.loss.name} | rest)

    @property
    def averaged(self) -> bool:
        """Whether the weights are averages, which the weights that learn run ahead of: see reference/averaging.py."""
        return self.update != "sgd"

    @property
    def ramp(self) -> bool:
        """Whether later steps weigh more, where a sequence has one target for all its steps."""
        return self.layers[-1].cell.ramp

    def learns_constants(self, layer: Layer) -> bool:
        return self.rule != "cola" and layer.cell.learns_constants

    def state_shape(self, rows: int, learning: bool = True) -> tuple[int, int, int, int]:
        """Inference returns no traces, and ignores any that it is given. `learn` takes missing ones as 0."""
        return len(self.layers), self.planes + (self.trace_planes if learning else 0), rows, self.width

    def _tensors(self) -> list[TensorSpec]:
        L = len(self.layers)
        weights = {f"weight_l{index}": layer.weight_shape for index, layer in enumerate(self.layers)}
        weights["readout"] = self.outputs, self.layers[-1].outputs + 1  # [W_hy b_y]
        gates = max(layer.cell.gates for layer in self.layers)
        constants = max(len(layer.cell.constants) for layer in self.layers)

        tensors = [TensorSpec(name, shape, is_weight=True) for name, shape in weights.items()]
        tensors.append(TensorSpec("stats", (L, len(GAIN) + gates, self.width)))
        tensors.append(TensorSpec("norms", (len(NORMS) + L,)))
        learnt = any(self.learns_constants(layer) for layer in self.layers)
        if constants:
            tensors.append(TensorSpec("neurons", (L, constants, self.width), learnt=learnt))
        if self.averaged:
            tensors += [TensorSpec(f"{name}_lead", shape) for name, shape in weights.items()]
        if self.update == "normalized":
            sizes = [layer.centred_rows for layer in self.layers]
            tensors += [TensorSpec(f"centre_l{index}", (size,)) for index, size in enumerate(sizes) if size]
        if self.update == "adam":
            tensors += [TensorSpec(f"{name}_moments", (2, *shape)) for name, shape in weights.items()]
            if learnt:
                tensors.append(TensorSpec("neurons_moments", (2, L, constants, self.width)))
        return tensors


@lru_cache(maxsize=256)
def parse(key: str) -> Design:
    fields = json.loads(key)
    layers = tuple(Layer(**layer | {"cell": resolve(layer["cell"])}) for layer in fields["layers"])
    return Design(**fields | {"layers": layers, "loss": LOSSES[fields["loss"]]})
