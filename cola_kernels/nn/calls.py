"""The part of `learn` and `forward` that a single net and an ensemble share."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from cola_kernels.cpu.online import run_short
from cola_kernels.nn.arguments import from_numpy
from cola_kernels.nn.base import CapturedResult, Result
from cola_kernels.ops.online.call import Request, execute
from cola_kernels.ops.online.faults import raise_faults
from cola_kernels.ops.online.operators import dispatch
from cola_kernels.ops.online.refusal import refuse_gradient
from cola_kernels.spec.design import Design
from cola_kernels.spec.online import Batch, Model, Results
from cola_kernels.torch_private import in_forward_mode, is_eager


class LossOfInputs(torch.autograd.Function):
    """Joins a loss to the inputs' graph, through the gradient that the time loop has already formed."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, loss: Tensor, input_grad: Tensor) -> Tensor:
        ctx.save_for_backward(input_grad)
        ctx.shape = inputs.shape
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("an online net's loss has no second derivative, so create_graph=True cannot work")
        (input_grad,) = ctx.saved_tensors
        grad = grad.reshape(grad.shape + (1,) * (input_grad.dim() - grad.dim()))
        return (grad * input_grad).sum_to_size(ctx.shape), None, None


class WithoutDerivative(torch.autograd.Function):
    """A copy of `result`, which depends on `source`. A gradient that reaches it raises instead of being lost."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor, cause: str) -> Tensor:
        ctx.shape, ctx.cause = source.shape, cause
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, refuse_gradient([grad], ctx.cause).expand(ctx.shape), None


def as_given(tensor: Tensor | None, batch_first: bool) -> Any:
    """[..., T, B, n] in the caller's order."""
    return tensor.transpose(-3, -2) if batch_first and tensor is not None else tensor


def try_short(
    design: Design, model: Model, inputs: Any, targets: Any, state: Any, batch_first: bool, backend: str
) -> tuple[Tensor, Any, Tensor] | None:
    """The quick way for a few steps on the CPU, where it applies: see `cpu.online.run_short`."""
    if backend not in ("auto", "cpp") or torch.compiler.is_compiling() or not model.tensors["norms"].is_cpu:
        return None
    if type(inputs) is np.ndarray:
        inputs = from_numpy("inputs", inputs)
    if type(targets) is np.ndarray:
        targets = from_numpy("targets", targets)
    if not is_eager(inputs) or inputs.requires_grad or in_forward_mode():
        return None
    if getattr(state, "requires_grad", False) or getattr(targets, "requires_grad", False):
        return None
    return run_short(design, model, inputs, targets, state, batch_first)


def cut_from_history(inputs: Tensor, batch: Batch) -> Batch:
    """Refuses tangents, and cuts the state from an earlier call's graph."""
    if in_forward_mode():
        tensors = [part for part in (inputs, *batch) if isinstance(part, Tensor)]
        if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise NotImplementedError("an online net has no forward-mode derivative; use the modules of to_torch()")
    state = batch.state
    if state is not None and state.requires_grad and not torch.compiler.is_compiling() and _comes_from_a_net(state):
        return batch._replace(state=state.detach())
    return batch


def _prepared(design: Design, batch: Batch) -> Batch:
    """Also gives the state the planes that this call has."""
    batch = cut_from_history(batch.inputs, batch)
    state = batch.state
    if state is None:
        return batch
    missing = design.state_shape(0, batch.targets is not None)[1] - state.shape[-3]
    if missing:
        state = torch.nn.functional.pad(state, (0, 0, 0, 0, 0, missing))  # a negative amount cuts the traces off
    return batch if state is batch.state else batch._replace(state=state)


def _comes_from_a_net(state: Tensor) -> bool:
    maker = type(state.grad_fn).__name__
    return "cola_kernels" in maker or WithoutDerivative.__name__ in maker


def _requiring_grad(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and tensor.requires_grad and torch.is_grad_enabled()]


def join_to_graph(inputs: Tensor, batch: Batch, results: Results, batch_first: bool) -> Result:
    """The loss gets its derivative by the inputs. Any other derivative of a result raises when it is asked for."""
    others = _requiring_grad(batch.targets, batch.state, batch.step_weights)
    sources = _requiring_grad(inputs) + others
    loss: Any = results.loss
    outputs, state = as_given(results.outputs, batch_first), results.state
    if results.input_grad is not None:
        loss = LossOfInputs.apply(inputs, loss, results.input_grad)
    if others and loss is not None:
        loss = WithoutDerivative.apply(loss, others[0], "loss")
    if sources and outputs is not None:
        outputs = WithoutDerivative.apply(outputs, sources[0], "outputs")
    if sources and loss is None:
        state = WithoutDerivative.apply(state, sources[0], "outputs")
    return Result(outputs, loss, state)


def learn(design: Design, models: list[Model], batch: Batch, request: Request) -> Result:
    if batch.targets is None:
        raise TypeError("targets is None; to run without learning, call the layer itself")
    batch = _prepared(design, batch)
    inputs = batch.inputs
    if _requiring_grad(inputs):
        request = request._replace(input_grad=True)
    if is_eager(inputs):
        results, faults = execute(design, models, batch, request)
    else:
        detached = Batch(*(part.detach() if isinstance(part, Tensor) else part for part in batch))  # type: ignore[arg-type]
        results, faults = dispatch(design, models, detached, request)

    result = join_to_graph(inputs, batch, results, request.batch_first)
    if faults is None or torch.compiler.is_compiling():
        return result
    result = CapturedResult(*result)
    result.raise_faults = partial(raise_faults, faults, design, models, batch, request.batch_first)
    return result


def infer(design: Design, models: list[Model], batch: Batch, request: Request) -> Results:
    batch = _prepared(design, batch)
    direct = is_eager(batch.inputs) and not _requiring_grad(batch.inputs, batch.state)
    results, _ = (execute if direct else dispatch)(design, models, batch, request)
    return results
