"""`spec.scan.Scans` in Triton."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cola_kernels.cells import Cell
from cola_kernels.gpu.cells import CellKernel, kernel_of
from cola_kernels.gpu.common import replay, runtime
from cola_kernels.gpu.common.runtime import count, launch, padded
from cola_kernels.gpu.common.tiles import EXACT
from cola_kernels.gpu.scan import cola as rule
from cola_kernels.gpu.scan import recurrence
from cola_kernels.gpu.scan.tape import Data, Shape
from cola_kernels.spec.design import GAIN
from cola_kernels.spec.scan import PREV, Cola, Deltas, Scan, Signal, Tape
from cola_kernels.spec.settings import Settings

# The most entries of a padded W_hh that one program holds, with tensor cores and without.
RESIDENT_WEIGHTS, EXACT_RESIDENT_WEIGHTS = 128 * 128, 32 * 32
# Of a program of the rule. Eight units are one 32-byte sector of a row.
RULE_UNITS, RULE_ROWS = 8, 512


def eligible(cell: Cell, units: int, precision: int) -> list[str]:
    """The paths that can take a layer, with the likely fastest first."""
    if not cell.has_recurrence:
        return ["resident"]
    most = EXACT_RESIDENT_WEIGHTS if precision == EXACT else RESIDENT_WEIGHTS
    return ["resident", "stepped"] if cell.outputs == 1 and cell.gates * padded(units) ** 2 <= most else ["stepped"]


class TritonScans(NamedTuple):
    """Takes `path` for each layer that it is eligible for, and otherwise that layer's one path."""

    path: str

    def saved_width(self, cell: Cell, units: int) -> int:
        return (_earlier_planes(cell) + len(cell.state) + kernel_of(cell).saved) * units

    def forward_scan(self, scan: Scan, x: Tensor, w_hh: Tensor | None, planes: Tensor, tape: Tape) -> None:
        data = _data(scan, tape, given=x, planes=planes)
        self._recur(scan, data, w_hh, _shape(scan, tape, x)._replace(descending=scan.reverse))

    def backward_scan(
        self, scan: Scan, tape: Tape, g: Tensor | None, w_hh: Tensor | None, planes: Tensor, deltas: Deltas
    ) -> None:
        if deltas.constants is not None:
            deltas.constants.zero_()
        data = _data(scan, tape, deltas, given=g, planes=planes)
        self._recur(scan, data, w_hh, _shape(scan, tape, g, deltas)._replace(descending=not scan.reverse))

    def cola_scan(self, scan: Scan, tape: Tape, g: Tensor, cola: Cola, deltas: Deltas) -> None:
        N, U, CELL = len(g), scan.units, kernel_of(scan.cell)
        with runtime.on_device(g.device):
            given = _track(scan, tape, g, cola) if cola.track else g
            most = cola.settings.mu_max
            mu = None if cola.track else cola.stats[GAIN.index("mu")].clamp(-most, most)
            by_step = None if deltas.constants is None else g.new_empty(CELL.constants, N, U)
            data = _data(scan, tape, deltas._replace(constants=by_step), given=given)
            C = _shape(scan, tape, given, deltas)._replace(packed=False, units=padded(U, 64))
            launch(rule.through_cell, count(U, C.units) * count(N, C.rows), data, mu, N, C, CELL)
        if deltas.constants is not None and by_step is not None:
            _sum_over_steps(scan, by_step, deltas.constants)

    def signal(self, job: Signal) -> None:
        B, U = job.s.shape
        scan = Scan(Cell(), U, steps=1, rows=B, constants=None, live=job.scored)
        tape, deltas = Tape(job.slope, None), Deltas(job.delta, None, None)
        C, warps = _rule_tiles(_shape(scan, tape, job.s), B)
        prev = torch.zeros_like(job.now) if job.prev is None else job.prev
        arguments = _data(scan, tape, deltas, given=job.s), job.stats, prev, job.now, B, *_rule(job.settings), C
        with runtime.on_device(job.s.device):
            launch(rule.signal_step, count(U, C.units), *arguments, warps=warps)

    def _recur(self, scan: Scan, data: Data, w_hh: Tensor | None, C: Shape) -> None:
        T, B, U, CELL, like = scan.steps, scan.rows, scan.units, kernel_of(scan.cell), data.outputs
        with runtime.on_device(like.device), torch.inference_mode():
            if w_hh is None:
                C = C._replace(units=padded(U, 32))
                programs = count(U, C.units) * count(B, C.rows)
                return launch(recurrence.resident_scan, programs, data, like, (0, 0), T, B, C, CELL)
            C = C._replace(recurrent=True, precision=runtime.cudnn_precision(like))
            if self.path == "resident" and self.path in eligible(scan.cell, U, C.precision):
                C = C._replace(units=padded(U))
                arguments = data, w_hh, w_hh.stride(), T, B, C, CELL
                # With fewer warps, the largest weights would not fit in their registers.
                warps = 8 if scan.cell.gates * C.units**2 == RESIDENT_WEIGHTS else C.units // 16
                return launch(recurrence.resident_scan, count(B, C.rows), *arguments, warps=warps)

            C = C._replace(rows=padded(B, 32))
            R = count(B, C.rows) * C.rows
            W = w_hh.T if C.backward else w_hh
            with replay.borrow((C, CELL, R, like.dtype), like.device, lambda: _Stepper(C, CELL, R, W)) as stepper:
                stepper.run(data, W, T, B)


class _Stepper:
    """The stepped path's fixed tensors, and the graphs of its steps."""

    def __init__(self, C: Shape, CELL: CellKernel, R: int, W: Tensor) -> None:
        self.C, self.CELL, self.R = C, CELL, R
        self.replays = replay.Replays(W.device)
        bound = W.new_empty(len(Data._fields) + 3, dtype=torch.int64)
        self.fixed = recurrence.Fixed(W.new_empty(W.shape), W.new_empty(2, R, W.shape[1]), bound)
        self.nbytes = sum(tensor.nbytes for tensor in self.fixed)

    def run(self, data: Data, W: Tensor, T: int, B: int) -> None:
        """A graph has an even number of steps unless it is the last, so each starts from the messages' first slot."""
        C, fixed = self.C, self.fixed
        fixed.W.copy_(W)
        fixed.messages[0].zero_()
        if not C.backward:
            fixed.messages[0, :B].view(B, C.outputs, C.U).copy_(data.planes[: C.outputs].transpose(0, 1))
        for first in range(0, T, replay.GRAPH_STEPS):
            launch(recurrence.bind, 1, fixed.bound, data, T, B, first, warps=1)
            self.replays.run(self.launch_steps, min(replay.GRAPH_STEPS, T - first))

    def launch_steps(self, steps: int) -> None:
        C = self.C
        programs = count(C.U, C.units) * self.R // C.rows
        chunk = runtime.chunk(self.fixed.W.shape[1], C.rows, C.precision)
        for i in range(steps):
            launch(recurrence.scan_step, programs, self.fixed, i, self.R, chunk, C, self.CELL, stages=3)


def _earlier_planes(cell: Cell) -> int:
    return cell.outputs + len(cell.state) if cell.traced else 0


def _data(scan: Scan, tape: Tape, deltas: Deltas | None = None, **more: Tensor | None) -> Data:
    """The outputs stand in for every absent tensor."""
    tensors: dict[str, Any] = {"outputs": tape.outputs, "saved": tape.saved, "constants": scan.constants} | more
    if deltas is not None:
        tensors |= {"d": deltas.d, "d_recurrent": deltas.d_recurrent, "by_constants": deltas.constants}
    fields = {name: tape.outputs if tensors.get(name) is None else tensors[name] for name in Data._fields}
    if scan.starts is not None:
        fields["starts"] = scan.starts
    for name, mask in ("live", scan.live), ("resets", scan.resets):
        if mask is not None:
            fields[name] = mask.contiguous().view(torch.int8)
    return Data(**fields)


def _shape(scan: Scan, tape: Tape, given: Tensor | None, deltas: Deltas | None = None) -> Shape:
    """A scan with `deltas` goes backward."""
    cell = scan.cell
    return Shape(
        U=scan.units,
        gates=cell.gates,
        outputs=cell.outputs,
        earlier=_earlier_planes(cell),
        given_stride=-1 if given is None else _row_stride(given),
        outputs_stride=_row_stride(tape.outputs),
        saved_stride=0 if tape.saved is None else tape.saved.shape[1],
        backward=deltas is not None,
        descending=False,
        recurrent=False,
        separate_sums=cell.separate_sums,
        by_constants=deltas is not None and deltas.constants is not None,
        packed=scan.starts is not None,
        live=scan.live is not None,
        resets=scan.resets is not None,
        precision=EXACT.value,
        units=16,
        rows=16,
    )


def _row_stride(sequence: Tensor) -> int:
    """That of a single row may be anything, and would compile another kernel."""
    return sequence.stride(0) if len(sequence) > 1 else sequence.shape[1]


def _track(scan: Scan, tape: Tape, g: Tensor, cola: Cola) -> Tensor:
    """Moves the statistics, and returns delta."""
    T, B, U = scan.steps, scan.rows, scan.units
    scan, delta = scan._replace(live=g.any(1)), g.new_empty(g.shape)
    prev = g.new_zeros(len(PREV), B, U) if cola.prev is None else cola.prev
    C, warps = _rule_tiles(_shape(scan, tape, g)._replace(descending=scan.reverse), B)
    data = _data(scan, tape, Deltas(delta, None, None), given=g)
    arguments = data, cola.stats, prev, T, B, *_rule(cola.settings), C.rows >= B, C, kernel_of(scan.cell)
    launch(rule.tracking_scan, count(U, C.units), *arguments, warps=warps)
    return delta


def _sum_over_steps(scan: Scan, by_step: Tensor, by_row: Tensor) -> None:
    if scan.starts is None:
        torch.sum(by_step.unflatten(1, (scan.steps, scan.rows)), 1, out=by_row)
    else:
        index = torch.arange(by_step.shape[1], device=by_step.device)
        rows = index - scan.starts[torch.searchsorted(scan.starts, index, right=True) - 1]
        by_row.zero_().index_add_(1, rows, by_step)


def _rule(settings: Settings) -> list[float]:
    return [float(value) for value in (settings.rho_alpha, settings.rho_mu, settings.alpha_max, settings.mu_max)]


def _rule_tiles(C: Shape, B: int) -> tuple[Shape, int]:
    """The tiles and the warps. A small batch gets one warp, whose sums need no barrier."""
    rows = padded(B, RULE_ROWS)
    return C._replace(units=RULE_UNITS, rows=rows), count(rows, 64)
