"""One call of a ConvRNN: allocates its results, picks the back end and raises its faults."""

import math

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from cola_kernels.cpu import conv as cpu
from cola_kernels.cpu.runtime import claim
from cola_kernels.ops import on_device
from cola_kernels.ops.backends import on_cpp, pick_backend
from cola_kernels.ops.conv import encoders, native_loop, oracle
from cola_kernels.ops.conv.torch_loop import TorchLoop
from cola_kernels.ops.online.call import Request
from cola_kernels.ops.online.faults import check_values, diverged
from cola_kernels.spec.checks import check_memory
from cola_kernels.spec.conv import ConvModel, shapes
from cola_kernels.spec.design import STATE, Design
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, Batch, Results
from cola_kernels.torch_private import is_eager


def allocate(model: ConvModel, batch: Batch, images: Tensor, size: tuple[int, ...], request: Request) -> Results:
    """`size` is the maps' (Y, X)."""
    like, (T, B), H = model.tensors["norms"], batch.inputs.shape[:2], model.head.width
    outputs = (T, B, model.head.outputs) if request.outputs else None
    if like.is_cpu:
        # A step holds about as many maps as two states, and a few copies of its images.
        maps = 3 * len(STATE) * B * math.prod(size) * H + 4 * math.prod(images.shape[-4:])
        count = maps + math.prod(outputs or [0]) + (images.numel() if request.input_grad else 0)
        check_memory("the maps and results", count * like.itemsize, "use fewer rows or steps, or smaller images")
    return Results(
        state=like.new_empty(len(STATE), B, *size, H).movedim(1, 3),
        outputs=None if outputs is None else like.new_empty(outputs),
        loss=None if batch.targets is None else like.new_empty(()),
        input_grad=like.new_zeros(images.shape) if request.input_grad else None,
    )


def check_model(model: ConvModel, encoder: nn.Module, feature_channels: int, learning: bool) -> None:
    """Makes sure that the tensors fit, and can be updated where they live."""
    like = model.tensors["norms"]
    for name, shape in shapes(model.head, feature_channels).items():
        tensor = model.tensors.get(name)
        if tensor is None:
            raise ValueError(
                f"{name!r} is no longer a Parameter or buffer of the layer, so it cannot be updated in place; "
                "remove the pruning or parametrisation"
            ) from None
        overlaps = any(extent > 1 and not stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.shape != shape or tensor.dtype != like.dtype or tensor.device != like.device or overlaps:
            raise ValueError(
                f"{name} is {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()} on {tensor.device}, "
                f"expected {like.dtype} {list(shape)} on {like.device}; give it new values with copy_()"
            ) from None
    if not learning:
        return
    lead = sum(tensor.numel() for tensor in encoders.averaged_tensors(encoder))
    norms = sum(encoders.norm_sizes(encoder))
    if norms != len(model.tensors["encoder_norms"]) or (
        model.head.averaged and lead != len(model.tensors["encoder_lead"])
    ):
        raise ValueError("the encoder's layers have changed since the ConvRNN was made; make a new ConvRNN") from None


def _on_backend(
    model: ConvModel, encoder: nn.Module, batch: Batch, images: Tensor, results: Results, backend: str, features: int
) -> int | Tensor:
    picked = pick_backend(backend, images.device)
    layers = encoders.kernel_layers(encoder, bool(model.encoder_lr_ratio)) if is_eager(images) else None
    if picked == "cpp" and layers is not None:
        fault = on_cpp(cpu, images.device).run(model._replace(encoder=layers), batch, images, results)
        if fault is not None:
            return fault
    check_model(model, encoder, features, batch.targets is not None)
    if picked == "reference" and layers is not None:
        return oracle.run(model._replace(encoder=layers), batch, images, results)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        if picked == "cpp" and images.is_cpu and is_eager(images) and native_loop.can_run(model):
            return native_loop.NativeLoop(model, batch, images, results).run(encoder)
        return TorchLoop(model, batch, images, results, backend).run(encoder)


def raise_fault(fault: int | Tensor, head: Design, batch: Batch, images: Tensor, batch_first: bool) -> None:
    code = int(fault)
    if code == BAD_INPUT:
        check_values(batch, head, batch_first, images)
        raise ValueError("the call held a value out of range, which has since been overwritten; nothing was changed")
    if code == DIVERGED:
        raise diverged([])


def execute(
    model: ConvModel, encoder: nn.Module, batch: Batch, images: Tensor, shape: tuple[int, ...], request: Request
) -> tuple[Results, Tensor | None]:
    """Runs the loop and raises on a fault. During CUDA graph capture it returns the fault's code instead.

    `shape` is that of one image's features: (F, Y, X).
    """
    learning = batch.targets is not None
    with torch.inference_mode(False):  # the loop in torch fills them outside that mode
        results = allocate(model, batch, images, shape[1:], request)
    if 0 in batch.inputs.shape[:2]:
        results.fill_for_no_steps(batch.state)
        return results, None

    with claim([model.tensors["norms"]], learning):
        fault = _on_backend(model, encoder, batch, images, results, request.backend, shape[0])
    if learning:
        increment_version([*model.tensors.values(), *encoder.parameters()])
    if isinstance(fault, Tensor) and on_device.is_capturing(fault):
        return results, fault
    raise_fault(fault, model.head, batch, images, request.batch_first)
    return results, None
