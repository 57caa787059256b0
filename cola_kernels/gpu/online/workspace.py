"""The memory that a call works in. The models are copied in, and back out only if all went well."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from cola_kernels.gpu.common.old_cells import CELLS
from cola_kernels.gpu.common.runtime import constant, count, launch, padded, window_steps
from cola_kernels.gpu.online import feed
from cola_kernels.gpu.online.layout import Shape, Tally, Work
from cola_kernels.job import NORMS, STATE_ROWS, STATS, Batch, Design, Model, Results
from cola_kernels.reference import Settings


def make_shape(
    design: Design, rows: int, width: int, precision: tuple[int, int], trace: bool, batch: Batch, results: Results
) -> Shape:
    """`batch` and `results` lead with the models' axis."""
    L, H = design.num_layers, design.hidden_size
    *layers, readout = map(math.prod, design.weight_shapes())
    neurons = 0 if design.cell == "tanh" else L * 4 * H
    *starts, end = accumulate(
        [sum(layers), readout, L * len(STATS) * H, len(NORMS) + L, neurons, len(Settings._fields)]
    )
    data = (batch.inputs, batch.lengths, batch.resets, batch.targets, batch.step_weights, batch.schedule)
    return Shape(
        CELLS.index(design.cell),
        H,
        design.input_size,
        design.output_size,
        L,
        rows,
        STATE_ROWS[design.cell],
        width,
        design.tokens,
        design.loss == "cross_entropy",
        design.update == "normalized",
        trace,
        batch.lengths is not None,
        batch.resets is not None,
        batch.targets is not None,
        results.input_grad is not None,
        results.hidden is not None,
        len(results.state) > 1 and any(tensor is not None and tensor.stride(0) for tensor in data),
        *precision,
        *starts,  # type: ignore[call-arg]
        count(end, 16) * 16,
    )


def _strides(tensor: Tensor | None, axes: str) -> tuple[int, ...]:
    """Along (model, step, row, feature). `axes` has the initials of those that the tensor has, if it has enough."""
    known = {} if tensor is None else dict(zip(axes, tensor.stride(), strict=False))
    return tuple(feed.opaque(known.get(axis, 0)) for axis in "msrf")


class Workspace:
    """Holds `layout.Work` for up to `steps` steps at a time. A subclass runs the steps of a window."""

    def __init__(self, C: Shape, models: int, steps: int, like: Tensor, input_type: torch.dtype) -> None:
        self.C, self.M, self.F = C, models, models if C.own_data else 1
        M, F, R, dtype = self.M, self.F, C.R, like.dtype
        activity = (M, C.L, R, C.H) if C.activity else None
        per_step = [
            ((F, R, C.width), input_type) if C.width else ((F, R), torch.int32),
            ((F, R), torch.int32) if C.classes or not C.learn else ((F, R, C.K), dtype),
            ((F, R), dtype),
            ((F, R), dtype),
            ((F, len(Tally._fields)), dtype),
            ((M, R, C.K), dtype),
            ((M, R, C.D) if C.input_grad else None, dtype),
            (activity, dtype),
            (activity if CELLS[C.cell] != "tanh" else None, dtype),
        ]
        step_bytes = sum(math.prod(shape) * kind.itemsize for shape, kind in per_step if shape)
        self.steps = window_steps(steps, step_bytes)
        nets = like.new_empty(M, C.size)
        windows = [like.new_empty(self.steps, *shape, dtype=kind) if shape else nets for shape, kind in per_step]
        self.work = Work(
            nets,
            like.new_empty(M, C.L, C.state_rows, R, C.H),
            like.new_empty(M, dtype=torch.int32),
            like.new_empty(M, 2, dtype=torch.float64),
            *windows,
        )
        self.homes: list[Tensor] = []  # views of `nets`, each part's for all models in turn

    def load(self, models: list[Model], state: Tensor | None) -> list[Tensor]:
        """Copies the models and the starting state in. Returns the tensors that learning changes, as in `homes`."""
        work, C = self.work, self.C
        parts = list(zip(*((*model.weights, model.stats, model.norms, model.neurons) for model in models), strict=True))
        tensors = [tensor for part in parts for tensor in part if tensor is not None]
        if not self.homes:
            shapes = [part[0].shape for part in parts if part[0] is not None]
            columns = work.nets[:, : C.settings_at].split([shape.numel() for shape in shapes], dim=1)
            self.homes = [home for part, shape in zip(columns, shapes, strict=True) for home in part.view(-1, *shape)]
        torch._foreach_copy_(self.homes, tensors)
        settings = constant([model.settings for model in models], work.nets)
        work.nets[:, C.settings_at : C.settings_at + settings.shape[1]] = settings
        for tensor in (work.state, work.faults, work.totals):
            tensor.zero_()
        if state is not None:
            work.state[..., : state.shape[-2], :] = state
            launch(feed.audit_state, count(work.state.numel(), feed.AUDIT_BLOCK.value), work, work.state.numel())
        return tensors[: (len(parts) - 1) * self.M]

    def stage(self, batch: Batch, first: int, steps: int) -> None:
        C = self.C
        T, B = batch.size(C.tokens)
        data = (batch.inputs, batch.lengths, batch.resets, batch.targets, batch.step_weights, batch.schedule)
        axes = ("msrf", "mr", "msr", "mrf" if batch.per_sequence else "msrf", "msr", "ms")
        strides = feed.Strides(*map(_strides, data, axes))
        ramp = batch.per_sequence and CELLS[C.cell] == "tanh"
        rows, chunk = math.gcd(C.R, 32), padded(max(C.width, 1 if C.classes else C.K), 64)
        launch(feed.stage, steps * self.F, self.work, *data, strides, first, T, B, self.F, C, ramp, rows, chunk)

    def run(self, steps: int) -> None:
        raise NotImplementedError

    def unstage(self, results: Results, first: int, steps: int) -> None:
        B = results.state.shape[-2]
        for name in ("outputs", "input_grad", "hidden", "potentials"):
            if (result := getattr(results, name)) is not None:
                window = getattr(self.work, name)[:steps, ..., :B, :]
                result.narrow(-3, first, steps).copy_(window.movedim(0, -3))

    def finish(self, results: Results) -> None:
        work, C = self.work, self.C
        results.state.copy_(work.state[..., : results.state.shape[-2], :])
        if results.loss is not None:
            launch(feed.audit_nets, self.M * count(C.neurons_at, feed.AUDIT_BLOCK.value), work, results.loss, C)
        if results.input_grad is not None:
            weight = work.totals[:, 1, None, None, None]
            results.input_grad.div_(weight.where(weight > 0, 1))

    def first_h(self) -> tuple[Tensor, Tensor]:
        """Two factors of the h that a staged window's first step reads, [M, L, R, H]."""
        return self.work.state[:, :, 0], self.work.keep[0, :, None, :, None]
