"""The part of `learn` and `forward` that a single net and an ensemble share."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cola_kernels.cpu.online import run_short
from cola_kernels.job import Batch, Design, Model, Results
from cola_kernels.nn.arguments import from_numpy
from cola_kernels.nn.base import CapturedResult, Result
from cola_kernels.ops.backends import is_eager
from cola_kernels.ops.faults import raise_faults
from cola_kernels.ops.online import Request
from cola_kernels.ops.online_op import run


class LossOfInputs(torch.autograd.Function):
    """Joins a loss to the inputs' graph, through the gradient that the time loop has already formed."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, loss: Tensor, input_grad: Tensor) -> Tensor:
        ctx.save_for_backward(input_grad)
        ctx.shape = inputs.shape
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (input_grad,) = ctx.saved_tensors
        grad = grad.reshape(grad.shape + (1,) * (input_grad.dim() - grad.dim()))
        return (grad * input_grad).sum_to_size(ctx.shape), None, None


def as_given(tensor: Tensor | None, batch_first: bool) -> Any:
    """[..., T, B, n] in the caller's order."""
    return tensor.transpose(-3, -2) if batch_first and tensor is not None else tensor


def try_short(
    design: Design, model: Model, inputs: Any, targets: Any, state: Any, batch_first: bool, backend: str
) -> tuple[Tensor, Any, Tensor] | None:
    """The quick way for a few steps on the CPU, where it applies: see `cpu.online.run_short`."""
    if backend not in ("auto", "cpp") or torch.compiler.is_compiling() or not model.stats.is_cpu:
        return None
    if type(inputs) is np.ndarray:
        inputs = from_numpy("inputs", inputs)
    if type(targets) is np.ndarray:
        targets = from_numpy("targets", targets)
    if not is_eager(inputs) or inputs.requires_grad:
        return None
    return run_short(design, model, inputs, targets, state, batch_first)


def learn(design: Design, models: list[Model], batch: Batch, request: Request) -> Result:
    if batch.targets is None:
        raise TypeError("targets is None; to run without learning, call the layer itself")
    if batch.inputs.requires_grad and torch.is_grad_enabled():
        request = request._replace(input_grad=True)
    results, faults = run(design, models, batch, request)
    loss: Any = results.loss
    if request.input_grad:
        loss = LossOfInputs.apply(batch.inputs, loss, results.input_grad)
    outputs = as_given(results.outputs, request.batch_first)
    if faults is None or torch.compiler.is_compiling():
        return Result(outputs, loss, results.state)
    result = CapturedResult(outputs, loss, results.state)
    result.raise_faults = partial(raise_faults, faults, design, batch, request.batch_first)
    return result


def infer(design: Design, models: list[Model], batch: Batch, request: Request) -> Results:
    return run(design, models, batch, request)[0]
