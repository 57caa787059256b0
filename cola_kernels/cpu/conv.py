"""ConvRNN's time loop in C++."""

import torch
from torch import Tensor

from cola_kernels.cpu.runtime import extension
from cola_kernels.spec.conv import ConvModel
from cola_kernels.spec.online import Batch, Results


def run(model: ConvModel, batch: Batch, images: Tensor, results: Results, showing: Tensor | None = None) -> int | None:
    """Returns None, having done nothing, if the model's tensors lack the shapes, types or layout that it needs.

    `showing` is filled as `spec.conv.SHOWING` says, if any step is scored.
    """
    return extension.run_conv(model, batch, images, results, showing, torch.get_num_threads())
