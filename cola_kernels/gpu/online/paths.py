"""Launches a window's steps, on the resident kernel or on the tiled ones."""

import torch
from torch import Tensor

from cola_kernels.gpu.common import runtime
from cola_kernels.gpu.common.replay import GRAPH_STEPS, Replays
from cola_kernels.gpu.common.runtime import count, launch
from cola_kernels.gpu.online import resident, tiled_forward, tiled_learn
from cola_kernels.gpu.online.exchange import COUNTER_STRIDE, SLOTS, Exchange
from cola_kernels.gpu.online.layout import Shape
from cola_kernels.gpu.online.table import Resident, Tiled
from cola_kernels.gpu.online.workspace import Shapes, Workspace, layer_shapes
from cola_kernels.spec.design import Design

# The longest launch. Between launches, a call notices Ctrl-C and faults.
RESIDENT_STEPS = 2**15
# Polls of the barrier before a program gives up. Each is a round trip to the L2 cache.
PATIENCE = 2**21


class ResidentPath(Workspace):
    @staticmethod
    def longest_window(T: int) -> int:
        return min(runtime.padded(T), RESIDENT_STEPS)

    def __init__(self, design: Design, C: Shape, P: Resident, M: int, steps: int, like: Tensor) -> None:
        operand = runtime.OPERAND_TYPES.get(C.forward, like.dtype)
        super().__init__(design, C, M, steps, like, operand, {})
        self.P, slots = P, (M if P.parts > 1 else 0, SLOTS.value)
        self.exchange = Exchange(
            h=like.new_zeros(*slots, P.rows, P.columns, dtype=operand),
            z=like.new_zeros(*slots, P.rows, P.columns, dtype=operand),
            outputs=like.new_zeros(*slots, 1 if P.atomic else P.parts, P.rows, P.outs),
            powers=like.new_zeros(*slots, P.parts, 2),
            offsets=like.new_zeros(*slots, P.parts, P.rows),
            arrivals=like.new_zeros(M, COUNTER_STRIDE.value, dtype=torch.int32),
        )
        self.nbytes += sum(tensor.nbytes for tensor in self.exchange)

    def run(self, steps: int) -> None:
        if self.P.parts == 1:
            return self.launch(0, self.M, 0, steps)
        self.exchange.outputs.zero_()
        self.exchange.arrivals.zero_()
        self.exchange.h[:, -1, :, : self.C.W] = self.views["state"][:, 0, 0]
        return self.run_in_halves(steps) if runtime.INTERPRETED else self.run_in_waves(steps)

    def run_in_waves(self, steps: int) -> None:
        """A program fills a multiprocessor. The cooperative launch starts all of a wave at once, or fails."""
        wave = runtime.processors(self.memory.device) // self.P.parts
        for first_model in range(0, self.M, wave):
            self.launch(first_model, min(wave, self.M - first_model), 0, steps)

    def run_in_halves(self, steps: int) -> None:
        for t in range(steps):
            self.launch(0, self.M, t, steps, receive=False)
            self.launch(0, self.M, t, steps, send=False)

    def launch(
        self, first_model: int, models: int, first: int, steps: int, send: bool = True, receive: bool = True
    ) -> None:
        C, P = self.C, self.P
        tensors, sizes = (self.work, *self.buffers, self.exchange), (first_model, self.M, first, steps, PATIENCE)
        arguments = *tensors, *sizes, C, self.layers[0], P, send, receive
        programs = models * (C.R // P.rows) * P.parts
        launch(resident.run_steps, programs, *arguments, warps=P.warps, launch_cooperative_grid=P.parts > 1)


class TiledPath(Workspace):
    @staticmethod
    def longest_window(T: int) -> int:
        return GRAPH_STEPS

    def __init__(self, design: Design, C: Shape, P: Tiled, M: int, steps: int, like: Tensor) -> None:
        self.P, self.replays, self.squares = P, Replays(like.device), []
        scratch: Shapes = {"share": (), "h_prev": (C.L, 2, C.R, C.W)}
        for index, L in enumerate(layer_shapes(design, C) if C.learn else ()):
            down = count(L.recurrent, P.side) + count(L.inputs + 1, P.side)
            learns = L.cell is None or L.cell.entry.under_cola == "learns"
            self.squares.append(down * count(L.columns, P.side) if learns else 0)
            shapes = {"z": (C.R, tiled_forward.z_width(L, P.side)), "d": (C.R, L.outputs, L.parts), "sums": (4, C.R)}
            shapes |= {"signal": (2, C.R, C.W), "pending_decay": (count(L.columns, P.side), down)}
            scratch |= {f"{name}_l{index}": shape for name, shape in shapes.items()}
        super().__init__(design, C, M, steps, like, like.dtype, scratch)
        for index in range(C.L):
            self.buffers[index] = self.buffers[index]._replace(h_prev=self.views["h_prev"][:, index])
        if C.learn:
            self.buffers[0].pending_decay.fill_(1)

    def run(self, steps: int) -> None:
        self.views["h_prev"][:, :, 0] = self.views["state"][:, :, 0]
        self.replays.run(self.launch_steps, steps)

    def launch_steps(self, steps: int) -> None:
        for t in range(steps):
            self.forward(t)
            if self.C.learn:
                self.learn(t, flush=t == steps - 1)

    def launch(self, kernel: object, programs: int, *arguments: object) -> None:
        if programs:
            launch(kernel, self.M * programs, self.work, *arguments, self.P, stages=3)

    def forward(self, t: int) -> None:
        C, P, M = self.C, self.P, self.M
        for index, L in enumerate(self.layers[:-1]):
            programs = (count(L.units, P.units) + C.learn) * C.R // P.rows
            self.launch(tiled_forward.forward, programs, self.buffers[index], t, index, M, C, L)
        programs = (count(C.K, P.outs) + C.learn) * C.R // P.readout_rows
        self.launch(tiled_forward.read_out, programs, self.buffers[-1], t, M, C, self.layers[-1])

    def learn(self, t: int, flush: bool) -> None:
        C, P, M, layers, buffers = self.C, self.P, self.M, self.layers, self.buffers
        if P.outs < C.K:
            self.launch(tiled_forward.score_outputs, C.R, buffers[-1], t, M, C)
        for index in reversed(range(C.L)):
            programs, pair = count(layers[index].outputs, P.units) + 1, slice(index, index + 2)
            self.launch(tiled_learn.signal, programs, *buffers[pair], t, M, C, *layers[pair])
        if C.input_grad:
            self.launch(tiled_learn.input_gradient, count(C.D, P.units) * C.R // P.rows, buffers[0], t, M, C, layers[0])
        for index in range(C.L):
            squares = self.squares[index], self.squares[-1] if index == C.L - 1 else 0
            constants = C, layers[index], layers[-1], *squares
            self.launch(tiled_learn.update, sum(squares), buffers[index], buffers[-1], t, M, int(flush), *constants)
