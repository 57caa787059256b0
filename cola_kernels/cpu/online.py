"""The online layer's time loop in C++."""

import torch

from cola_kernels.cpu.runtime import extension
from cola_kernels.job import Batch, Design, Faults, Model, Results


def run(design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    return extension.run_online(design, models, batch, results, torch.get_num_threads())
