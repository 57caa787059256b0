"""Eligibility traces: E, the derivative of a unit's traced planes c by its own weights and constants.

They follow c from step to step through the unit alone, and never through W_hh. Here they move at every step, as
E <- A E + X z. The kernels get the same result with one pass over E per window.
"""

import numpy as np

from cola_kernels.reference.network import Activity
from cola_kernels.spec.design import Design, Layer


def traces_of(design: Design, state: np.ndarray, index: int) -> np.ndarray:
    """A view of one layer's, [traced planes * (Z G + constants), rows, units]."""
    layer = design.layers[index]
    return state[index, design.planes : design.planes + layer.trace_planes, :, : layer.units]


def move_traces(layer: Layer, traces: np.ndarray, activity: Activity) -> None:
    z, step, _ = activity
    traced, split = layer.cell.traced, layer.recurrent_rows
    if not traced:
        return
    old = np.array(np.split(traces, len(traced)))
    for plane, new in zip(traced, np.split(traces, len(traced)), strict=True):
        seed = np.zeros_like(step.after)
        seed[plane] = 1
        X, X_recurrent, A, P = step.backward(seed)
        by_weights = [(X_recurrent if row < split else X) * z[:, row, None] for row in range(z.shape[1])]
        new[:] = np.einsum("sbi,sebi->ebi", A[list(traced)], old) + np.concatenate([*by_weights, P])


def credit_before(layer: Layer, traces: np.ndarray, by_planes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradients by the weight and by the constants, from that by the planes which the traces describe."""
    traced, (Z, columns) = layer.cell.traced, layer.weight_shape
    count = Z * layer.cell.gates
    E = traces.reshape(len(traced), count + len(layer.cell.constants), *traces.shape[1:])
    credit = np.einsum("sbi,sebi->ei", by_planes[list(traced)], E)
    return credit[:count].reshape(Z, columns), credit[count:]
