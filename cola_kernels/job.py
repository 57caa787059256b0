"""What the online layer hands to a back end, and how its tensors are laid out.

A back end is one function, `run(design, models, batch, results) -> Faults`. Shapes, types and devices have been
checked, and T and B are at least 1. Values have not: the back end reads them anyway, and reports BAD_INPUT for what
`ops.faults.check_values` would refuse. It fills every element of every tensor in `results`. If any model has a fault,
no model is changed.

T steps, B rows, D inputs, H units, K outputs, L layers, M models.
"""

from typing import NamedTuple

from torch import Tensor

from cola_kernels.reference import Settings

# The rows of a state, as in reference.State. A cell has the first STATE_ROWS[cell] of them.
STATE = ("h", "r", "s", "delta", "slope", "scored", "v", "w")
STATE_ROWS = {"tanh": 6, "rlif": 7, "radlif": 8}
# The rows of a layer's statistics: reference.LoopGain, then reference.Norms.signal.
STATS = ("S", "Q", "alpha", "SAC", "SAA", "mu", "signal")
# The norms begin with these; reference.Norms.pre follows, one per layer.
NORMS = ("mass", "error", "readout")

# The largest magnitude of an input, a target or a weight. The square of a larger one would wreck fp32 averages.
LIMIT = 1e12

OK, BAD_INPUT, DIVERGED, TIMED_OUT = range(4)
# One code per model: a list, or during CUDA graph capture int32 [M] on the device. DIVERGED means that a weight ended
# beyond LIMIT, or that a statistic or the loss is not finite.
Faults = list[int] | Tensor


class Design(NamedTuple):
    """What all models of a call have in common."""

    cell: str  # "tanh", "rlif" or "radlif"
    input_size: int
    hidden_size: int
    output_size: int
    num_layers: int
    tokens: bool
    loss: str  # "cross_entropy" or "mse"
    update: str  # "normalized" or "sgd"

    def weight_shapes(self) -> list[tuple[int, int]]:
        """Each layer's [W_hh W_xh b] transposed, so that a token or a spike picks a row; then [W_hy b_y]."""
        H = self.hidden_size
        upper = [(2 * H + 1, H)] * (self.num_layers - 1)
        return [(H + self.input_size + 1, H), *upper, (self.output_size, H + 1)]

    def state_shape(self, rows: int) -> tuple[int, int, int, int]:
        return self.num_layers, STATE_ROWS[self.cell], rows, self.hidden_size


class Model(NamedTuple):
    """Contiguous tensors of one type, float32 or float64. Learning changes the first three in place."""

    weights: list[Tensor]  # see Design.weight_shapes
    stats: Tensor  # [L, STATS, H]
    norms: Tensor  # [NORMS + L]; only the normalised update moves these and the "signal" statistic
    neurons: Tensor | None  # [L, 4, H], as in reference.Neurons; None for tanh
    settings: Settings


class Batch(NamedTuple):
    """Read-only tensors of any strides and, except for the state, of any type from bool to float64 but the 16-bit
    floats. One that has an extra leading axis holds a slice for each model."""

    inputs: Tensor  # [T, B, D], or token ids [T, B]
    state: Tensor | None = None  # [L, STATE, B, H]; None stands for zeros
    lengths: Tensor | None = None  # [B]
    resets: Tensor | None = None  # [T, B]
    targets: Tensor | None = None  # class ids [T, B] or values [T, B, K]; None for inference
    step_weights: Tensor | None = None  # [T, B]
    schedule: Tensor | None = None  # [T]; multiplies each model's lr
    per_sequence: bool = False  # the targets have no time axis

    def size(self, tokens: bool) -> tuple[int, int]:
        """T and B."""
        shape = self.inputs.shape
        return (shape[-2], shape[-1]) if tokens else (shape[-3], shape[-2])

    def ranks(self, tokens: bool, loss: str) -> tuple[int, ...]:
        """The number of axes of each tensor, without the models' axis."""
        return 3 - tokens, 4, 1, 2, 2 + (loss == "mse") - self.per_sequence, 2, 1

    def per_model(self, design: Design, count: int) -> "Batch":
        """Views that all lead with the models' axis."""
        tensors = [
            tensor.expand(count, *tensor.shape) if tensor is not None and tensor.dim() == rank else tensor
            for tensor, rank in zip(self[:-1], self.ranks(design.tokens, design.loss), strict=True)
        ]
        return Batch(*tensors, self.per_sequence)  # type: ignore[arg-type, call-arg]


class Results(NamedTuple):
    """Fresh contiguous tensors of the models' type, or None where not wanted. An ensemble's all lead with M."""

    state: Tensor  # [L, STATE, B, H]
    outputs: Tensor | None  # [T, B, K]; like the rest, 0 past a row's length
    loss: Tensor | None  # []; given exactly when there are targets
    input_grad: Tensor | None  # [T, B, D]
    hidden: Tensor | None  # [L, T, B, H]
    potentials: Tensor | None  # [L, T, B, H], for spiking cells

    def per_model(self) -> "Results":
        """Views that all lead with the models' axis."""
        if self.state.dim() == 5:
            return self
        return Results(*(tensor if tensor is None else tensor[None] for tensor in self))  # type: ignore[arg-type]
