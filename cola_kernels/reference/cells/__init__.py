"""The cells' equations, one file each. Arrays end in [rows, units].

Each file has `step(cell, x, recurrent, before, p)`. `x` is the summed inputs, [gates, ...]. For a cell with separate
sums it is W_xh u + b alone, and `recurrent` is W_hh h. `before` is the planes, and `p` the constants, [..., units].
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import numpy as np

from cola_kernels.cells import Cell


class Gradient(NamedTuple):
    """The gradient by each argument of `step`, per row."""

    x: np.ndarray
    recurrent: np.ndarray  # the same as x, unless the sums are separate
    before: np.ndarray  # through the unit alone, and not through W_hh
    p: np.ndarray


class Step(NamedTuple):
    after: np.ndarray  # the planes: the outputs, then the private state
    slope: np.ndarray  # the outputs' derivative by the quantity whose gradient COLA estimates
    # Takes, for each output, its gradient times the slope, and for each private plane what the next step passed back.
    backward: Callable[[np.ndarray], Gradient]


def step(cell: Cell, x: np.ndarray, recurrent: np.ndarray, before: np.ndarray, p: np.ndarray) -> Step:
    """One step of any cell, from W_xh u + b and W_hh h."""
    equations = import_module(f"{__name__}.{cell.kernel}")
    return equations.step(cell, x if cell.separate_sums else x + recurrent, recurrent, before, p)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
