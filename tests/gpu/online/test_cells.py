"""Each cell's forward, slope and backward against the reference."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from cola_kernels import cells
from cola_kernels.gpu.cells import backward, kernel_of, slope_of, step
from cola_kernels.reference import cells as reference
from tests.support import TOLERANCE, TRITON, assert_close

CELLS = [
    *cells.NAMES.values(),
    cells.ReLU(),
    cells.Tanh(recurrent=False),
    cells.LRU(memory=1e6),
    cells.LIF(adaptive=True, threshold=0.3, reset="zero", surrogate="boxcar", surrogate_width=0.7),
    cells.LIF(threshold=0.3, surrogate="fast_sigmoid", recurrent=False),
    cells.LIF(reset="zero", surrogate="arctan", surrogate_width=0.7),
]


@triton.jit
def take(at, COUNT: tl.constexpr):
    tiles = ()
    for index in tl.static_range(COUNT):
        tiles += (tl.load(at + index * 64 + tl.arange(0, 64)),)
    return tiles


@triton.jit
def put(at, tiles):
    for index in tl.static_range(len(tiles)):
        tl.store(at + index * 64 + tl.arange(0, 64), tiles[index])
    return at + len(tiles) * 64


@triton.jit
def both_ways(x, recurrent, before, p, after, results, CELL: tl.constexpr):
    G: tl.constexpr = CELL.entry.gates
    unit = step(take(x, G), take(recurrent, G), take(before, CELL.planes), take(p, CELL.constants), CELL)
    tl.static_assert(len(unit.saved) == CELL.saved)
    gradient = backward(unit, take(after, CELL.planes), CELL)
    at = put(put(results, unit.after), (slope_of(unit, CELL),))
    put(put(put(put(at, gradient.x), gradient.recurrent), gradient.before), gradient.p)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.kernel)
def test_a_step_and_its_derivatives_match_the_reference(cell, dtype):
    kernel = kernel_of(cell)
    x, recurrent = torch.randn(2, cell.gates, 64)
    before, after = torch.randn(2, kernel.planes, 64)
    given = x, recurrent * cell.has_recurrence, before, cell.initial_constants(64), after
    expected = reference.step(cell, *(each.double().numpy() for each in given[:4]))
    expected = np.vstack([expected.after, expected.slope, *expected.backward(after.double().numpy())])
    results = TRITON.tensor(torch.full(expected.shape, torch.nan), dtype=dtype)
    both_ways[(1,)](*(TRITON.tensor(each, dtype=dtype) for each in given), results, kernel)
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        assert_close(actual, wanted, TOLERANCE[dtype] * 10, f"tile {index}")
