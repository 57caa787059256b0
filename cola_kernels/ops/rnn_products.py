"""A layer's passes as torch's large matrix products around a back end's scans.

Every product writes to `out=` or in place, which autocast leaves alone.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cola_kernels.scan_job import Cola, Grads, Layer, Scan, Scans


class _Places(NamedTuple):
    """Indices into a packed sequence, in one direction's forward order."""

    first: slice | Tensor  # each row's first step
    last: slice | Tensor
    earlier: slice | Tensor  # all pairs of neighbouring steps
    later: slice | Tensor

    def reversed(self) -> "_Places":
        return _Places(self.last, self.first, self.later, self.earlier)


def _places(layer: Layer, N: int) -> _Places:
    B, sizes = layer.rows(), layer.batch_sizes
    if sizes is None:
        return _Places(slice(B), slice(N - B, N), slice(N - B), slice(B, N))
    rows = torch.arange(B, device="cpu")
    lengths = torch.searchsorted(-sizes, -rows)
    last = (sizes.cumsum(0) - sizes)[lengths - 1] + rows
    earlier = torch.arange(B, N, device="cpu") - sizes[:-1].repeat_interleave(sizes[1:])
    return _Places(slice(B), last.to(layer.inputs.device), earlier.to(layer.inputs.device), slice(B, N))


def _scans(layer: Layer) -> list[Scan]:
    if layer.batch_sizes is None:
        T, starts = len(layer.inputs), None
    else:
        T = len(layer.batch_sizes)
        starts = torch.nn.functional.pad(layer.batch_sizes.cumsum(0), (1, 0)).to(layer.inputs.device)
    return [Scan(T, layer.rows(), starts, bool(direction), layer.relu) for direction in range(layer.directions)]


def _by_direction(tensor: Tensor, layer: Layer) -> tuple[Tensor, ...]:
    return tensor.flatten(0, -2).chunk(layer.directions, dim=1)


class Products(NamedTuple):
    scans: Scans

    def signal(self, *arguments: Any) -> None:
        self.scans.signal(*arguments)

    def forward(self, layer: Layer, outputs: Tensor, h_n: Tensor) -> None:
        u = layer.inputs.flatten(0, -2)
        if layer.h_0 is None:
            h_n.zero_()
        else:
            h_n.copy_(layer.h_0)
        for direction, (scan, x) in enumerate(zip(_scans(layer), _by_direction(outputs, layer), strict=True)):
            w_xh, w_hh, *biases = layer.weights_of(direction)
            if biases:
                torch.addmm(biases[0] + biases[1], u, w_xh.T, out=x)
            else:
                torch.mm(u, w_xh.T, out=x)
            self.scans.forward_scan(scan, x, w_hh, h_n[direction])

    def backward(
        self, layer: Layer, outputs: Tensor, g: Tensor | None, g_n: Tensor | None, cola: Cola | None, grads: Grads
    ) -> None:
        deltas = torch.zeros_like(outputs) if g is None else g.clone(memory_format=torch.contiguous_format)
        stats = None if cola is None else cola.stats.clone() if cola.track else cola.stats
        u = layer.inputs.flatten(0, -2)
        places = _places(layer, len(u))
        parts = zip(_scans(layer), _by_direction(deltas, layer), _by_direction(outputs, layer), strict=True)
        for direction, (scan, delta, h) in enumerate(parts):
            w_xh, w_hh, *_ = layer.weights_of(direction)
            first, last, earlier, later = places.reversed() if scan.reverse else places
            if g_n is not None:
                delta[last] += g_n[direction]
            if cola is None or stats is None:
                self.scans.bptt_scan(scan, delta, h, w_hh)
            else:
                self.scans.cola_scan(scan, delta, h, stats[direction], cola.settings, cola.track)

            if grads.inputs is not None:
                grads.inputs.flatten(0, -2).addmm_(delta, w_xh, beta=direction)
            if grads.h_0 is not None:
                torch.mm(delta[first], w_hh, out=grads.h_0[direction])
            if grads.weights is not None:
                grad_xh, grad_hh, grad_bias = grads.weights[3 * direction : 3 * direction + 3]
                torch.mm(delta.T, u, out=grad_xh)
                torch.mm(delta[later].T, h[earlier], out=grad_hh)
                if layer.h_0 is not None:
                    grad_hh.addmm_(delta[first].T, layer.h_0[direction])
                torch.sum(delta, 0, out=grad_bias)

        if cola is not None and stats is not None and cola.track:
            finite = (deltas.sum() + stats.sum()).isfinite()
            torch.where(finite, stats, cola.stats, out=cola.stats)
