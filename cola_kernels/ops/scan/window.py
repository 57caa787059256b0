"""One window of an online net, as scans and large products. `reference.window` has the same steps.

All that it reads and writes stays at one address, and it never waits for the device, so a CUDA graph can replay it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cola_kernels.cells import LRU, Cell
from cola_kernels.ops.on_device import compare, label_weights
from cola_kernels.ops.scan.direction import Direction, by_recurrent_sum, outputs_in
from cola_kernels.ops.scan.optimizer import Optimizer
from cola_kernels.spec.design import Design
from cola_kernels.spec.online import Batch, Model, Results
from cola_kernels.spec.scan import Scan, Scans, Tape


class _Pass(NamedTuple):
    """What a layer's forward pass leaves for the backward one."""

    direction: Direction
    u: Tensor  # [N, D], or token ids [N]
    h_before: Tensor | None  # [N, H]


class Window:
    """`steps` steps of one model. Rows run on past their lengths, as rows that are not live."""

    def __init__(self, scans: Scans, design: Design, model: Model, batch: Batch, results: Results, steps: int) -> None:
        self.scans, self.design, self.steps, self.rows = scans, design, steps, batch.size(design.tokens)[1]
        self.learning, self.per_sequence = batch.targets is not None, batch.per_sequence
        self.ratios, self.kappa = model.layer_lr_ratios, model.settings.readout_decay
        self.optimizer = Optimizer(design, model, self.learning)
        B, zeros = self.rows, model.tensors["norms"].new_zeros

        # The window's arguments, by their names in a Batch.
        self.staged = {
            "inputs": zeros(steps, B, dtype=torch.long) if design.tokens else zeros(steps, B, design.input_size)
        }
        if self.learning:
            ids = design.loss.ids
            self.staged["targets"] = zeros(steps, B, dtype=torch.long) if ids else zeros(steps, B, design.output_size)
        if batch.resets is not None:
            self.staged["resets"] = zeros(steps, B, dtype=torch.bool)
        if batch.step_weights is not None:
            self.staged["step_weights"] = zeros(steps, B)
        self.lengths, self.t = zeros(B, dtype=torch.long), zeros(steps, 1, dtype=torch.long)  # t counts from 1
        self.lr = zeros(())

        self.planes = [zeros(layer.cell.outputs + len(layer.cell.state), B, layer.units) for layer in design.layers]
        self.r_planes = zeros(2, B, design.layers[-1].outputs)  # r, and a resonator's imaginary part, which stays 0
        self.traces = {
            index: zeros(B, len(layer.cell.traced), layer.trace_planes // len(layer.cell.traced), layer.units)
            for index, layer in enumerate(design.layers)
            if self.learning and design.rule == "eprop" and layer.cell.traced and self.ratios[index]
        }

        self.outputs, self.loss, self.weight = zeros(steps, B, design.outputs), zeros(()), zeros(())
        self.input_grad = None if results.input_grad is None else zeros(steps, B, design.input_size)
        self.hidden = None if results.hidden is None else zeros(len(design.layers), steps, B, design.width)

    def run(self, scored: bool) -> None:
        """Moves the state on by one window. Without `scored`, the caller knows that it has no target."""
        live = self.t <= self.lengths
        resets = self.staged["resets"] & live if "resets" in self.staged else None
        u = self.staged["inputs"].flatten(0, 1)
        u = u.clamp(0, self.design.input_size - 1) if self.design.tokens else u.where(live.view(-1, 1), 0)
        passes = []
        for index in range(len(self.design.layers)):
            passes.append(self._forward(index, u, live, resets))
            u = passes[-1].direction.tape.outputs

        r, leak = self._readout_trace(u, live, resets)
        readout = self.optimizer.tensors["readout"]
        o = torch.addmm(readout[:, -1], r, readout[:, :-1].T)
        torch.where(live[..., None], o.view_as(self.outputs), o.new_zeros(()), out=self.outputs)
        weight = self._backward(passes, leak, r, o, live) if scored else None
        for index, traces in self.traces.items():
            direction, u, h_before = passes[index]
            traces.copy_(direction.moved_traces(traces, h_before, self._dense(u)))
        if weight is not None:
            self.optimizer.update(self.lr * (weight > 0))
        self.t += self.steps

    def _direction(
        self, cell: Cell, units: int, constants: Tensor | None, w_hh: Tensor | None, live: Tensor, resets: Tensor | None
    ) -> Direction:
        N, width = live.numel(), self.scans.saved_width(cell, units) if self.learning else 0
        tape = Tape(self.lr.new_empty(N, cell.outputs * units), self.lr.new_empty(N, width) if width else None)
        scan = Scan(
            cell=cell, units=units, steps=self.steps, rows=self.rows, constants=constants, live=live, resets=resets
        )
        return Direction(self.scans, scan, tape, w_hh)

    def _forward(self, index: int, u: Tensor, live: Tensor, resets: Tensor | None) -> _Pass:
        layer, tensors = self.design.layers[index], self.optimizer.tensors
        cell, W, split = layer.cell, tensors[f"weight_l{index}"], layer.recurrent_rows
        constants = (
            tensors["neurons"][index, : len(cell.constants), : layer.units].contiguous() if cell.constants else None
        )
        direction = self._direction(cell, layer.units, constants, W[:split].T if split else None, live, resets)
        x = W[split:].index_select(0, u).add_(W[-1]) if layer.tokens else torch.addmm(W[-1], u, W[split:-1])
        first_h = outputs_in(cell, self.planes[index]) if split and self.learning else None
        direction.forward(x, self.planes[index])

        h, h_before = direction.tape.outputs, None
        if self.hidden is not None:
            self.hidden[index, :, :, : layer.outputs] = h.view(self.steps, self.rows, -1)
        if first_h is not None:
            h_before = torch.cat([first_h, h[: -self.rows]])
            if resets is not None:
                h_before.masked_fill_(resets.view(-1, 1), 0)
        return _Pass(direction, u, h_before)

    def _readout_trace(self, h: Tensor, live: Tensor, resets: Tensor | None) -> tuple[Tensor, Direction | None]:
        """r = kappa r + (1 - kappa) h is a resonator that does not turn, so the LRU's scan computes it."""
        H = h.shape[1]
        if not self.kappa:
            top = outputs_in(self.design.layers[-1].cell, self.planes[-1])
            torch.where(live[0, :, None], top, self.r_planes[0], out=self.r_planes[0])
            return h, None
        constants = h.new_zeros(2, H)
        constants[0].fill_(math.log(-math.log(self.kappa)))
        leak = self._direction(LRU(), H, constants, None, live, resets)
        leak.forward(h * self._leak_gain(), self.r_planes)
        return leak.tape.outputs[:, :H], leak

    def _leak_gain(self) -> float:
        """Turns the resonator's own gain, sqrt(1 - kappa^2), into 1 - kappa."""
        return math.sqrt((1 - self.kappa) / (1 + self.kappa))

    def _step_weights(self, live: Tensor) -> Tensor:
        design, dtype = self.design, self.lr.dtype
        if "step_weights" in self.staged:
            return self.staged["step_weights"].where(live, 0)
        if not self.per_sequence:
            return live.to(dtype)
        if design.sequence_loss == "last":
            return (self.t == self.lengths).to(dtype)
        return label_weights(self.t, self.lengths.double(), ramp=design.ramp, classes=design.loss.scores).to(dtype)

    def _backward(self, passes: list[_Pass], leak: Direction | None, r: Tensor, o: Tensor, live: Tensor) -> Tensor:
        """Fills the optimiser's gradient, and returns the window's sum of step weights."""
        targets = self.staged["targets"].flatten(0, 1)
        losses, error, w = compare(self.design.loss, o, targets, self._step_weights(live).flatten())
        weight = w.sum()
        self.loss += w @ losses
        self.weight += weight
        e = error * (w / weight.where(weight > 0, 1))[:, None]
        if "readout" in self.optimizer.trained:
            by_readout = self.optimizer.gradients["readout"]
            by_readout[:, :-1], by_readout[:, -1] = e.T @ r, e.sum(0)

        g = e @ self.optimizer.tensors["readout"][:, :-1]
        if leak is not None:
            by_resonators = torch.cat([g, torch.zeros_like(g)], dim=1)
            g = leak.backward(by_resonators, torch.zeros_like(self.r_planes)).d * self._leak_gain()
        for index in reversed(range(len(passes))):
            if self.input_grad is None and not any(self.ratios[: index + 1]):
                break
            d = self._through_layer(index, passes[index], g, live)
            if index or self.input_grad is not None:
                g = d @ self.optimizer.tensors[f"weight_l{index}"][self.design.layers[index].recurrent_rows : -1].T
        if self.input_grad is not None:
            torch.mul(g.view_as(self.input_grad), weight, out=self.input_grad)
        return weight

    def _through_layer(self, index: int, forward: _Pass, g: Tensor, live: Tensor) -> Tensor:
        """From the gradient by a layer's outputs to that by its sums. Fills that by its weight and constants."""
        layer, (direction, u, h_before) = self.design.layers[index], forward
        cell, split = layer.cell, layer.recurrent_rows
        strength, target_rate = cell.rate_target
        if strength:
            visits = live.sum().clamp(min=1)
            g = g + strength * (direction.tape.outputs.sum(0) / visits - target_rate) / visits
        by_planes = torch.zeros_like(self.planes[index])
        deltas = direction.backward(g, by_planes)
        if not self.ratios[index]:
            return deltas.d

        by_W = self.optimizer.gradients[f"weight_l{index}"]
        if h_before is not None:
            torch.mm(h_before.T, by_recurrent_sum(deltas), out=by_W[:split])
        if layer.tokens:
            by_W[split:-1].zero_().index_add_(0, u, deltas.d)
        else:
            torch.mm(u.T, deltas.d, out=by_W[split:-1])
        torch.sum(deltas.d, 0, out=by_W[-1])
        by_constants = None if deltas.constants is None else deltas.constants.sum(1)
        if index in self.traces:
            earlier_W, earlier_constants = direction.credit_before(self.traces[index], by_planes)
            by_W += earlier_W
            by_constants = None if by_constants is None else by_constants + earlier_constants
        if not cell.self_connections:
            by_W[:split].diagonal().zero_()
        if by_constants is not None and self.design.learns_constants(layer):
            self.optimizer.gradients["neurons"][index, : len(by_constants), : layer.units] = by_constants
        return deltas.d

    def _dense(self, u: Tensor) -> Tensor:
        """Token ids as one-hot rows."""
        if u.dim() == 2:
            return u
        return (u[:, None] == torch.arange(self.design.input_size, device=u.device)).to(self.lr.dtype)
