"""The NumPy reference as a back end for `spec.scan.Scans`."""

from dataclasses import astuple
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from cola_kernels.cells import Cell
from cola_kernels.reference import LoopGain, scans
from cola_kernels.reference.network import unstack
from cola_kernels.spec.scan import PREV, Cola, Deltas, Scan, Signal, Tape

quietly = np.errstate(all="ignore")  # NaN and inf pass through, as in a kernel


def saved_width(cell: Cell, units: int) -> int:
    return (2 * cell.gates + cell.outputs + len(cell.state)) * units


@quietly
def forward_scan(scan: Scan, x: Tensor, w_hh: Tensor | None, planes: Tensor, tape: Tape) -> None:
    state, W_hh = _array(planes), None if w_hh is None else _array(w_hh)
    outputs, recorded = scans.forward_scan(_scan(scan), _stacked(x, scan), W_hh, state)
    _write(planes, state)
    _write_columns(tape.outputs, outputs)
    _write_columns(tape.saved, np.concatenate(recorded))


@quietly
def backward_scan(
    scan: Scan, tape: Tape, g: Tensor | None, w_hh: Tensor | None, planes: Tensor, deltas: Deltas
) -> None:
    by_planes, W_hh, found = _array(planes), None if w_hh is None else _array(w_hh), _no_deltas(scan, tape)
    by_outputs = _stacked(torch.zeros_like(tape.outputs) if g is None else g, scan)
    scans.backward_scan(_scan(scan), _tape(scan, tape), by_outputs, W_hh, by_planes, found)
    _write(planes, by_planes)
    _write_deltas(deltas, found)


@quietly
def cola_scan(scan: Scan, tape: Tape, g: Tensor, cola: Cola, deltas: Deltas) -> None:
    gain, found = LoopGain(*_array(cola.stats)), _no_deltas(scan, tape)
    prev = np.zeros((len(PREV), scan.rows, scan.units)) if cola.prev is None else _array(cola.prev)
    tracked = prev if cola.track else None
    scans.cola_scan(_scan(scan), _tape(scan, tape), _stacked(g, scan), gain, tracked, cola.settings, found)
    _write_deltas(deltas, found)
    _write(cola.prev, prev)
    if cola.track:
        _write(cola.stats, np.array(astuple(gain)))


@quietly
def signal(job: Signal) -> None:
    gain = LoopGain(*_array(job.stats))
    prev = np.zeros(job.now.shape) if job.prev is None else _array(job.prev)
    scored = np.ones(len(job.s), bool) if job.scored is None else job.scored.numpy(force=True)
    _write(job.now, scans.signal(_array(job.s), _array(job.slope), gain, prev, scored, job.settings))
    job.delta.copy_(job.now[PREV.index("delta")])
    moved = torch.from_numpy(np.array(astuple(gain))).to(job.stats)
    job.stats.copy_(moved.where(moved.isfinite().all(0), job.stats))


def _scan(scan: Scan) -> scans.Scan:
    starts = range(0, scan.steps * scan.rows + 1, scan.rows) if scan.starts is None else scan.starts.tolist()
    visits = []
    for t, (first, end) in enumerate(pairwise(starts)):
        rows = np.arange(end - first) if scan.live is None else np.flatnonzero(scan.live[t].cpu())
        reset = rows[:0] if scan.resets is None else np.flatnonzero(scan.resets[t].cpu())
        visits.append(scans.Visit(rows, first + rows, reset))
    p = np.zeros((0, scan.units)) if scan.constants is None else _array(scan.constants)
    return scans.Scan(scan.cell, p, visits[::-1] if scan.reverse else visits)


def _tape(scan: Scan, tape: Tape) -> scans.Tape:
    assert tape.saved is not None
    return scans.Tape(*np.split(_stacked(tape.saved, scan), [scan.cell.gates, 2 * scan.cell.gates]))


def _no_deltas(scan: Scan, tape: Tape) -> scans.Deltas:
    x, recurrent = np.zeros((2, scan.cell.gates, len(tape.outputs), scan.units))
    return scans.Deltas(x, recurrent, np.zeros((len(scan.cell.constants), scan.rows, scan.units)))


def _write_deltas(deltas: Deltas, found: scans.Deltas) -> None:
    _write_columns(deltas.d, found.x)
    _write_columns(deltas.d_recurrent, found.recurrent)
    _write(deltas.constants, found.p)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64)


def _stacked(sequence: Tensor, scan: Scan) -> np.ndarray:
    return unstack(_array(sequence), sequence.shape[1] // scan.units)


def _write(tensor: Tensor | None, array: np.ndarray) -> None:
    if tensor is not None:
        tensor.copy_(torch.from_numpy(array))


def _write_columns(sequence: Tensor | None, stacked: np.ndarray) -> None:
    _write(sequence, np.hstack(list(stacked)))
