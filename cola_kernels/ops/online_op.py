"""`cola_kernels::learn` and `cola_kernels::infer`: the time loop as operators that torch.compile can trace."""

from typing import Any

import torch
from torch import Tensor

from cola_kernels.job import Batch, Design, Model, Results
from cola_kernels.ops.backends import NO_CUDA_GRAPH, is_eager
from cola_kernels.ops.online import Request, allocate, execute
from cola_kernels.reference import Settings

# The fields of Model, with all models' joined; then those of Design, Batch and Request.
_SCHEMA = (
    "(Tensor{}[] weights, Tensor{}[] stats, Tensor{}[] norms, Tensor[] neurons, float[] settings, "
    "str cell, int input_size, int hidden_size, int output_size, int num_layers, bool tokens, str loss, str update, "
    "Tensor inputs, Tensor? state, Tensor? lengths, Tensor? resets, Tensor? targets, Tensor? step_weights, "
    "Tensor? schedule, bool per_sequence, "
    "str backend, bool batch_first, bool ensemble, bool outputs, bool input_grad, bool activity) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def flatten(design: Design, models: list[Model], batch: Batch, request: Request) -> tuple[Any, ...]:
    """The operators' arguments."""
    return (
        [weight.detach() for model in models for weight in model.weights],
        [model.stats for model in models],
        [model.norms for model in models],
        [model.neurons for model in models if model.neurons is not None],
        [value for model in models for value in model.settings],
        *design,
        *(field.detach() if isinstance(field, Tensor) else field for field in batch),
        *request,
    )


def _unflatten(
    weights: list[Tensor], stats: list[Tensor], norms: list[Tensor], neurons: list[Tensor], settings: Any, *rest: Any
) -> tuple[Design, list[Model], Batch, Request]:
    fields = iter(rest)
    design, batch, request = (kind(*(next(fields) for _ in kind._fields)) for kind in (Design, Batch, Request))
    w, s = len(weights) // len(stats), len(Settings._fields)
    models = [
        Model(
            weights[m * w : (m + 1) * w],
            stats[m],
            norms[m],
            neurons[m] if neurons else None,
            Settings(*settings[m * s : (m + 1) * s]),
        )
        for m in range(len(stats))
    ]
    return design, models, batch, request  # type: ignore[return-value]


def _returned(results: Results, faults: Tensor | None, count: int) -> tuple[Tensor, ...]:
    """An operator cannot return None, so what was not asked for is empty."""
    if faults is None:
        faults = results.state.new_zeros(count, dtype=torch.int32)
    return *(results.state.new_empty(0) if tensor is None else tensor for tensor in results), faults


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    return _returned(*execute(*_unflatten(*arguments)), len(arguments[1]))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    return _returned(allocate(*_unflatten(*arguments)), None, len(arguments[1]))


def _infer(*arguments: Any) -> tuple[Tensor, ...]:
    if _unflatten(*arguments)[2].targets is not None:
        raise ValueError("cola_kernels::infer takes no targets; call cola_kernels::learn")
    return _real(*arguments)


learn = torch.library.custom_op(
    "cola_kernels::learn",
    _real,
    mutates_args=("weights", "stats", "norms"),
    schema=_SCHEMA.format("(a!)", "(b!)", "(c!)"),
    tags=NO_CUDA_GRAPH,
)
infer = torch.library.custom_op(
    "cola_kernels::infer", _infer, mutates_args=(), schema=_SCHEMA.format("", "", ""), tags=NO_CUDA_GRAPH
)
learn.register_fake(_fake)
infer.register_fake(_fake)


def run(design: Design, models: list[Model], batch: Batch, request: Request) -> tuple[Results, Tensor | None]:
    """As `execute`, through the operators unless the call is eager."""
    if is_eager(batch.inputs):
        return execute(design, models, batch, request)
    learning = batch.targets is not None
    *tensors, faults = (learn if learning else infer)(*flatten(design, models, batch, request))
    spiking = request.activity and design.cell != "tanh"
    wanted = (True, request.outputs, learning, request.input_grad, request.activity, spiking)
    return Results(*(tensor if want else None for tensor, want in zip(tensors, wanted, strict=True))), faults  # type: ignore[arg-type]
