"""The memory that a call works in. The models are copied in, and back out only if all went well.

Each model has one row of memory: its weights, their leads in the same layout, its other tensors, and then the call's
settings, state and scratch. While a call learns, a lead's place holds the weights that learn: average plus lead.
"""

import math
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from cola_kernels.gpu import cells
from cola_kernels.gpu.common.runtime import constant, count, launch, padded, window_steps
from cola_kernels.gpu.online import feed
from cola_kernels.gpu.online.layout import Buffers, LayerShape, Shape, Tally, Work
from cola_kernels.spec.design import NORMS, STATE, Design
from cola_kernels.spec.losses import LIMIT
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, Batch, Model, Results
from cola_kernels.spec.settings import Settings

Shapes = dict[str, tuple[int, ...]]


def layer_shapes(design: Design, C: Shape) -> list[LayerShape]:
    """Each layer's, then the readout's."""
    shapes = [
        LayerShape(
            cell=cells.kernel_of(layer.cell),
            units=layer.units,
            outputs=layer.outputs,
            recurrent=layer.recurrent_rows,
            inputs=layer.inputs,
            columns=layer.weight_shape[1],
            row_stride=layer.weight_shape[1],
            column_stride=1,
            centred=layer.centred_rows if C.normalized else 0,
            bottom=index == 0,
            tokens=layer.tokens,
            parts=layer.cell.gates * (2 if layer.cell.separate_sums else 1),
        )
        for index, layer in enumerate(design.layers)
    ]
    H, K = shapes[-1].outputs, C.K
    readout = LayerShape(None, units=K, outputs=K, recurrent=0, inputs=H, columns=K, row_stride=1, column_stride=H + 1)
    return [*shapes, readout]


def _strides(tensor: Tensor | None, axes: str) -> tuple[int, ...]:
    """Along (model, step, row, feature). `axes` has the initials of those that the tensor has, if it has enough."""
    known = {} if tensor is None else dict(zip(axes, tensor.stride(), strict=False))
    return tuple(feed.opaque(known.get(axis, 0)) for axis in "msrf")


class Workspace:
    """Holds M models, and a window of up to `steps` steps. A subclass runs the steps of a window."""

    def __init__(
        self, design: Design, C: Shape, M: int, steps: int, like: Tensor, input_type: torch.dtype, scratch: Shapes
    ) -> None:
        self.design, self.M, self.F = design, M, M if C.own_data else 1
        self.weights = [tensor.name for tensor in design.tensors if tensor.is_weight]
        leads = [f"{name}_lead" for name in self.weights] if C.normalized else []
        first = [*self.weights, *leads, "stats", "norms", "neurons"]  # inference needs no others
        specs = {tensor.name: tensor for tensor in design.tensors}
        self.specs = [specs.pop(name) for name in first if name in specs] + (list(specs.values()) if C.learn else [])

        shapes = {spec.name: spec.shape for spec in self.specs}
        shapes |= {"loss": (), "settings": (len(Settings._fields) + C.L,), "state": design.state_shape(C.R, False)}
        shapes |= scratch
        *starts, size = accumulate((count(math.prod(shape), 16) * 16 for shape in shapes.values()), initial=0)
        self.starts, self.memory = dict(zip(shapes, starts, strict=True)), like.new_zeros(M, size)
        self.views = {
            name: self.memory.narrow(1, self.starts[name], math.prod(shape)).view(M, *shape)
            for name, shape in shapes.items()
        }
        self.copies = [{spec.name: self.views[spec.name][m] for spec in self.specs} for m in range(M)]
        self.C = replace(C, model_stride=size, average_offset=-self.starts[leads[0]] if leads else 0)
        self.layers = layer_shapes(design, C)
        self.buffers = [self._buffers(index) for index in range(C.L + 1)]
        self._allocate_window(steps, input_type)
        self.nbytes = self.memory.nbytes + sum(tensor.nbytes for tensor in self.work)

    def _buffers(self, index: int) -> Buffers:
        """Of a layer, or after the last one of the readout."""
        views, top = self.views, min(index, self.C.L - 1)
        is_readout, settings, state = index > top, views["settings"], views["state"]
        named = {name: views.get(f"{name}_l{index}", views.get(name, self.memory)) for name in Buffers._fields}
        return Buffers(**named)._replace(
            weight=views[self.weights[index] + ("_lead" if self.C.normalized else "")],
            ratio=settings[:, Settings._fields.index("readout_lr_ratio") if is_readout else index - self.C.L],
            power=views["norms"][:, NORMS.index("readout") if is_readout else len(NORMS) + index],
            stats=views["stats"][:, top],
            constants=views["neurons"][:, top] if "neurons" in views else self.memory,
            state=state[:, top],
            inputs=state[:, index - 1, STATE.index("r" if is_readout else "h")],
        )

    def _allocate_window(self, steps: int, input_type: torch.dtype) -> None:
        C, M, F, R, dtype = self.C, self.M, self.F, self.C.R, self.memory.dtype
        activity = (M, C.L, R, C.W) if C.activity else (0,)
        per_step = {
            "inputs": ((F, R, C.input_width), input_type) if C.input_width else ((F, R), torch.int32),
            "targets": ((F, R), torch.int32) if C.loss.entry.ids or not C.learn else ((F, R, C.targets), dtype),
            "step_weights": ((F, R), dtype),
            "keep": ((F, R), dtype),
            "tallies": ((F, len(Tally._fields)), dtype),
            "outputs": ((M, R, C.K), dtype),
            "input_grad": ((M, R, C.D) if C.input_grad else (0,), dtype),
            "hidden": (activity, dtype),
            "potentials": (activity if self.design.has_potentials else (0,), dtype),
        }
        self.steps = window_steps(steps, sum(math.prod(shape) * kind.itemsize for shape, kind in per_step.values()))
        zeros = self.memory.new_zeros
        windows = {name: zeros(self.steps, *shape, dtype=kind) for name, (shape, kind) in per_step.items()}
        self.work = Work(faults=zeros(M, dtype=torch.int32), totals=zeros(M, 2, dtype=torch.float64), **windows)

    def copy_in(self, models: list[Model], state: Tensor | None) -> None:
        copies = [copy for each in self.copies for copy in each.values()]
        torch._foreach_copy_(copies, [model.tensors[spec.name] for model in models for spec in self.specs])
        self.views["settings"].copy_(
            constant([(*each.settings, *each.layer_lr_ratios) for each in models], self.memory)
        )
        for tensor in (self.views["state"], self.work.faults, self.work.totals):
            tensor.zero_()
        ranges = []
        for index, layer in enumerate(self.design.layers):
            for row, bounds in enumerate(layer.cell.constants):
                start = self.starts["neurons"] + (index * self.views["neurons"].shape[2] + row) * self.C.W
                ranges.append((start, start + layer.units, bounds.low, bounds.high))
        if state is not None:
            self.views["state"][..., : state.shape[-2], :] = state[:, :, : self.design.planes]
            ranges.append(self._finite(self.starts["state"], self.starts["state"] + self.views["state"][0].numel()))
        self._audit(ranges, BAD_INPUT)

    def frozen(self, model: Model) -> set[str]:
        """The names of the weights and leads that a model does not train."""
        ratios = zip(self.weights, (*model.layer_lr_ratios, model.settings.readout_lr_ratio), strict=True)
        return {name + suffix for name, ratio in ratios if not ratio for suffix in ("", "_lead")}

    def add_averages(self, sign: int) -> None:
        """Turns the leads into the weights that learn, or with a sign of -1 back."""
        size = -self.C.average_offset
        self.memory[:, size : 2 * size].add_(self.memory[:, :size], alpha=sign)

    def start_learning(self, models: list[Model]) -> None:
        """A frozen layer works with its average. Its lead is not copied back."""
        for copies, model in zip(self.copies, models, strict=True):
            for name in self.frozen(model).difference(self.weights).intersection(copies):
                copies[name].zero_()
        self.add_averages(1)

    def stop_learning(self, results: Results) -> None:
        loss, weight = self.work.totals.unbind(1)
        weight = weight.where(weight > 0, 1)
        torch.div(loss, weight, out=self.views["loss"])
        if results.input_grad is not None:
            results.input_grad.div_(weight[:, None, None, None])
        stats_at = self.starts["stats"]
        self._audit([(0, stats_at, -LIMIT, LIMIT), self._finite(stats_at, self.starts["settings"])], DIVERGED)
        self.add_averages(-1)

    def copy_back(self, models: list[Model]) -> None:
        pairs = [
            (model.tensors[name], copies[name])
            for copies, model in zip(self.copies, models, strict=True)
            for name in set(self.design.learnt) - self.frozen(model)
        ]
        torch._foreach_copy_([tensor for tensor, _ in pairs], [copy for _, copy in pairs])

    def _finite(self, start: int, end: int) -> tuple[int, int, float, float]:
        return start, end, torch.finfo(self.memory.dtype).min, torch.finfo(self.memory.dtype).max

    def _audit(self, ranges: list[tuple[int, int, float, float]], code: int) -> None:
        if ranges:
            blocks = count(ranges[-1][1] - ranges[0][0], feed.AUDIT_BLOCK.value)
            launch(feed.audit, self.M * blocks, self.memory, self.work.faults, tuple(ranges), blocks, code, self.C)

    def stage(self, batch: Batch, first: int, steps: int) -> None:
        C, design = self.C, self.design
        T, B = batch.size(C.tokens)
        data = (batch.inputs, batch.lengths, batch.resets, batch.targets, batch.step_weights, batch.schedule)
        axes = ("msrf", "mr", "msr", "mrf" if batch.per_sequence else "msrf", "msr", "ms")
        strides = feed.Strides(*map(_strides, data, axes))
        weighting = "last" if design.sequence_loss == "last" else "ramp" if design.ramp else "even"
        rows, chunk = math.gcd(C.R, 32), padded(max(C.input_width, 1 if design.loss.ids else C.targets), 64)
        constants = C, weighting if batch.per_sequence else "even", rows, chunk
        launch(feed.stage, steps * self.F, self.work, *data, strides, first, T, B, self.F, *constants)

    def run(self, steps: int) -> None:
        raise NotImplementedError

    def unstage(self, results: Results, first: int, steps: int) -> None:
        B = results.state.shape[-2]
        for name in ("outputs", "input_grad", "hidden", "potentials"):
            if (result := getattr(results, name)) is not None:
                window = getattr(self.work, name)[:steps, ..., :B, :]
                result.narrow(-3, first, steps).copy_(window.movedim(0, -3))
