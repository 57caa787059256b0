"""One call of the step engine."""

from typing import Any

import torch

from cola_kernels.gpu import losses
from cola_kernels.gpu.common import replay, runtime
from cola_kernels.gpu.online import paths, table
from cola_kernels.gpu.online.layout import Shape
from cola_kernels.gpu.online.workspace import Workspace
from cola_kernels.spec.design import Design
from cola_kernels.spec.online import Batch, Faults, Model, Results

# A long call waits for the GPU this often, so that it stops soon after Ctrl-C or a fault.
STEPS_BETWEEN_CHECKS = 2048


def problem_of(design: Design, models: list[Model], batch: Batch, results: Results) -> table.Problem:
    """All that the choice of a path depends on."""
    like = results.state
    return table.Problem(
        design=design,
        rows=batch.size(design.tokens)[1],
        itemsize=like.element_size(),
        precision=runtime.precision(like),
        learn=batch.targets is not None,
        input_grad=results.input_grad is not None,
        trace=any(model.settings.readout_decay for model in models),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        processors=runtime.processors(like.device),
        hopper=runtime.is_hopper(like.device),
    )


def _shape_of(problem: table.Problem, P: table.Resident | table.Tiled, batch: Batch, results: Results) -> Shape:
    """`batch` and `results` lead with the models' axis."""
    design = problem.design
    data = (batch.inputs, batch.lengths, batch.resets, batch.targets, batch.step_weights, batch.schedule)
    return Shape(
        loss=losses.kernel_of(design.loss),
        D=design.input_size,
        K=design.outputs,
        targets=design.output_size,
        L=len(design.layers),
        R=runtime.count(problem.rows, P.rows) * P.rows,
        W=design.width,
        input_width=P.input_width,
        tokens=design.tokens,
        learn=problem.learn,
        normalized=problem.learn and design.update == "normalized",
        trace=problem.trace,
        ragged=batch.lengths is not None,
        resets=batch.resets is not None,
        input_grad=problem.input_grad,
        activity=results.hidden is not None,
        own_data=len(results.state) > 1 and any(tensor is not None and tensor.stride(0) for tensor in data),
        forward=problem.precision[0],
        backward=problem.precision[1],
    )


def run(path: str, design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    """If the GPU refuses the path's kernels, the error comes before any model has changed."""
    like, problem = results.state, problem_of(design, models, batch, results)
    with runtime.on_device(like.device), torch.inference_mode():
        M, P = len(models), table.TILES[path](problem)
        batch, results = batch.per_model(design, M), results.per_model()
        C = _shape_of(problem, P, batch, results)
        kind: Any = paths.ResidentPath if isinstance(P, table.Resident) else paths.TiledPath
        sizes = design, C, P, M, kind.longest_window(batch.size(design.tokens)[0])
        with replay.borrow((sizes, like.dtype), like.device, lambda: kind(*sizes, like)) as space:
            return _run_windows(space, models, batch, results)


def _run_windows(space: Workspace, models: list[Model], batch: Batch, results: Results) -> Faults:
    faults, captured = space.work.faults, runtime.capturing(space.memory.device)
    T, B = batch.size(space.C.tokens)
    space.copy_in(models, batch.state)
    learnt = space.memory[:, : space.starts["loss"] if space.C.learn else 0]
    unchanged = learnt.clone() if captured else learnt
    if space.C.normalized:
        space.start_learning(models)
    unchecked = 0
    for first in range(0, T, space.steps):
        steps = min(space.steps, T - first)
        if unchecked >= STEPS_BETWEEN_CHECKS and not captured:
            unchecked = 0
            if any(codes := faults.tolist()):
                return codes
        space.stage(batch, first, steps)
        space.run(steps)
        space.unstage(results, first, steps)
        unchecked += steps
    results.state.copy_(space.views["state"][..., :B, :])
    if results.loss is not None:
        space.stop_learning(results)
        results.loss.copy_(space.views["loss"])

    if captured:  # A replayed graph cannot raise. It keeps the old weights, and returns NaN in place of garbage.
        failed = faults.any()
        torch.where(failed, unchanged, learnt, out=learnt)
        for tensor in (results.outputs, results.loss, results.input_grad):
            if tensor is not None:
                tensor.masked_fill_(failed, torch.nan)
    codes = faults if captured else faults.tolist()
    if space.C.learn and (captured or not any(codes)):
        space.copy_back(models)
    return codes
