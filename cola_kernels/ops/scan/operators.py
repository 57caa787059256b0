"""`cola_kernels::rnn_forward` and `::rnn_backward`: a layer's passes as operators, for graphs to hold.

The first has its derivative registered, so a traced or exported layer has it too.
"""

import json
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cola_kernels import cells
from cola_kernels.ops.backends import NO_CUDA_GRAPH, pick_passes
from cola_kernels.ops.scan import call
from cola_kernels.ops.scan.call import Options
from cola_kernels.spec.scan import Grads, Incoming, Layer, Results, Wanted, Weights
from cola_kernels.spec.settings import Settings
from cola_kernels.torch_private import in_forward_mode

# `weights` holds the tensors of each direction's Weights in turn, and `present` says which fields those are.
_LAYER = {
    "inputs": "Tensor",
    "state": "Tensor[]",
    "weights": "Tensor[]",
    "present": "int[]",
    "batch_sizes": "Tensor?",
    "traces": "Tensor?",
    "stats": "Tensor?",
    "cell": "str",
    "units": "int",
    "backend": "str",
    "training": "bool",
    "depth": "int",
    "settings": "float[]",
}
_FORWARD = _LAYER | {"keep": "bool"}
_BACKWARD = _LAYER | {
    "stats": "Tensor(a!)?",
    "outputs": "Tensor",
    "saved": "Tensor?",
    "by_outputs": "Tensor?",
    "by_state": "Tensor[]",
    "wanted": "bool[]",
}
# An operator that mutates can return neither None nor a list. So it returns this many gradients, the spare ones empty.
_MOST_GRADS = 2 + max(len(cell.state) for cell in cells.NAMES.values()) + 2 * len(Weights._fields)


def refuse_forward_mode() -> None:
    if in_forward_mode():
        raise NotImplementedError(
            "the recurrent layers have no forward-mode derivative, so they cannot run inside torch.func.jvp or a "
            "dual_level; use to_torch(), or call the layer outside"
        )


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("the layer has no second derivative, so create_graph=True cannot work; use to_torch()")


def forward(layer: Layer, options: Options, keep: bool) -> Results:
    """As `call.forward`, and differentiable."""
    outputs, *state, saved, traces = rnn_forward(**_arguments(layer, options), keep=keep)
    return Results(outputs, state, saved if saved.dim() == 3 else None, None if layer.traces is None else traces)


def backward(layer: Layer, options: Options, results: Results, incoming: Incoming, wanted: Wanted) -> Grads:
    """As `call.backward`."""
    zeros = call.allocate(layer, None, False).state
    flat = rnn_backward(
        **_arguments(layer, options, detach=True),
        outputs=results.outputs.detach(),
        saved=results.saved,
        by_outputs=incoming.outputs,
        by_state=[zero.zero_() if part is None else part for part, zero in zip(incoming.state, zeros, strict=True)],
        wanted=list(wanted),
    )
    found = iter(flat)
    return Grads(
        next(found) if wanted.inputs else None,
        [next(found) for _ in layer.state[: _differentiable_planes(layer, options)]] if wanted.state else None,
        _unflattened(list(found), _present(layer), len(layer.weights)) if wanted.weights else None,
    )


def _present(layer: Layer) -> list[int]:
    """Not bools, since torch.jit.trace takes no list of those."""
    return [int(weight is not None) for weight in layer.weights[0]]


def _flattened(weights: list[Weights]) -> list[Tensor]:
    return [weight for direction in weights for weight in direction if weight is not None]


def _unflattened(tensors: list[Tensor], present: list[int], directions: int) -> list[Weights]:
    found = iter(tensors)
    return [Weights._make(next(found) if given else None for given in present) for _ in range(directions)]


def _differentiable_planes(layer: Layer, options: Options) -> int:
    return len(layer.state) if options.stats is None else 1


def _arguments(layer: Layer, options: Options, detach: bool = False) -> dict[str, Any]:
    return {
        "inputs": layer.inputs.detach() if detach else layer.inputs,
        "state": [part.detach() if detach else part for part in layer.state],
        "weights": [weight.detach() if detach else weight for weight in _flattened(layer.weights)],
        "present": _present(layer),
        "batch_sizes": layer.batch_sizes,
        "traces": layer.traces,
        "stats": options.stats,
        "cell": options.cell_key,
        "units": layer.units,
        "backend": options.backend,
        "training": options.training,
        "depth": options.depth,
        "settings": list(options.settings),
    }


@lru_cache(maxsize=256)
def _cell(key: str) -> cells.Cell:
    return cells.resolve(json.loads(key))


def _read(given: dict[str, Any]) -> tuple[Layer, Options]:
    inputs, state, weights, present = given["inputs"], given["state"], given["weights"], given["present"]
    layer = Layer(
        cell=_cell(given["cell"]),
        units=given["units"],
        rows=state[0].shape[1] if state else inputs.shape[1],
        inputs=inputs,
        batch_sizes=given["batch_sizes"],
        state=list(state),
        weights=_unflattened(weights, present, len(weights) // sum(present)),
        traces=given["traces"],
    )
    plain = {name: given[name] for name in ("backend", "training", "stats", "depth")}
    return layer, Options(cell_key=given["cell"], settings=Settings(*given["settings"]), **plain)


def _listed(results: Results) -> list[Tensor]:
    rest = [results.outputs.new_empty(0) if tensor is None else tensor for tensor in (results.saved, results.traces)]
    return [results.outputs, *results.state, *rest]


def _forward(*arguments: Any) -> list[Tensor]:
    refuse_forward_mode()
    given = dict(zip(_FORWARD, arguments, strict=True))
    layer, options = _read(given)
    return _listed(call.forward(layer, options.backend, given["keep"]))


def _fake_forward(*arguments: Any) -> list[Tensor]:
    given = dict(zip(_FORWARD, arguments, strict=True))
    layer, options = _read(given)
    device = layer.inputs.device
    passes = None if device.type == "meta" else pick_passes(options.backend, device)
    return _listed(call.allocate(layer, passes, given["keep"]))


def _padded(grads: Grads, layer: Layer, options: Options) -> tuple[Tensor, ...]:
    state = (grads.state or [])[: _differentiable_planes(layer, options)]
    tensors = [*([] if grads.inputs is None else [grads.inputs]), *state, *_flattened(grads.weights or [])]
    return *tensors, *(layer.inputs.new_empty(0) for _ in range(_MOST_GRADS - len(tensors)))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    given = dict(zip(_BACKWARD, arguments, strict=True))
    layer, options = _read(given)
    results, incoming = Results(given["outputs"], [], given["saved"]), Incoming(given["by_outputs"], given["by_state"])
    return _padded(call.backward(layer, options, results, incoming, Wanted(*given["wanted"])), layer, options)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    given = dict(zip(_BACKWARD, arguments, strict=True))
    layer, options = _read(given)
    return _padded(call.allocate_grads(layer, Wanted(*given["wanted"])), layer, options)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    """The statistics are not saved with a version check: another call's backward pass may move them first."""
    ctx.given = given = dict(zip(_FORWARD, inputs, strict=True))
    state, weights = given.pop("state"), given.pop("weights")
    tensors = [given.pop(name) for name in ("inputs", "batch_sizes", "traces")]
    ctx.planes = len(state)
    ctx.save_for_backward(output[0], output[-2], *tensors, *state, *weights)
    ctx.mark_non_differentiable(*output[-2:])


def _differentiate(ctx: Any, by_results: list[Tensor | None]) -> tuple[Any, ...]:
    refuse_second_derivative()
    outputs, saved, inputs, batch_sizes, traces, *lists = ctx.saved_tensors
    state, weights = lists[: ctx.planes], lists[ctx.planes :]
    tensors = {"inputs": inputs, "batch_sizes": batch_sizes, "traces": traces, "state": state, "weights": weights}
    layer, options = _read(ctx.given | tensors)
    if not ctx.given["keep"]:  # the graph was recorded under no_grad
        saved = rnn_forward(**_arguments(layer, options, detach=True), keep=True)[-2]

    needs = dict(zip(_FORWARD, ctx.needs_input_grad, strict=True))
    wanted = Wanted(needs["inputs"], any(needs["state"]), any(needs["weights"]))
    results = Results(outputs, [], saved if saved.dim() == 3 else None)
    grads = backward(layer, options, results, Incoming(by_results[0], by_results[1:-2]), wanted)
    by_state = grads.state or []
    by_argument = {
        "inputs": grads.inputs,
        "state": [*by_state, *[None] * (len(state) - len(by_state))],
        "weights": [None] * len(weights) if grads.weights is None else _flattened(grads.weights),
    }
    return tuple(by_argument.get(name) for name in _FORWARD)


def _schema(arguments: dict[str, str], results: str) -> str:
    return f"({', '.join(f'{kind} {name}' for name, kind in arguments.items())}) -> {results}"


rnn_forward = torch.library.custom_op(
    "cola_kernels::rnn_forward", _forward, mutates_args=(), schema=_schema(_FORWARD, "Tensor[]"), tags=NO_CUDA_GRAPH
)
rnn_backward = torch.library.custom_op(
    "cola_kernels::rnn_backward",
    _backward,
    mutates_args=("stats",),
    schema=_schema(_BACKWARD, f"({', '.join(['Tensor'] * _MOST_GRADS)})"),
    tags=NO_CUDA_GRAPH,
)
rnn_forward.register_fake(_fake_forward)
rnn_backward.register_fake(_fake_backward)
rnn_forward.register_autograd(_differentiate, setup_context=_remember)
