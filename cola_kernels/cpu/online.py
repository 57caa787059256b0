"""The online layer's time loop in C++."""

from typing import Any

import torch
from torch import Tensor

from cola_kernels.cpu.runtime import extension
from cola_kernels.job import Batch, Design, Faults, Model, Results


def run(design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    return extension.run_online(design, models, batch, results, torch.get_num_threads())


def run_short(
    design: Design, model: Model, inputs: Any, targets: Any, state: Any, batch_first: bool
) -> tuple[Tensor, Any, Tensor] | None:
    """A few steps of one layer without masks, with the arguments checked and the results made in C++.

    Live streams call one step at a time, where Python's checks and allocations cost several times the step. Returns
    the outputs, the loss (None without targets) and the state. Returns None, having changed nothing, if anything is
    unusual or wrong; the general path then copes with it or explains it.
    """
    results = extension.run_online_short(design, [model], inputs, targets, state, batch_first, torch.get_num_threads())
    if results and targets is not None:
        torch.autograd.graph.increment_version([*model.weights, model.stats, model.norms])
    return results
