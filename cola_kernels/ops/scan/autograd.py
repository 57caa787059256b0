"""One layer for autograd. An eager call skips the operators, which cost several times as much as a small step."""

from typing import Any

import torch
from torch import Tensor

from cola_kernels.ops.scan import call, operators
from cola_kernels.ops.scan.call import Options
from cola_kernels.spec.scan import Incoming, Layer, Results, Wanted, Weights
from cola_kernels.torch_private import apply_directly, in_forward_mode, is_eager, outside_graphs

_SLOTS = len(Weights._fields)


def run(layer: Layer, options: Options) -> Results:
    """One layer's results, joined to the graph of its arguments."""
    if in_forward_mode():
        operators.refuse_forward_mode()
    eager, keep = is_eager(layer.inputs), torch.is_grad_enabled()
    if eager and not keep:
        return call.forward(layer, options.backend, False)
    if not eager and options.handover is not None:
        return _run_outside_graphs(layer, options)
    if not eager and not (keep and options.stats is not None and _is_compiling_to_run()):
        return operators.forward(layer, options, keep)

    weights = layer.weights[0] if len(layer.weights) == 1 else (*layer.weights[0], *layer.weights[1])
    arguments = (layer, options, eager), layer.inputs, *layer.state, *weights
    outputs, *state = apply_directly(_Differentiable, *arguments) if eager else _Differentiable.apply(*arguments)
    traces = None if layer.traces is None else state.pop()
    return Results(outputs, state, None, traces)


def _is_compiling_to_run() -> bool:
    """Only in a Function can torch.compile keep the statistics for the backward pass without a version check."""
    return torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()


@outside_graphs
def _run_outside_graphs(layer: Layer, options: Options) -> Results:
    """A graph cannot hold a backward pass that writes to a result of its forward pass, as the handover is."""
    if not is_eager(layer.inputs):
        raise NotImplementedError('a call with traces under rule="cola" cannot be traced or exported; use rule="bptt"')
    return run(layer, options)


class _Differentiable(torch.autograd.Function):
    """Takes the layer's differentiable tensors once more, one by one, for autograd to see."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Layer, Options, bool], *tensors: Tensor | None) -> tuple[Tensor, ...]:
        layer, options, eager = job
        if eager:
            outputs, state, saved, traces = call.forward(layer, options.backend, True in ctx.needs_input_grad)
            ctx.set_materialize_grads(False)
        else:
            outputs, state, saved, traces = operators.forward(layer, options, True)
        ctx.save_for_backward(outputs, saved, layer.batch_sizes, layer.traces, *tensors)
        # The statistics are not saved with a version check: another call's backward pass may move them first.
        ctx.job = layer.cell, layer.units, layer.rows, len(layer.state), options
        if traces is None:
            return outputs, *state
        ctx.mark_non_differentiable(traces)
        return outputs, *state, traces

    @staticmethod
    def backward(ctx: Any, by_outputs: Tensor | None, *by_rest: Tensor | None) -> tuple[Tensor | None, ...]:
        operators.refuse_second_derivative()
        cell, units, rows, planes, options = ctx.job
        outputs, saved, batch_sizes, traces, inputs, *rest = ctx.saved_tensors
        weights = [Weights(*rest[first : first + _SLOTS]) for first in range(planes, len(rest), _SLOTS)]
        layer = Layer(cell, units, rows, inputs, batch_sizes, rest[:planes], weights, traces)

        needs = ctx.needs_input_grad
        wanted = Wanted(needs[1], True in needs[2 : 2 + planes], True in needs[2 + planes :])
        incoming = Incoming(by_outputs, list(by_rest if traces is None else by_rest[:-1]))
        backward = call.backward if is_eager(outputs) else operators.backward
        by_inputs, by_state, by_weights = backward(layer, options, Results(outputs, [], saved), incoming, wanted)

        grads: list[Tensor | None] = [None] * len(rest)
        if by_state is not None:
            grads[: len(by_state)] = by_state
        if by_weights is not None:
            grads[planes:] = by_weights[0] if len(by_weights) == 1 else (*by_weights[0], *by_weights[1])
        return None, by_inputs, *grads
