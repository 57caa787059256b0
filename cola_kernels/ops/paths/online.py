"""An online net's calls as jobs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cola_kernels.cpu import online as cpu
from cola_kernels.gpu.common import runtime
from cola_kernels.gpu.online import call, table
from cola_kernels.gpu.scan.scans import TritonScans, eligible
from cola_kernels.ops.online import oracle
from cola_kernels.ops.paths import choice
from cola_kernels.ops.paths.job import Job, Refused, made_up_constants, made_up_weights, trial_rows, uniform
from cola_kernels.ops.scan import windows
from cola_kernels.spec.design import NORMS, Design
from cola_kernels.spec.online import TIMED_OUT, Batch, Faults, Model, Results
from cola_kernels.spec.settings import Settings
from cola_kernels.torch_private import tree_map_only

# A trial has no more inputs or outputs than this, so that a large vocabulary is not copied.
MOST_FEATURES = 4096
# The sum of a made-up call's learning rates over its steps.
TOTAL_LR = 0.02
# Updates that a made-up model has had. At this age, each step moves its averaged weights part of the way.
AGE = 24
# Sums by atomics vary in their last bits, which the next narrow product magnifies. A race does far more.
ATOMIC_DRIFT = 0.05


def run(design: Design, models: list[Model], batch: Batch, results: Results, backend: str) -> Faults:
    kind = StepJob if design.rule == "cola" else WindowJob
    return choice.run(kind(design, models, batch, results), backend, design, models, batch, results)


def _as_learnt(model: Model) -> dict[str, Tensor]:
    """A lead is a difference of weights, and has their rounding errors, so it is compared as part of a weight."""
    tensors = model.tensors
    leads = {name: tensors[name.removesuffix("_lead")] + tensors[name] for name in tensors if name.endswith("_lead")}
    return tensors | leads


class OnlineJob(Job):
    """What the calls of both engines share."""

    def __init__(self, design: Design, models: list[Model], batch: Batch, results: Results) -> None:
        self.design, self.batch, self.results = design, batch, results
        self.device, self.copies = results.state.device, len(models)
        self.rows = trial_rows(batch.size(design.tokens)[1])
        self.readout_decay = 0.5 if any(model.settings.readout_decay for model in models) else 0.0
        self.ratios = tuple(float(ratio > 0) for ratio in models[0].layer_lr_ratios)
        types = tuple(getattr(part, "dtype", part) for part in (*batch._replace(state=None), *results))
        self.key = design.key, self.rows, types, self.readout_decay, self.ratios, self.copies > 1

    def on_cpu(self, *arguments: Any) -> Faults:
        return cpu.run(*arguments)

    def on_reference(self, *arguments: Any) -> Faults:
        return oracle.run(*arguments)

    def outcome(self, arguments: tuple[Any, ...], returned: Any) -> dict[str, Any]:
        _, models, _, results = arguments
        faults = None if returned is None else torch.tensor(returned, device="cpu")
        return {"faults": faults, **results._asdict(), "models": [_as_learnt(model) for model in models]}

    def make_up(self, steps: int, copies: int, random: torch.Generator, steady: bool = False) -> tuple[Any, ...]:
        """The C++ back end takes two steps first, which leaves a state and statistics like those of real use."""
        first, *upper = self.design.layers
        layers = first._replace(inputs=min(first.inputs, MOST_FEATURES)), *upper
        design = replace(self.design, layers=layers, output_size=min(self.design.output_size, MOST_FEATURES))
        settings = Settings(lr=0.0 if steady else TOTAL_LR / steps, readout_decay=self.readout_decay)
        models = [Model(self._tensors(design, random), settings, self.ratios) for _ in range(copies)]
        start = self._results(design, 2, copies)
        cpu.run(design, models, self._batch(design, 2, random), start)
        batch = self._batch(design, steps, random)._replace(state=start.state)
        arguments = design, models, batch, self._results(design, steps, copies)
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), arguments)

    def _tensors(self, design: Design, random: torch.Generator) -> dict[str, Tensor]:
        dtype = self.results.state.dtype
        tensors = {spec.name: torch.zeros(spec.shape, dtype=dtype, device="cpu") for spec in design.tensors}
        for index, layer in enumerate(design.layers):
            weight = tensors[f"weight_l{index}"]
            recurrent, given = weight[: layer.recurrent_rows], weight[layer.recurrent_rows :]
            recurrent.copy_(uniform(random, recurrent.shape) / layer.outputs**0.5)
            if not layer.cell.self_connections:
                recurrent.diagonal().zero_()
            given.copy_(made_up_weights(layer.cell, 1 if layer.tokens else layer.inputs, given.shape, random))
            if layer.cell.constants:
                constants = made_up_constants(layer.cell, layer.units, random)
                tensors["neurons"][index, : len(constants), : layer.units] = constants
        tensors["norms"][NORMS.index("age")] = AGE
        readout = tensors["readout"]
        readout.copy_(uniform(random, readout.shape) / readout.shape[1] ** 0.5)
        return tensors

    def _batch(self, design: Design, T: int, random: torch.Generator) -> Batch:
        """With the optional tensors that the user's has, in the same types."""
        B, like = self.rows, self.batch

        def ids(shape: tuple[int, ...], count: int, given: Tensor | None) -> Tensor:
            most = 128 if given is not None and given.itemsize == 1 else count
            return torch.randint(min(count, most), shape, generator=random, device="cpu")

        def values(shape: tuple[int, ...], low: float, given: Tensor | None) -> Tensor:
            is_whole = given is not None and not given.is_floating_point()
            return ids(shape, 2, given) if is_whole else uniform(random, shape, low, 0.9)

        D, K, grid = design.input_size, design.output_size, (B,) if like.per_sequence else (T, B)
        made = {
            "inputs": ids((T, B), D, like.inputs) if design.tokens else values((T, B, D), -0.9, like.inputs),
            "lengths": (T - ids((B,), 2, None)).clamp(max=T if getattr(like.lengths, "itemsize", 8) > 1 else 127),
            "resets": ids((T, B), 8, None) == 0,
            "targets": ids(grid, K, like.targets) if design.loss.ids else values((*grid, K), 0, like.targets),
            "step_weights": values((T, B), 0.5, like.step_weights),
            "schedule": uniform(random, (T,), 1, 1.5),
        }
        given = {name: tensor for name in made if (tensor := getattr(like, name)) is not None}
        tensors: dict[str, Any] = {name: made[name].to(tensor.dtype) for name, tensor in given.items()}
        return Batch(**tensors, per_sequence=like.per_sequence)

    def _results(self, design: Design, T: int, copies: int) -> Results:
        B, activity = self.rows, (len(design.layers), T, self.rows, design.width)
        shapes = {
            "state": design.state_shape(B, learning=self.batch.targets is not None),
            "outputs": (T, B, design.outputs),
            "loss": (),
            "input_grad": (T, B, design.input_size),
            "hidden": activity,
            "potentials": activity,
        }
        fresh = {
            name: torch.full((copies, *shapes[name]), torch.nan, dtype=like.dtype, device="cpu")
            for name, like in self.results._asdict().items()
            if like is not None
        }
        return Results(**fresh)


class StepJob(OnlineJob):
    name = "steps"

    def __init__(self, design: Design, models: list[Model], batch: Batch, results: Results) -> None:
        super().__init__(design, models, batch, results)
        self.problem = call.problem_of(design, models, batch, results)
        self.paths, self.precision = table.eligible(self.problem), self.problem.precision[0]
        self.key = self.key, self.problem._replace(rows=self.rows)

    def on_gpu(self, path: str, *arguments: Any) -> Faults:
        try:
            faults = call.run(path, *arguments)
        except RuntimeError as error:
            if "cooperative" in str(error):
                raise Refused(str(error)) from error
            raise
        if isinstance(faults, list) and TIMED_OUT in faults:
            raise Refused("its programs gave up waiting for each other, as can happen when other work shares the GPU")
        return faults

    def drift(self, path: str) -> float | None:
        if path != "split":
            return None
        return 0.0 if path in table.eligible(self.problem._replace(deterministic=True)) else ATOMIC_DRIFT


class WindowJob(OnlineJob):
    name = "windows"

    def __init__(self, design: Design, models: list[Model], batch: Batch, results: Results) -> None:
        super().__init__(design, models, batch, results)
        precision = runtime.cudnn_precision(results.state)
        recurrent = [layer for layer in design.layers if layer.cell.has_recurrence] or design.layers
        self.paths = sorted({path for layer in recurrent for path in eligible(layer.cell, layer.units, precision)})
        self.precision = runtime.coarsest_precision(results.state)
        self.key = self.key, precision, self.precision

    def on_gpu(self, path: str, *arguments: Any) -> Faults:
        return windows.run(TritonScans(path), *arguments)
