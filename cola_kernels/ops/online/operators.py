"""`cola_kernels::learn` and `cola_kernels::infer`: the time loop as operators that torch.compile can trace."""

from typing import Any

import torch
from torch import Tensor

from cola_kernels.ops.backends import NO_CUDA_GRAPH
from cola_kernels.ops.online.call import Request, allocate, execute, result_shapes
from cola_kernels.ops.online.refusal import refuse_gradient
from cola_kernels.spec.design import Design, parse
from cola_kernels.spec.online import Batch, Model, Results
from cola_kernels.spec.settings import Settings

# The lists hold one model's entries after another's. The fields of Batch and of Request follow the design's key.
_ARGUMENTS = {
    "learnt": "Tensor{}[]",
    "fixed": "Tensor[]",
    "settings": "float[]",
    "layer_lr_ratios": "float[]",
    "design": "str",
    **dict.fromkeys(Batch._fields, "Tensor?"),
    "inputs": "Tensor",
    "per_sequence": "bool",
    **dict.fromkeys(Request._fields, "bool"),
    "backend": "str",
}
_RESULTS = (*Results._fields, "faults")
_SCHEMA = (
    f"({', '.join(f'{kind} {name}' for name, kind in _ARGUMENTS.items())}) -> ({', '.join(['Tensor'] * len(_RESULTS))})"
)


def arguments_of(design: Design, models: list[Model], batch: Batch, request: Request) -> dict[str, Any]:
    """The operators' arguments, by name."""
    fixed = [spec.name for spec in design.tensors if not spec.learnt]
    return {
        "learnt": [tensor.detach() for model in models for tensor in model.learnt(design)],
        "fixed": [model.tensors[name].detach() for model in models for name in fixed],
        "settings": [value for model in models for value in model.settings],
        "layer_lr_ratios": [ratio for model in models for ratio in model.layer_lr_ratios],
        "design": design.key,
        **dict(zip(Batch._fields, batch, strict=True)),
        **dict(zip(Request._fields, request, strict=True)),
    }


def _read(arguments: tuple[Any, ...]) -> tuple[Design, list[Model], Batch, Request]:
    given = dict(zip(_ARGUMENTS, arguments, strict=True))
    design = parse(given["design"])
    learnt, fixed, settings, ratios = (iter(given[name]) for name in ("learnt", "fixed", "settings", "layer_lr_ratios"))
    models = [
        Model(
            {spec.name: next(learnt if spec.learnt else fixed) for spec in design.tensors},
            Settings(**{name: next(settings) for name in Settings._fields}),
            tuple(next(ratios) for _ in design.layers),
        )
        for _ in range(len(given["settings"]) // len(Settings._fields))
    ]
    batch = Batch(**{name: given[name] for name in Batch._fields})
    return design, models, batch, Request(**{name: given[name] for name in Request._fields})


def _returned(results: Results, faults: Tensor | None, count: int) -> tuple[Tensor, ...]:
    """An operator cannot return None, so what was not asked for is empty."""
    if faults is None:
        faults = results.state.new_zeros(count, dtype=torch.int32)
    return *(results.state.new_empty(0) if tensor is None else tensor for tensor in results), faults


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    design, models, batch, request = _read(arguments)
    return _returned(*execute(design, models, batch, request), len(models))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    design, models, batch, request = _read(arguments)
    return _returned(allocate(design, models, batch, request), None, len(models))


def _infer(*arguments: Any) -> tuple[Tensor, ...]:
    if arguments[list(_ARGUMENTS).index("targets")] is not None:
        raise ValueError("cola_kernels::infer takes no targets; call cola_kernels::learn")
    return _real(*arguments)


def _remember_sources(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.sources = [source.shape if isinstance(source, Tensor) and source.requires_grad else None for source in inputs]
    ctx.lists = {index: len(source) for index, source in enumerate(inputs[:2])}


def _refuse_backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    """Registered with the operator, so that a traced or exported net refuses too."""
    zero = refuse_gradient([grad for grad in grads[:-1] if grad is not None], "outputs")
    by_argument: list[Any] = [None if shape is None else zero.expand(shape) for shape in ctx.sources]
    for index, count in ctx.lists.items():
        by_argument[index] = [None] * count
    return tuple(by_argument)


learn = torch.library.custom_op(
    "cola_kernels::learn", _real, mutates_args=("learnt",), schema=_SCHEMA.format("(a!)"), tags=NO_CUDA_GRAPH
)
infer = torch.library.custom_op(
    "cola_kernels::infer", _infer, mutates_args=(), schema=_SCHEMA.format(""), tags=NO_CUDA_GRAPH
)
learn.register_fake(_fake)
infer.register_fake(_fake)
infer.register_autograd(_refuse_backward, setup_context=_remember_sources)


def dispatch(design: Design, models: list[Model], batch: Batch, request: Request) -> tuple[Results, Tensor | None]:
    """As `execute`, through an operator. In learning, the batch must not require grad."""
    operator = infer if batch.targets is None else learn
    returned = dict(zip(_RESULTS, operator(**arguments_of(design, models, batch, request)), strict=True))
    return Results(**{name: returned[name] for name in result_shapes(design, batch, request)}), returned["faults"]
