"""`reference.pooled.run` in C++."""

import numpy as np
import torch

from cola_kernels.cpu.runtime import extension
from cola_kernels.spec.pooled import PooledNet


def run(net: PooledNet, inputs: np.ndarray, lengths: np.ndarray, state: np.ndarray, pools: np.ndarray) -> None:
    extension.run_pooled(net, inputs, lengths, state, pools, torch.get_num_threads())
