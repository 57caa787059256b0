"""One layer of `RNN`: the operators `cola_kernels::rnn_forward` and `::rnn_backward`, joined for autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cola_kernels.ops.backends import NO_CUDA_GRAPH, pick_passes
from cola_kernels.ops.last_step import check_loss_reaches_steps
from cola_kernels.reference import Settings
from cola_kernels.scan_job import GAIN, Cola, Grads, Layer
from cola_kernels.torch_private import is_eager


class Rule(NamedTuple):
    """How the backward pass treats a layer. Without `stats` it is exact."""

    stats: Tensor | None  # [layers * directions, GAIN, H]
    unchecked: Tensor | None  # bool [] on the CPU: no backward pass has shown yet that the loss suits COLA
    layer: int
    settings: Sequence[float]
    track: bool


def _allocate(layer: Layer) -> tuple[Tensor, Tensor]:
    inputs, H = layer.inputs, layer.weights[1].shape[0]
    outputs = inputs.new_empty(*inputs.shape[:-1], layer.directions * H)
    return outputs, inputs.new_empty(layer.directions, layer.rows(), H)


def _allocate_grads(layer: Layer, wanted: Sequence[bool]) -> Grads:
    empty, (H, D) = layer.inputs.new_empty, layer.weights[0].shape
    return Grads(
        empty(*layer.inputs.shape) if wanted[0] else None,
        empty(layer.directions, layer.rows(), H) if wanted[1] else None,
        [empty(*shape) for shape in ((H, D), (H, H), (H,)) * layer.directions] if wanted[2] else None,
    )


def _returned(grads: Grads, like: Tensor) -> tuple[Tensor, ...]:
    """An operator that mutates can return neither None nor a list, so it has eight results, empty where unwanted."""
    tensors = [grads.inputs, grads.h_0, *(grads.weights or ())]
    return tuple(like.new_empty(0) if grad is None else grad for grad in tensors + [None] * (8 - len(tensors)))


def _check_batch_sizes(sizes: Tensor, N: int, B: int) -> None:
    if sizes.dtype != torch.int64 or sizes.dim() != 1 or sizes.sum() != N or sizes[-1] < 1 or sizes[0] != B:
        raise ValueError(f"batch_sizes is {sizes}, expected positive int64 counts that start at {B} and add up to {N}")
    if (sizes[1:] > sizes[:-1]).any():
        raise ValueError(f"batch_sizes is {sizes}, expected counts that never grow; use pack_padded_sequence")


def _forward(layer: Layer, backend: str) -> tuple[Tensor, Tensor]:
    outputs, h_n = _allocate(layer)
    if layer.batch_sizes is not None:
        _check_batch_sizes(layer.batch_sizes, len(outputs), layer.rows())
    if outputs.numel():
        pick_passes(backend, outputs.device).forward(layer, outputs, h_n)
    elif layer.h_0 is None:
        h_n.zero_()
    else:
        h_n.copy_(layer.h_0)
    return outputs, h_n


def _backward(
    layer: Layer,
    backend: str,
    rule: Rule,
    outputs: Tensor,
    g: Tensor | None,
    g_n: Tensor | None,
    wanted: Sequence[bool],
) -> Grads:
    grads = _allocate_grads(layer, wanted)
    if not outputs.numel():
        for grad in _returned(grads, outputs):
            grad.zero_()
        if grads.h_0 is not None and g_n is not None:
            grads.h_0.copy_(g_n)
        return grads

    cola = None
    if rule.stats is not None:
        if rule.unchecked and check_loss_reaches_steps(layer, g, g_n):
            rule.unchecked.zero_()
        stats, first = rule.stats, rule.layer * layer.directions
        if stats.shape[0] > layer.directions:
            stats = stats[first : first + layer.directions]
        _check_stats(stats, (layer.directions, len(GAIN), layer.weights[1].shape[0]), outputs)
        cola = Cola(stats, Settings(*rule.settings), rule.track)
    pick_passes(backend, outputs.device).backward(layer, outputs, g, g_n, cola, grads)
    return grads


def _check_stats(stats: Tensor, shape: tuple[int, ...], like: Tensor) -> None:
    if stats.shape != shape or stats.dtype != like.dtype or stats.device != like.device or not stats.is_contiguous():
        raise ValueError(
            f"the layer's stats are {stats.dtype} {list(stats.shape)} with strides {stats.stride()} on {stats.device}, "
            f"expected contiguous {like.dtype} {list(shape)} on {like.device}; move the whole layer with to()"
        )


_LAYER = "Tensor inputs, Tensor? batch_sizes, Tensor? h_0, Tensor[] weights, int directions, bool relu, str backend"
_RULE = "Tensor(a!)? stats, Tensor(b!)? unchecked, int layer, float[] settings, bool track"
_FIELDS = len(Layer._fields)


@torch.library.custom_op(
    "cola_kernels::rnn_forward", mutates_args=(), schema=f"({_LAYER}) -> (Tensor, Tensor)", tags=NO_CUDA_GRAPH
)
def rnn_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _forward(Layer(*arguments[:_FIELDS]), arguments[_FIELDS])


@torch.library.custom_op(
    "cola_kernels::rnn_backward",
    mutates_args=("stats", "unchecked"),
    schema=f"({_LAYER}, {_RULE}, Tensor outputs, Tensor? g, Tensor? g_n, bool[] wanted) -> (Tensor{', Tensor' * 7})",
    tags=NO_CUDA_GRAPH,
)
def rnn_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """`wanted` has a flag for each field of `Grads`."""
    backend, *rule = arguments[_FIELDS:-4]
    return _returned(_backward(Layer(*arguments[:_FIELDS]), backend, Rule(*rule), *arguments[-4:]), arguments[0])


@rnn_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _allocate(Layer(*arguments[:_FIELDS]))


@rnn_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    return _returned(_allocate_grads(Layer(*arguments[:_FIELDS]), arguments[-1]), arguments[0])


def _detached(layer: Layer) -> Layer:
    h_0 = None if layer.h_0 is None else layer.h_0.detach()
    weights = [weight.detach() for weight in layer.weights]
    return Layer(layer.inputs.detach(), layer.batch_sizes, h_0, weights, layer.directions, layer.relu)


def _infer(layer: Layer, backend: str) -> tuple[Tensor, Tensor]:
    return _forward(layer, backend) if is_eager(layer.inputs) else rnn_forward(*_detached(layer), backend)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: tuple[int, bool, str, int, Sequence[float], bool],
        stats: Tensor | None,
        unchecked: Tensor | None,
        batch_sizes: Tensor | None,
        inputs: Tensor,
        h_0: Tensor | None,
        *weights: Tensor,
    ) -> tuple[Tensor, Tensor]:
        directions, relu, backend = options[:3]
        outputs, h_n = _infer(Layer(inputs, batch_sizes, h_0, list(weights), directions, relu), backend)
        ctx.save_for_backward(outputs, inputs, batch_sizes, h_0, *weights)
        # Not saved with a version check: the backward pass of another call to this layer may move them first.
        ctx.options, ctx.stats, ctx.unchecked = options, stats, unchecked
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return outputs, h_n

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, g_n: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("ck.RNN has no second derivative, so create_graph=True cannot work; use to_torch()")
        outputs, inputs, batch_sizes, h_0, *weights = ctx.saved_tensors
        directions, relu, backend, *rest = ctx.options
        layer, rule = Layer(inputs, batch_sizes, h_0, weights, directions, relu), Rule(ctx.stats, ctx.unchecked, *rest)
        needs = ctx.needs_input_grad
        wanted = [needs[4], needs[5], any(needs[6:])]
        if eager := is_eager(outputs):
            grads = _backward(layer, backend, rule, outputs, g, g_n, wanted)
        else:
            flat = rnn_backward(*_detached(layer), backend, *rule, outputs.detach(), g, g_n, wanted)
            grads = Grads(*(part if want else None for part, want in zip((*flat[:2], flat[2:]), wanted, strict=True)))

        weight_grads: list[Tensor | None] = [None] * len(weights)
        if grads.weights is not None:
            weight_grads = []
            for direction in range(directions):
                grad_xh, grad_hh, grad_bias = grads.weights[3 * direction : 3 * direction + 3]
                # Eager autograd copies a gradient that it is given twice; a compiled graph may hand over two views.
                own = [grad_xh, grad_hh, grad_bias, grad_bias if eager else grad_bias.clone()]
                weight_grads = weight_grads + own[: len(weights) // directions]
        return None, None, None, None, grads.inputs, grads.h_0, *weight_grads


def run(layer: Layer, backend: str, rule: Rule) -> tuple[Tensor, Tensor]:
    """The outputs and h_n."""
    if not torch.is_grad_enabled():
        return _infer(layer, backend)
    options = layer.directions, layer.relu, backend, rule.layer, rule.settings, rule.track
    tensors = rule.stats, rule.unchecked, layer.batch_sizes, layer.inputs, layer.h_0
    return _Differentiable.apply(options, *tensors, *layer.weights)
