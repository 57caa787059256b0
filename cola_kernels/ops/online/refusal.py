"""Derivatives that an online net does not have. Asking for one raises, so that none is silently 0."""

import torch
from torch import Tensor

from cola_kernels.ops.backends import NO_CUDA_GRAPH

_MESSAGES = {
    "outputs": (
        "an online net's outputs and state have no derivative, so what feeds the net would get no gradient through "
        "them. Train it with learn(...).loss.backward(), use ck.Recurrent for a head or a loss of your own, or "
        "detach() the net's inputs or outputs"
    ),
    "loss": (
        "an online net's loss has a derivative by its inputs alone, but the targets, state or step_weights require "
        "grad too; detach() them"
    ),
}


@torch.library.custom_op("cola_kernels::refuse_gradient", mutates_args=(), tags=NO_CUDA_GRAPH)
def refuse_gradient(grads: list[Tensor], cause: str) -> Tensor:
    """Returns a 0 if all of `grads` are 0, as a compiled graph's are for results that nothing used."""
    if any(grad.any() for grad in grads):
        raise RuntimeError(_MESSAGES[cause])
    return grads[0].new_zeros(())


@refuse_gradient.register_fake
def _(grads: list[Tensor], cause: str) -> Tensor:
    return grads[0].new_empty(())
