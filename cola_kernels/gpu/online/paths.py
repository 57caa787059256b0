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
from cola_kernels.gpu.online.workspace import Workspace

# The longest launch. Between launches, a call notices Ctrl-C and faults.
RESIDENT_STEPS = 2**15
# Polls of the barrier before a program gives up. Each is a round trip to the L2 cache.
PATIENCE = 2**21


class ResidentPath(Workspace):
    def __init__(self, C: Shape, P: Resident, models: int, steps: int, like: Tensor) -> None:
        operand = runtime.OPERAND_TYPES.get(C.forward, like.dtype)
        super().__init__(C, models, min(steps, RESIDENT_STEPS), like, operand)
        self.P, self.exchange = P, Exchange(*[self.work.faults] * len(Exchange._fields))
        if P.parts > 1:
            slots = (models, SLOTS.value)
            self.exchange = Exchange(
                like.new_empty(*slots, P.rows, P.columns, dtype=operand),
                like.new_empty(*slots, 1 if P.atomic else P.parts, P.rows, P.outs),
                like.new_empty(*slots, P.parts, 2),
                like.new_empty(models, COUNTER_STRIDE.value, dtype=torch.int32),
            )

    def run(self, steps: int) -> None:
        P = self.P
        if P.parts == 1:
            return self.launch(0, self.M, 0, steps)
        for tensor in self.exchange:
            tensor.zero_()
        self.exchange.h[:, -1:, :, : self.C.H] = torch.mul(*self.first_h())
        if runtime.INTERPRETED:
            self.run_in_halves(steps)
        else:
            self.run_in_waves(steps)

    def run_in_waves(self, steps: int) -> None:
        """A program fills a multiprocessor. The cooperative launch starts all of a wave at once, or fails."""
        wave = runtime.processors(self.work.nets.device) // self.P.parts
        for first_model in range(0, self.M, wave):
            self.launch(first_model, min(wave, self.M - first_model), 0, steps)

    def run_in_halves(self, steps: int) -> None:
        for t in range(steps):
            self.launch(0, self.M, t, steps, learn=False)
            self.launch(0, self.M, t, steps, forward=False)

    def launch(
        self, first_model: int, models: int, first: int, steps: int, forward: bool = True, learn: bool = True
    ) -> None:
        C, P = self.C, self.P
        arguments = self.work, self.exchange, first_model, self.M, first, steps, PATIENCE, C, P, forward, learn
        programs = models * (C.R // P.rows) * P.parts
        launch(resident.run_steps, programs, *arguments, warps=P.warps, launch_cooperative_grid=P.parts > 1)


class TiledPath(Workspace):
    def __init__(self, C: Shape, P: Tiled, models: int, like: Tensor) -> None:
        super().__init__(C, models, GRAPH_STEPS, like, like.dtype)
        self.P, self.replays, M = P, Replays(like.device), models
        self.scratch = tiled_forward.Scratch(
            like.new_empty(2, M, C.L, C.R, C.H),
            like.new_empty(M, C.R, C.K),
            like.new_empty(M, C.L, C.R, C.H),
            like.new_empty(M, C.L, 3, P.unit_tiles * C.R // P.rows),
            like.new_empty(M, 2, P.scorers),
            like.new_ones(M, P.input_tiles, P.weight_tiles),
        )
        self.nbytes = sum(tensor.nbytes for tensor in {*self.work, *self.scratch})

    def run(self, steps: int) -> None:
        torch.mul(*self.first_h(), out=self.scratch.h_prev[0])
        self.replays.run(self.launch_steps, steps)

    def launch_steps(self, steps: int) -> None:
        for t in range(steps):
            self.forward(t, ahead=min(t + 1, steps - 1))
            if self.C.learn:
                self.learn(t, settle=t == steps - 1)

    def launch(self, kernel: object, programs: int, *arguments: object) -> None:
        launch(kernel, self.M * programs, self.work, self.scratch, *arguments, stages=3)

    def forward(self, t: int, ahead: int) -> None:
        C, P, M = self.C, self.P, self.M
        for layer in range(C.L):
            self.launch(tiled_forward.forward, P.unit_tiles * C.R // P.rows, t, ahead, layer, M, C, P, layer == 0)
        self.launch(tiled_forward.readout, P.out_tiles * C.R // P.readout_rows, t, M, C, P)

    def learn(self, t: int, settle: bool) -> None:
        C, P, M = self.C, self.P, self.M
        if P.out_tiles > 1:
            self.launch(tiled_forward.score_rows, C.R, t, M, C, P)
        for layer in reversed(range(C.L)):
            self.launch(tiled_learn.signal, P.unit_tiles + 1, t, layer, M, C, P, layer == C.L - 1)
        if C.input_grad:
            self.launch(tiled_learn.input_gradient, count(C.D, P.units) * C.R // P.rows, t, M, C, P)
        for layer in range(C.L):
            bottom, top = layer == 0, layer == C.L - 1
            tiles = P.weight_tiles + (P.input_tiles if bottom else P.weight_tiles) + top * P.readout_tiles
            self.launch(tiled_learn.update, P.weight_tiles * tiles, t, layer, M, int(settle), C, P, bottom, top)
