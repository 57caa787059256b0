"""The online layer's time loop in Triton."""

import torch
from torch import Tensor

from cola_kernels.gpu.common import replay, runtime
from cola_kernels.gpu.common.runtime import count
from cola_kernels.gpu.online import table
from cola_kernels.gpu.online.paths import ResidentPath, TiledPath
from cola_kernels.gpu.online.workspace import Workspace, make_shape
from cola_kernels.job import Batch, Design, Faults, Model, Results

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
        trace=design.cell != "tanh" or any(model.settings.readout_decay for model in models),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        processors=runtime.processors(like.device),
        hopper=runtime.is_hopper(like.device),
    )


def run(path: str, design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    """If the GPU refuses the path's kernels, the error comes before any model has changed."""
    like, problem = results.state, problem_of(design, models, batch, results)
    with runtime.on_device(like.device), torch.inference_mode():
        batch, results = batch.per_model(design, len(models)), results.per_model()
        T, B = batch.size(design.tokens)
        M, P = len(models), table.TILES[path](problem)
        rows = count(B, P.rows) * P.rows
        if isinstance(P, table.Resident):
            C = make_shape(design, rows, P.width, problem.precision, problem.trace, batch, results)
            return _run_windows(ResidentPath(C, P, M, T, like), models, batch, results)

        tiles, width = P, 0 if design.tokens else design.input_size
        C = make_shape(design, rows, width, problem.precision, problem.trace, batch, results)
        with replay.borrow((C, P, M, like.dtype), like.device, lambda: TiledPath(C, tiles, M, like)) as space:
            return _run_windows(space, models, batch, results)


def _run_windows(space: Workspace, models: list[Model], batch: Batch, results: Results) -> Faults:
    faults, captured = space.work.faults, runtime.capturing(space.work.faults.device)
    learnt = space.load(models, batch.state)
    unchanged = space.work.nets.clone() if captured and space.C.learn else None
    T, _ = batch.size(space.C.tokens)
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
    space.finish(results)

    if captured:
        _undo_if_failed(space, unchanged, results)
    codes = faults if captured else faults.tolist()
    if space.C.learn and (captured or not any(codes)):
        torch._foreach_copy_(learnt, space.homes[: len(learnt)])
    return codes


def _undo_if_failed(space: Workspace, unchanged: Tensor | None, results: Results) -> None:
    """A replayed graph cannot raise. It keeps the old weights, and returns NaN in place of garbage."""
    failed = space.work.faults.any()
    if unchanged is not None:
        torch.where(failed, unchanged, space.work.nets, out=space.work.nets)
    for tensor in (results.outputs, results.loss, results.input_grad):
        if tensor is not None:
            tensor.masked_fill_(failed, torch.nan)
