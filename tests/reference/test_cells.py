import numpy as np
import pytest
import torch

from cola_kernels.cells import ReLU
from cola_kernels.reference import cells
from tests import torch_cells

CELLS = torch_cells.CELLS | {"relu": ReLU()}


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_a_cells_step_and_its_backward_equal_autograd(cell):
    rows, units, planes = 6, 9, cell.outputs + len(cell.state)
    x, recurrent = torch.randn(2, cell.gates, rows, units, dtype=torch.float64)
    before, by_after = torch.randn(2, planes, rows, units, dtype=torch.float64)
    if cell.has_potential:
        before[0] = before[0] > 0
    p = cell.initial_constants(units).double()[:, None].repeat(1, rows, 1)
    leaves = [leaf.requires_grad_() for leaf in (x, recurrent, before, p)]
    after = torch.stack(torch_cells.step(cell, *leaves))
    expected = torch.autograd.grad(after, leaves, by_after, materialize_grads=True)

    step = cells.step(cell, *(leaf.detach().numpy() for leaf in leaves))
    seed = by_after.numpy().copy()
    seed[: cell.outputs] *= step.slope
    np.testing.assert_allclose(step.after, after.detach(), atol=1e-12)
    for name, actual, wanted in zip(cells.Gradient._fields, step.backward(seed), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-12, err_msg=name)
