"""One call of an online net: allocates its results, picks the back end and raises its faults."""

import math
from importlib import import_module
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version

from cola_kernels.cpu import online as cpu
from cola_kernels.cpu.runtime import claim
from cola_kernels.ops.backends import on_cpp, pick_backend
from cola_kernels.ops.online import oracle
from cola_kernels.ops.online.faults import raise_faults
from cola_kernels.spec.checks import check_memory
from cola_kernels.spec.design import Design
from cola_kernels.spec.online import Batch, Faults, Model, Results


class Request(NamedTuple):
    """Where a call runs and what it returns."""

    backend: str
    batch_first: bool  # how errors name a position
    ensemble: bool  # results lead with the models' axis
    outputs: bool = True
    input_grad: bool = False
    activity: bool = False


def result_shapes(design: Design, batch: Batch, request: Request) -> dict[str, tuple[int, ...]]:
    """Those of the results that the call has, for one model."""
    T, B = batch.size(design.tokens)
    learning = batch.targets is not None
    shapes: dict[str, tuple[int, ...]] = {"state": design.state_shape(B, learning)}
    if request.outputs:
        shapes["outputs"] = T, B, design.outputs
    if learning:
        shapes["loss"] = ()
    if request.input_grad:
        shapes["input_grad"] = T, B, design.input_size
    if request.activity:
        shapes["hidden"] = len(design.layers), T, B, design.width
    if request.activity and design.has_potentials:
        shapes["potentials"] = shapes["hidden"]
    return shapes


def allocate(design: Design, models: list[Model], batch: Batch, request: Request) -> Results:
    like = models[0].tensors["norms"]
    lead = (len(models),) if request.ensemble else ()
    shapes = result_shapes(design, batch, request)
    return Results(**{name: like.new_empty(lead + shape) for name, shape in shapes.items()})


def check_models(design: Design, models: list[Model], learning: bool) -> None:
    """Makes sure that the tensors can be updated where they live."""
    like = models[0].tensors["norms"]
    for model in models:
        for spec in design.tensors:
            tensor = model.tensors.get(spec.name)
            if tensor is None:
                raise ValueError(
                    f"{spec.name!r} is no longer a Parameter or buffer of the layer, so it cannot be updated in place; "
                    "remove the pruning or parametrisation"
                ) from None
            alike = tensor.dtype == like.dtype and tensor.device == like.device
            if tensor.shape != spec.shape or not alike or not tensor.is_contiguous():
                raise ValueError(
                    f"{spec.name} is {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on "
                    f"{tensor.device}, expected contiguous {like.dtype} {list(spec.shape)} on {like.device}; "
                    "give it new values with copy_() instead of replacing it"
                ) from None
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for model in models for tensor in model.learnt(design))
    if learning and any(start + size > following for (start, size), (following, _) in pairwise(spans)):
        raise ValueError(
            "two layers or members share a weight or buffer, so an update would be lost; give each a copy"
        ) from None


def _check_room(design: Design, models: list[Model], batch: Batch, request: Request) -> None:
    like = models[0].tensors["norms"]
    if like.is_cpu:
        shapes = result_shapes(design, batch, request)
        size = sum(map(math.prod, shapes.values())) * len(models) * like.itemsize
        if design.trace_planes and batch.targets is not None:
            check_memory("the traces and results", size, 'use fewer rows, inputs or units, or rule="bptt"')
        check_memory("the results", size, "use fewer rows or steps in a call, or return_outputs=False")


def _on_backend(design: Design, models: list[Model], batch: Batch, results: Results, backend: str) -> Faults:
    device, learning = results.state.device, batch.targets is not None
    picked = pick_backend(backend, device)
    if picked == "cpp" and device.type == "cpu":
        try:
            return cpu.run(design, models, batch, results)
        except (TypeError, ValueError):  # the extension checks the models faster, but cannot say what to do
            check_models(design, models, learning)
            raise
    check_models(design, models, learning)
    with claim([model.tensors["norms"] for model in models], learning):
        if picked == "cpp":
            return on_cpp(cpu, device).run(design, models, batch, results)
        if picked == "triton":
            return import_module("cola_kernels.ops.paths.online").run(design, models, batch, results, backend)
        return oracle.run(design, models, batch, results)


def execute(design: Design, models: list[Model], batch: Batch, request: Request) -> tuple[Results, Tensor | None]:
    """Runs the loop and raises on a fault. During CUDA graph capture it returns the fault codes instead."""
    _check_room(design, models, batch, request)
    results = allocate(design, models, batch, request)
    if not batch.inputs.numel():
        results.fill_for_no_steps(batch.state)
        return results, None

    faults = _on_backend(design, models, batch, results, request.backend)
    if isinstance(faults, list):
        raise_faults(faults, design, models, batch, request.batch_first)
    if batch.targets is not None:
        increment_version([tensor for model in models for tensor in model.learnt(design)])
    return results, None if isinstance(faults, list) else faults
