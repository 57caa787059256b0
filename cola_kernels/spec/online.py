"""What an online net hands to a back end. `spec.design` has the letters for the sizes.

A back end is one function, `run(design, models, batch, results) -> Faults`. Shapes, types and devices have been
checked, and T and B are at least 1. Values have not: the back end reads them anyway, and reports BAD_INPUT for what
`ops.online.faults` would refuse, a cell's constants included. It fills every element of every tensor in `results`.
If any model has a fault, no model is changed.
"""

from typing import NamedTuple

from torch import Tensor

from cola_kernels.spec.design import Design
from cola_kernels.spec.settings import Settings

OK, BAD_INPUT, DIVERGED, TIMED_OUT = range(4)
# One code per model: a list, or during CUDA graph capture int32 [M] on the device. DIVERGED means that a weight ended
# beyond LIMIT, or that a statistic or the loss is not finite.
Faults = list[int] | Tensor


class Model(NamedTuple):
    tensors: dict[str, Tensor]  # by the names in Design.tensors; it may hold others, and None, which are ignored
    settings: Settings
    # Each layer's rate over lr. With 0 a layer passes gradients down, but nothing of it changes, not even statistics.
    layer_lr_ratios: tuple[float, ...]

    def learnt(self, design: Design) -> list[Tensor]:
        """The tensors that a call with targets changes."""
        return [self.tensors[name] for name in design.learnt]


class Batch(NamedTuple):
    """Read-only tensors of any strides and, except for the state, of any type from bool to float64 but the 16-bit
    floats. One that has an extra leading axis holds a slice for each model."""

    inputs: Tensor  # [T, B, D], or token ids [T, B]
    state: Tensor | None = None  # as Results.state; None stands for zeros
    lengths: Tensor | None = None  # [B]
    resets: Tensor | None = None  # [T, B]
    targets: Tensor | None = None  # class ids [T, B] or values [T, B, output_size]; None for inference
    step_weights: Tensor | None = None  # [T, B]
    schedule: Tensor | None = None  # [T]; multiplies each model's lr
    per_sequence: bool = False  # the targets have no time axis

    def size(self, tokens: bool) -> tuple[int, int]:
        """T and B."""
        shape = self.inputs.shape
        return (shape[-2], shape[-1]) if tokens else (shape[-3], shape[-2])

    def ranks(self, design: Design) -> dict[str, int]:
        """The number of axes of each tensor, without the models' axis."""
        targets = (1 if self.per_sequence else 2) + (0 if design.loss.ids else 1)
        inputs = 2 if design.tokens else 3
        return dict(inputs=inputs, state=4, lengths=1, resets=2, targets=targets, step_weights=2, schedule=1)

    def per_model(self, design: Design, count: int) -> "Batch":
        """Views that all lead with the models' axis."""
        expanded = {}
        for name, rank in self.ranks(design).items():
            tensor = getattr(self, name)
            if tensor is not None and tensor.dim() == rank:
                expanded[name] = tensor.expand(count, *tensor.shape)
        return self._replace(**expanded)


class Results(NamedTuple):
    """Fresh contiguous tensors of the models' type, or None where not wanted. An ensemble's all lead with M."""

    state: Tensor  # Design.state_shape
    outputs: Tensor | None = None  # [T, B, K]; like the rest, 0 past a row's length
    loss: Tensor | None = None  # []; given exactly when there are targets
    input_grad: Tensor | None = None  # [T, B, D]
    hidden: Tensor | None = None  # [L, T, B, width]; in inference only
    potentials: Tensor | None = None  # as `hidden`; 0 in a layer whose cell has none

    def fill_for_no_steps(self, first_state: Tensor | None) -> None:
        """What a call with T = 0 or B = 0 returns, without a back end."""
        for tensor in self:
            if tensor is not None:
                tensor.zero_()
        if first_state is not None:
            self.state.copy_(first_state.detach())

    def per_model(self) -> "Results":
        """Views that all lead with the models' axis."""
        if self.state.dim() == 5:
            return self
        return self._replace(**{name: tensor[None] for name, tensor in self._asdict().items() if tensor is not None})
