"""The online layer's time loop: one call of a back end, eagerly or as a torch.library operator."""

from functools import cache, partial
from importlib import import_module
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version

from cola_kernels.cpu import online as cpu
from cola_kernels.job import NORMS, STATE_ROWS, STATS, Batch, Design, Faults, Model, Results
from cola_kernels.ops import oracle
from cola_kernels.ops.backends import on_cpp, pick_backend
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
    cell, D, H, K, L, tokens, _, _ = design
    _, _, ensemble, outputs, input_grad, activity = request
    T, B = batch.size(tokens)
    empty = partial(models[0].stats.new_empty, len(models)) if ensemble else models[0].stats.new_empty
    return Results(
        empty(L, STATE_ROWS[cell], B, H),
        empty(T, B, K) if outputs else None,
        None if batch.targets is None else empty() if ensemble else empty(size=()),
        empty(T, B, D) if input_grad else None,
        empty(L, T, B, H) if activity else None,
        empty(L, T, B, H) if activity and cell != "tanh" else None,
    )


@cache
def _model_shapes(design: Design) -> list[tuple[int, ...]]:
    L, H = design.num_layers, design.hidden_size
    neurons = [] if design.cell == "tanh" else [(L, 4, H)]
    return [*design.weight_shapes(), (L, len(STATS), H), (len(NORMS) + L,), *neurons]


def check_models(design: Design, models: list[Model]) -> None:
    """Makes sure that the tensors can be updated where they live."""
    dtype, device = models[0].stats.dtype, models[0].stats.device
    for weights, stats, norms, neurons, _ in models:
        tensors = (*weights, stats, norms) if neurons is None else (*weights, stats, norms, neurons)
        for tensor, shape in zip(tensors, _model_shapes(design), strict=True):
            if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
                raise ValueError(
                    f"a weight or buffer is {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on "
                    f"{tensor.device}, expected contiguous {dtype} {list(shape)} on {device}; "
                    "give it new values with copy_() instead of replacing it"
                ) from None


def _run_backend(design: Design, models: list[Model], batch: Batch, results: Results, backend: str) -> Faults:
    picked = pick_backend(backend, results.state.device)
    if picked == "cpp":
        try:
            return on_cpp(cpu, results.state.device).run(design, models, batch, results)
        except (TypeError, ValueError):  # the extension checks the models faster, but cannot say what to do
            check_models(design, models)
            raise
    check_models(design, models)
    if picked == "triton":
        barrier = backend == "triton"  # "auto" leaves out the grid barrier until it has passed on a real GPU
        return import_module("cola_kernels.gpu.choice").run(design, models, batch, results, barrier)
    return oracle.run(design, models, batch, results)


def execute(design: Design, models: list[Model], batch: Batch, request: Request) -> tuple[Results, Tensor | None]:
    """Runs the loop and raises on a fault. During CUDA graph capture it returns the fault codes instead."""
    changed: list[Tensor] = []
    for weights, stats, norms, _, _ in models if batch.targets is not None else ():
        changed += (*weights, stats, norms)
    if len(changed) > 4 and len({tensor.data_ptr() for tensor in changed}) < len(changed):
        raise ValueError("two layers or members share a weight or buffer, so an update would be lost; give each a copy")

    results = allocate(design, models, batch, request)
    if not batch.inputs.numel():
        for tensor in results:
            if tensor is not None:
                tensor.zero_()
        if batch.state is not None:
            results.state.copy_(batch.state.detach())
        return results, None

    faults = _run_backend(design, models, batch, results, request.backend)
    if isinstance(faults, list):
        raise_faults(faults, design, batch, request.batch_first)
    increment_version(changed)
    return results, None if isinstance(faults, list) else faults
