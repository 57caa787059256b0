"""The online layer's time loop: one call of a back end, eagerly or as a torch.library operator."""

from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from cola_kernels.cpu import online as cpu
from cola_kernels.job import NORMS, STATS, Batch, Design, Faults, Model, Results
from cola_kernels.ops import oracle
from cola_kernels.ops.backends import pick_backend
from cola_kernels.ops.faults import raise_faults


class Request(NamedTuple):
    """Where a call runs and what it returns."""

    backend: str
    batch_first: bool  # how errors name a position
    ensemble: bool  # results lead with the models' axis
    outputs: bool = True
    input_grad: bool = False
    activity: bool = False


def allocate(design: Design, models: list[Model], batch: Batch, request: Request) -> Results:
    T, B = batch.size(design.tokens)
    empty = models[0].stats.new_empty
    M = (len(models),) if request.ensemble else ()
    activity = (*M, design.num_layers, T, B, design.hidden_size) if request.activity else None
    return Results(
        empty(*M, *design.state_shape(B)),
        empty(*M, T, B, design.output_size) if request.outputs else None,
        None if batch.targets is None else empty(M),
        empty(*M, T, B, design.input_size) if request.input_grad else None,
        empty(activity) if activity else None,
        empty(activity) if activity and design.cell != "tanh" else None,
    )


@cache
def _model_shapes(design: Design) -> list[tuple[int, ...]]:
    L, H = design.num_layers, design.hidden_size
    neurons = [] if design.cell == "tanh" else [(L, 4, H)]
    return [*design.weight_shapes(), (L, len(STATS), H), (len(NORMS) + L,), *neurons]


def check_models(design: Design, models: list[Model]) -> list[Tensor]:
    """Makes sure that the tensors can be updated where they live, and returns them."""
    dtype, device = models[0].stats.dtype, models[0].stats.device
    changed: list[Tensor] = []
    for weights, stats, norms, neurons, _ in models:
        changed += (*weights, stats, norms)
        tensors = (*weights, stats, norms) if neurons is None else (*weights, stats, norms, neurons)
        for tensor, shape in zip(tensors, _model_shapes(design), strict=True):
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
                raise ValueError(
                    f"a weight or buffer is {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on "
                    f"{tensor.device}, expected contiguous {dtype} {list(shape)} on {device}; "
                    "give it new values with copy_() instead of replacing it"
                )
    if len(changed) > 4 and len({tensor.data_ptr() for tensor in changed}) < len(changed):
        raise ValueError("two layers or members share a weight or buffer, so an update would be lost; give each a copy")
    return changed


def execute(design: Design, models: list[Model], batch: Batch, request: Request) -> tuple[Results, Tensor | None]:
    """Runs the loop and raises on a fault. During CUDA graph capture it returns the fault codes instead."""
    changed = check_models(design, models)
    results = allocate(design, models, batch, request)
    if not batch.inputs.numel():
        for tensor in results:
            if tensor is not None:
                tensor.zero_()
        if batch.state is not None:
            results.state.copy_(batch.state.detach())
        return results, None

    backend = pick_backend(request.backend, results.state.device)
    faults: Faults
    if backend == "cpp":
        faults = cpu.run(design, models, batch, results)
    elif backend == "triton":
        faults = import_module("cola_kernels.gpu.online").run(design, models, batch, results)
    else:
        faults = oracle.run(design, models, batch, results)

    captured = isinstance(faults, Tensor) and faults.is_cuda and torch.cuda.is_current_stream_capturing()
    if not captured:
        raise_faults(faults, design, batch, request.batch_first)
    if batch.targets is not None:
        torch.autograd.graph.increment_version(changed)
    return results, faults if captured else None  # type: ignore[return-value]
