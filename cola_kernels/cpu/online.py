"""An online net's time loop in C++."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from cola_kernels.cpu.runtime import extension
from cola_kernels.spec.design import Design, parse
from cola_kernels.spec.online import Batch, Faults, Model, Results

POISON = False  # the tests set it, so that an element which the kernel forgets to write cannot pass by luck


@lru_cache(maxsize=256)
def _read_design(key: str) -> Any:
    return extension.Design(parse(key))


def run(design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    return extension.run_online(_read_design(design.key), models, batch, results, torch.get_num_threads())


def run_short(
    design: Design, model: Model, inputs: Any, targets: Any, state: Any, batch_first: bool
) -> tuple[Tensor, Any, Tensor] | None:
    """A few steps without masks, with the arguments checked and the results made in C++.

    Live streams call one step at a time, where Python's checks and allocations cost several times the step. Returns
    the outputs, the loss (None without targets) and the state. Returns None, having changed nothing, if anything is
    unusual or wrong; the general path then copes with it or explains it.
    """
    known, threads = _read_design(design.key), torch.get_num_threads()
    results = extension.run_online_short(known, [model], inputs, targets, state, batch_first, POISON, threads)
    if results and targets is not None:
        torch.autograd.graph.increment_version(model.learnt(design))
    return results
