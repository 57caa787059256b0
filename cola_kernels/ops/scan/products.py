"""A layer's passes as torch's large matrix products around a back end's scans."""

from typing import NamedTuple

import torch
from torch import Tensor

from cola_kernels.cells import Cell
from cola_kernels.ops.scan.checks import checked
from cola_kernels.ops.scan.direction import Direction, by_recurrent_sum, outputs_in, planes_of
from cola_kernels.spec.scan import (
    Cola,
    Deltas,
    Grads,
    Incoming,
    Layer,
    Results,
    Scan,
    Scans,
    Signal,
    Tape,
    Wanted,
    Weights,
)


class Products(NamedTuple):
    scans: Scans

    def saved_width(self, cell: Cell, units: int) -> int:
        return self.scans.saved_width(cell, units)

    def signal(self, job: Signal) -> None:
        self.scans.signal(job)

    def forward(self, layer: Layer, keep: bool) -> Results:
        layer = checked(layer)
        cell, u, count = layer.cell, layer.inputs.flatten(0, -2), len(layer.weights)
        outputs = u.new_empty(*layer.inputs.shape[:-1], count * cell.outputs * layer.units)
        width = self.saved_width(cell, layer.units) if keep or layer.traces is not None else 0
        saved = u.new_empty(count, len(u), width) if width else None
        finals, traces = [], None
        with torch.no_grad(), torch.autocast(u.device.type, enabled=False):
            for index, direction in enumerate(self._directions(layer, outputs, saved)):
                weights = layer.weights[index]
                planes = _planes(layer, layer.state, index)
                direction.forward(torch.nn.functional.linear(u, weights.w_xh, _bias(layer, weights)), planes)
                finals.append([outputs_in(cell, planes), *planes[cell.outputs :]])
                if layer.traces is not None:
                    traces = direction.moved_traces(layer.traces, _h_before(layer, direction), u)
        state = [torch.stack(parts) for parts in zip(*finals, strict=True)]
        return Results(outputs, state, saved if keep else None, traces)

    def backward(self, layer: Layer, results: Results, incoming: Incoming, cola: Cola | None, wanted: Wanted) -> Grads:
        layer = checked(layer)
        u, count = layer.inputs.flatten(0, -2), len(layer.weights)
        g = [None] * count if incoming.outputs is None else _halves(incoming.outputs.contiguous(), count)
        stats = None if cola is None else cola.stats.clone()
        by_inputs = layer.inputs.new_zeros(layer.inputs.shape) if wanted.inputs else None
        by_state, by_weights = [], []
        total: Tensor | float = 0.0
        with torch.autocast(u.device.type, enabled=False):
            for index, direction in enumerate(self._directions(layer, results.outputs, results.saved)):
                weights, places = layer.weights[index], _places(layer, direction.scan.reverse)
                planes = _planes(layer, incoming.state, index)
                if cola is None or stats is None:
                    deltas = direction.backward(g[index], planes)
                else:
                    whole = _with_final(g[index], planes[0], direction.tape.outputs, places)
                    deltas = direction.cola(whole, cola._replace(stats=stats[index]))
                    total = total + deltas.d.sum()
                    planes = torch.zeros_like(planes[:1])

                if by_inputs is not None:
                    by_inputs.flatten(0, -2).addmm_(deltas.d, weights.w_xh)
                if wanted.state:
                    by_h = outputs_in(layer.cell, planes)
                    if weights.w_hh is not None:
                        by_h.addmm_(by_recurrent_sum(deltas)[places.first], weights.w_hh)
                    by_state.append([by_h, *planes[layer.cell.outputs :]])
                if wanted.weights:
                    by_weights.append(_by_weights(layer, index, direction, places, deltas, planes))

        if cola is not None and stats is not None and cola.track:
            torch.where((total + stats.sum()).isfinite(), stats, cola.stats, out=cola.stats)
        state = [torch.stack(parts) for parts in zip(*by_state, strict=True)]
        return Grads(by_inputs, state if wanted.state else None, by_weights if wanted.weights else None)

    def _directions(self, layer: Layer, outputs: Tensor, saved: Tensor | None) -> list[Direction]:
        steps, starts = len(layer.inputs), None
        if layer.batch_sizes is not None:
            steps = len(layer.batch_sizes)
            starts = torch.nn.functional.pad(layer.batch_sizes.cumsum(0), (1, 0)).to(outputs.device)
        directions = []
        for index, half in enumerate(_halves(outputs, len(layer.weights))):
            weights = layer.weights[index]
            scan = Scan(
                cell=layer.cell,
                units=layer.units,
                steps=steps,
                rows=layer.rows,
                constants=_constants(layer, weights),
                starts=starts,
                reverse=index == 1,
            )
            tape = Tape(half, None if saved is None else saved[index])
            directions.append(Direction(self.scans, scan, tape, weights.w_hh))
        return directions


class _Places(NamedTuple):
    """Indices into a packed sequence, in one direction's forward order."""

    first: slice | Tensor  # each row's first step
    last: slice | Tensor
    earlier: slice | Tensor  # all pairs of neighbouring steps
    later: slice | Tensor


def _places(layer: Layer, reverse: bool) -> _Places:
    N, B, sizes = layer.inputs.shape[:-1].numel(), layer.rows, layer.batch_sizes
    if sizes is None:
        places = _Places(slice(B), slice(N - B, N), slice(N - B), slice(B, N))
    else:
        rows = torch.arange(B, device="cpu")
        lengths = torch.searchsorted(-sizes, -rows)
        last = (sizes.cumsum(0) - sizes)[lengths - 1] + rows
        earlier = torch.arange(B, N, device="cpu") - sizes[:-1].repeat_interleave(sizes[1:])
        places = _Places(slice(B), last.to(layer.inputs.device), earlier.to(layer.inputs.device), slice(B, N))
    return _Places(places.last, places.first, places.later, places.earlier) if reverse else places


def _halves(sequence: Tensor, directions: int) -> list[Tensor]:
    return list(sequence.flatten(0, -2).chunk(directions, dim=1))


def _planes(layer: Layer, state: list[Tensor] | list[Tensor | None], index: int) -> Tensor:
    """One direction's, from a state or its gradient in which any part may be missing."""
    sizes = [layer.cell.outputs * layer.units] + [layer.units] * len(layer.cell.state)
    h, *private = (
        layer.inputs.new_zeros(layer.rows, size) if part is None else part[index]
        for part, size in zip(state or [None] * len(sizes), sizes, strict=True)
    )
    return planes_of(layer.cell, h, private)


def _biases_in_b_hh(layer: Layer, weights: Weights) -> int:
    """The rest of its entries are constants."""
    return (layer.cell.gates - (len(layer.cell.constants) if weights.constants is None else 0)) * layer.units


def _bias(layer: Layer, weights: Weights) -> Tensor | None:
    if weights.b_xh is None or weights.b_hh is None:
        return weights.b_xh
    bias, count = weights.b_xh.clone(), _biases_in_b_hh(layer, weights)
    bias[:count] += weights.b_hh[:count]
    return bias


def _constants(layer: Layer, weights: Weights) -> Tensor | None:
    if weights.constants is not None or not layer.cell.constants:
        return weights.constants
    if weights.b_hh is None:
        return weights.w_xh.new_zeros(len(layer.cell.constants), layer.units)
    return weights.b_hh[_biases_in_b_hh(layer, weights) :].view(-1, layer.units)


def _h_before(layer: Layer, direction: Direction) -> Tensor | None:
    """For one direction over unpacked inputs."""
    if direction.w_hh is None:
        return None
    outputs = direction.tape.outputs
    first = layer.state[0][0] if layer.state else torch.zeros_like(outputs[: layer.rows])
    return torch.cat([first, outputs[: -layer.rows]])


def _with_final(g: Tensor | None, by_final_h: Tensor, outputs: Tensor, places: _Places) -> Tensor:
    whole = outputs.new_zeros(outputs.shape) if g is None else g.clone(memory_format=torch.contiguous_format)
    whole[places.last] += by_final_h
    return whole


def _by_weights(
    layer: Layer, index: int, direction: Direction, places: _Places, deltas: Deltas, by_planes: Tensor
) -> Weights:
    weights, d_recurrent = layer.weights[index], by_recurrent_sum(deltas)
    w_xh, bias, w_hh = deltas.d.T @ layer.inputs.flatten(0, -2), deltas.d.sum(0), None
    constants = bias.new_zeros(0, layer.units) if deltas.constants is None else deltas.constants.sum(1)
    if weights.w_hh is not None:
        w_hh = d_recurrent[places.later].T @ direction.tape.outputs[places.earlier]
        if layer.state:
            w_hh.addmm_(d_recurrent[places.first].T, layer.state[0][index])
    if layer.traces is not None:
        earlier, earlier_constants = direction.credit_before(layer.traces, by_planes)
        w_xh += earlier[-1 - w_xh.shape[1] : -1].T
        bias += earlier[-1]
        constants += earlier_constants
        if w_hh is not None:
            w_hh += earlier[: w_hh.shape[1]].T

    biases = _biases_in_b_hh(layer, weights)
    return Weights(
        w_xh=w_xh,
        w_hh=w_hh,
        b_xh=None if weights.b_xh is None else bias,
        b_hh=None if weights.b_hh is None else torch.cat([bias[:biases], constants.flatten()[: len(bias) - biases]]),
        constants=None if weights.constants is None else constants,
    )
