"""The NumPy reference as a back end for `scan_job.Scans`."""

from dataclasses import astuple
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from cola_kernels.reference import LoopGain, Settings, scans, teaching_signal
from cola_kernels.scan_job import PREV, Scan


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64)


def _write(tensor: Tensor, array: np.ndarray) -> None:
    tensor.copy_(torch.from_numpy(array))


def _steps(scan: Scan) -> list[slice]:
    starts = range(0, scan.steps * scan.rows + 1, scan.rows) if scan.starts is None else scan.starts.tolist()
    return [slice(*ends) for ends in pairwise(starts)][:: -1 if scan.reverse else 1]


def forward_scan(scan: Scan, x: Tensor, w_hh: Tensor, h: Tensor) -> None:
    state = _array(h)
    with np.errstate(all="ignore"):
        _write(x, scans.forward_scan(_steps(scan), _array(x), _array(w_hh), state, scan.relu))
    _write(h, state)


def cola_scan(scan: Scan, g: Tensor, h: Tensor, stats: Tensor, settings: Settings, track: bool) -> None:
    gain, slope = LoopGain(*_array(stats)), scans.slope_at(_array(h), scan.relu)
    with np.errstate(all="ignore"):
        if track:
            _write(g, scans.cola_scan(_steps(scan), _array(g), slope, gain, settings))
            _write(stats, np.array(astuple(gain)))
        else:
            _write(g, teaching_signal(slope * _array(g), slope, gain.mu).delta)


def bptt_scan(scan: Scan, g: Tensor, h: Tensor, w_hh: Tensor) -> None:
    with np.errstate(all="ignore"):
        _write(g, scans.bptt_scan(_steps(scan), _array(g), scans.slope_at(_array(h), scan.relu), _array(w_hh)))


def signal(
    s: Tensor,
    slope: Tensor,
    stats: Tensor,
    prev: Tensor | None,
    scored: Tensor | None,
    settings: Settings,
    delta: Tensor,
    now: Tensor,
) -> None:
    gain = LoopGain(*_array(stats))
    before = np.zeros(now.shape) if prev is None else _array(prev)
    rows = np.ones(len(s), bool) if scored is None else scored.numpy(force=True)
    with np.errstate(all="ignore"):
        _write(now, scans.signal(_array(s), _array(slope), gain, before, rows, settings))
    delta.copy_(now[PREV.index("delta")])
    moved = torch.from_numpy(np.array(astuple(gain))).to(stats)
    stats.copy_(moved.where(moved.isfinite().all(0), stats))
