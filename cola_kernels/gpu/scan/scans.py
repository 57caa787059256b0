"""`scan_job.Scans` in Triton."""

import torch
from torch import Tensor

from cola_kernels.gpu.common import replay, runtime
from cola_kernels.gpu.common.old_cells import RELU, TANH
from cola_kernels.gpu.common.runtime import count, launch, padded
from cola_kernels.gpu.common.tiles import EXACT
from cola_kernels.gpu.scan import scan_kernels, signal_kernels
from cola_kernels.gpu.scan.scan_kernels import Packed, Recurrence, Window
from cola_kernels.reference import Settings
from cola_kernels.scan_job import GAIN, PREV, Scan

# Of a program of the rule. Eight units are one 32-byte sector of a row.
RULE_UNITS, RULE_ROWS = 8, 512


def forward_scan(scan: Scan, x: Tensor, w_hh: Tensor, h: Tensor) -> None:
    _recur(scan, x, x, w_hh, h)


def bptt_scan(scan: Scan, g: Tensor, h: Tensor, w_hh: Tensor) -> None:
    _recur(scan, g, h, w_hh, None)


def cola_scan(scan: Scan, g: Tensor, h: Tensor, stats: Tensor, settings: Settings, track: bool) -> None:
    (N, H), T, B = g.shape, scan.steps, scan.rows
    with runtime.on_device(g.device):
        if not track:
            C = Recurrence(H, _cell(scan), True, False, EXACT.value, padded(H, 64), 16)
            mu = stats[GAIN.index("mu")]
            return launch(signal_kernels.fixed_scan, count(H, C.units) * count(N, C.rows), *_packed(g, h), mu, N, C)
        C, warps = _rule_tiles(H, B, _cell(scan), scan.reverse)
        prev = None if C.rows >= B else g.new_zeros(len(PREV), B, H)
        arguments = *_packed(g, h), stats, g.any(1), prev, scan.starts, T, B, *_rule(settings), C
        launch(signal_kernels.tracking_scan, count(H, C.units), *arguments, warps=warps)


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
    B, H = s.shape
    C, warps = _rule_tiles(H, B, signal_kernels.GIVEN.value, False)
    with runtime.on_device(s.device):
        arguments = s, slope, stats, prev, scored, delta, now, B, *_rule(settings), C
        launch(signal_kernels.signal_step, count(H, C.units), *arguments, warps=warps)


def scan_fits(H: int, precision: int) -> bool:
    """Whether RNN's W_hh fits one program."""
    return (32 if precision == EXACT else 128) >= H


def _cell(scan: Scan) -> int:
    return (RELU if scan.relu else TANH).value


def _packed(*sequences: Tensor) -> list[Packed]:
    return [Packed(tensor, tensor.stride(0)) for tensor in sequences]


def _rule(settings: Settings) -> list[float]:
    return [float(value) for value in (settings.rho_alpha, settings.rho_mu, settings.alpha_max, settings.mu_max)]


def _rule_tiles(H: int, B: int, cell: int, descending: bool) -> tuple[Recurrence, int]:
    """The tiles and the warps. A small batch gets one warp, whose sums need no barrier."""
    rows = padded(B, RULE_ROWS)
    return Recurrence(H, cell, True, descending, EXACT.value, RULE_UNITS, rows), count(rows, 64)


def _recur(scan: Scan, x: Tensor, outputs: Tensor, w_hh: Tensor, state: Tensor | None) -> None:
    """The backward pass is the one with no `state`."""
    H, T, B, backward = len(w_hh), scan.steps, scan.rows, state is None
    precision = runtime.cudnn_precision(x)
    C = Recurrence(H, _cell(scan), backward, scan.reverse != backward, precision, padded(H), 16)
    sequences = _packed(x, outputs)
    with runtime.on_device(x.device), torch.inference_mode():
        if scan_fits(H, precision):
            arguments = *sequences, w_hh, state, scan.starts, T, B, C
            return launch(scan_kernels.recur, count(B, C.rows), *arguments, warps=C.units // 16)

        C = C._replace(units=16, rows=padded(B, 32))
        R = count(B, C.rows) * C.rows
        with replay.borrow((C, R, x.dtype), x.device, lambda: _WideLayer(C, R, x)) as wide:
            window = wide.window
            window.W.copy_(w_hh.T if backward else w_hh)
            window.carried[0].zero_()
            if state is not None:
                window.carried[0, :B] = state
            for first in range(0, T, wide.steps):
                steps = min(wide.steps, T - first)
                part = window, *sequences, scan.starts, first, T, B, R, C
                launch(scan_kernels.shuttle, steps * wide.tiles, *part, True)
                wide.replays.run(wide.launch_steps, steps)
                launch(scan_kernels.shuttle, steps * wide.tiles, *part, False)
                window.carried[0] = window.carried[steps]
            if state is not None:
                state.copy_(window.carried[0, :B])


class _WideLayer:
    """A window, and the graphs of its steps."""

    def __init__(self, C: Recurrence, R: int, like: Tensor) -> None:
        self.C, self.R, self.tiles = C, R, count(C.H, C.units) * R // C.rows
        self.steps = steps = runtime.window_steps(replay.GRAPH_STEPS, 3 * R * C.H * like.itemsize)
        self.replays = replay.Replays(like.device)
        self.window = Window(
            like.new_empty(C.H, C.H),
            like.new_empty(steps, R, C.H),
            like.new_empty(steps if C.backward else 1, R, C.H),
            like.new_empty(steps, dtype=torch.int64),
            like.new_empty(steps + 1, R, C.H),
        )
        self.nbytes = sum(tensor.nbytes for tensor in self.window)

    def launch_steps(self, steps: int) -> None:
        chunk = runtime.chunk(self.C.H, self.C.rows, self.C.precision)
        for i in range(steps):
            launch(scan_kernels.recur_once, self.tiles, self.window, i, self.R, self.C, chunk, stages=3)
