"""The cells, linearised: how a small change to the state travels one step."""

from torch import Tensor

# The change to h; in a spiking cell, those to the spikes, the potential and the adaptation.
Tangent = tuple[Tensor, ...]


def tangent_parts(neurons: Tensor | None) -> int:
    return 1 if neurons is None else 3


def advance(tangent: Tangent, dx: Tensor, slope: Tensor, neurons: Tensor | None) -> Tangent:
    """`dx` is the change to this step's summed input, W_hh tangent[0] included. `neurons` is [..., 5, H]."""
    if neurons is None:
        return (slope * dx,)
    lam, beta, a, b, threshold = neurons.split(1, dim=-2)
    ds, dv, dw = tangent
    dw = beta * dw + a * dv + b * ds
    dv = lam * (dv - threshold * ds) + (1 - lam) * (dx - dw)
    return slope * dv, dv, dw
