"""The online layer's time loop in Triton."""

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from cola_kernels.gpu import replay, runtime, table
from cola_kernels.gpu.paths import ResidentPath, TiledPath
from cola_kernels.gpu.runtime import count
from cola_kernels.gpu.workspace import Workspace, make_shape
from cola_kernels.job import Batch, Design, Faults, Model, Results

# A long call waits for the GPU this often, so that it stops soon after Ctrl-C or a fault.
STEPS_BETWEEN_CHECKS = 2048


def run(design: Design, models: list[Model], batch: Batch, results: Results, barrier: bool) -> Faults:
    """`barrier` allows the path whose programs wait for each other."""
    like = results.state
    with runtime.on_device(like.device), torch.inference_mode():
        batch, results = batch.per_model(design, len(models)), results.per_model()
        T, B = batch.size(design.tokens)
        M, D, precision = len(models), design.input_size, runtime.precision(like)
        trace = design.cell != "tanh" or any(model.settings.readout_decay for model in models)
        problem = table.Problem(
            design,
            B,
            like.element_size(),
            precision,
            batch.targets is not None,
            results.input_grad is not None,
            trace,
            torch.are_deterministic_algorithms_enabled(),
            runtime.processors(like.device),
            runtime.is_hopper(like.device),
        )
        P = table.choose(problem, barrier)
        if isinstance(P, table.Resident):
            C = make_shape(design, count(B, P.rows) * P.rows, P.width, precision, trace, batch, results)
            try:
                return _run_windows(ResidentPath(C, P, M, T, like), models, batch, results)
            except (OutOfResources, RuntimeError) as error:
                # This GPU, or this process's share of it, is too small. Nothing of the caller's has been written.
                if not isinstance(error, OutOfResources) and "cooperative" not in str(error):
                    raise
            P = table.tiled(problem)

        tiles = P
        C = make_shape(design, count(B, P.rows) * P.rows, 0 if design.tokens else D, precision, trace, batch, results)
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
