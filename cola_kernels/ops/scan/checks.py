"""Names what is wrong with a layer's tensors. The errors have the types that torch's own layers raise."""

import torch
from torch import Tensor

from cola_kernels.spec.design import GAIN
from cola_kernels.spec.scan import Layer, Weights


def checked(layer: Layer) -> Layer:
    """The same call, with its tensors laid out as a back end reads them."""
    cell, U, B, like = layer.cell, layer.units, layer.rows, layer.weights[0].w_xh
    H, D, sums, directions = cell.outputs * U, layer.inputs.shape[-1], cell.gates * U, len(layer.weights)

    def read(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape != shape:
            raise RuntimeError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)}")
        check_like(name, tensor, like)
        return tensor.resolve_neg().contiguous()

    def read_weights(weights: Weights) -> Weights:
        if (weights.w_hh is None) == cell.has_recurrence:
            raise RuntimeError(f"the weights do not suit the cell {cell}")
        shapes = (sums, D), (sums, H), (sums,), (sums,), (len(cell.constants), U)
        pairs = zip(weights, shapes, strict=True)
        return Weights._make(None if weight is None else read("a weight", weight, shape) for weight, shape in pairs)

    check_like("input", layer.inputs, like)
    if layer.batch_sizes is not None:
        _check_batch_sizes(layer.batch_sizes, len(layer.inputs), B)
    sizes = [H] + [U] * len(cell.state) if layer.state else []
    traced = B, len(cell.traced), (H * cell.has_recurrence + D + 1) * cell.gates + len(cell.constants), U
    return layer._replace(
        inputs=layer.inputs.resolve_neg(),
        batch_sizes=None if layer.batch_sizes is None else layer.batch_sizes.contiguous(),
        state=[read("hx", part, (directions, B, size)) for part, size in zip(layer.state, sizes, strict=True)],
        weights=[read_weights(weights) for weights in layer.weights],
        traces=None if layer.traces is None else read("traces", layer.traces, traced),
    )


def check_like(name: str, tensor: Tensor, weight: Tensor) -> None:
    if tensor.device != weight.device:
        device = weight.device
        raise RuntimeError(f"{name} is on {tensor.device}, expected {device} like the layer; use {name}.to('{device}')")
    if tensor.dtype != weight.dtype:
        dtype = weight.dtype
        raise ValueError(f"{name} is {tensor.dtype}, expected the weights' dtype, {dtype}; use {name}.to({dtype})")


def check_stats(stats: Tensor, layer: Layer) -> None:
    shape, like = (len(layer.weights), len(GAIN), layer.units), layer.inputs
    if stats.shape != shape or stats.dtype != like.dtype or stats.device != like.device or not stats.is_contiguous():
        raise ValueError(
            f"the layer's stats are {stats.dtype} {list(stats.shape)} with strides {stats.stride()} on {stats.device}, "
            f"expected contiguous {like.dtype} {list(shape)} on {like.device}; move the whole layer with to()"
        )


def _check_batch_sizes(sizes: Tensor, N: int, B: int) -> None:
    if sizes.dtype != torch.int64 or sizes.dim() != 1 or sizes.sum() != N or sizes[-1] < 1 or sizes[0] != B:
        raise ValueError(f"batch_sizes is {sizes}, expected positive int64 counts that start at {B} and add up to {N}")
    if (sizes[1:] > sizes[:-1]).any():
        raise ValueError(f"batch_sizes is {sizes}, expected counts that never grow; use pack_padded_sequence")
