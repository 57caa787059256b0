"""One direction of one layer with fixed weights: the forward pass, the exact backward pass, and COLA's in its place.

A sequence holds the N visits of all rows and steps. Arrays end in [N, units] or [rows, units], as a cell's do.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cola_kernels.cells import Cell
from cola_kernels.reference import cells
from cola_kernels.reference.network import unstack
from cola_kernels.reference.rule import LoopGain, Signal, track_loop_gain
from cola_kernels.spec.scan import MOST_LOOP_GAIN
from cola_kernels.spec.settings import Settings


class Visit(NamedTuple):
    """The rows that take part in one step."""

    rows: np.ndarray
    places: np.ndarray  # theirs in a sequence
    reset: np.ndarray  # those of the rows that start afresh


class Tape(NamedTuple):
    """The arguments of the cell's step at each visit."""

    x: np.ndarray  # W_xh u + b
    recurrent: np.ndarray  # W_hh h
    before: np.ndarray


class Deltas(NamedTuple):
    """The gradients by the two sums at each visit, and by the constants in each row."""

    x: np.ndarray
    recurrent: np.ndarray
    p: np.ndarray

    def take(self, visit: Visit, gradient: cells.Gradient) -> None:
        self.x[:, visit.places] = gradient.x
        self.recurrent[:, visit.places] = gradient.recurrent
        self.p[:, visit.rows] += gradient.p


@dataclass
class Scan:
    cell: Cell
    p: np.ndarray  # the constants
    visits: list[Visit]  # in forward order

    def step(self, tape: Tape, visit: Visit) -> cells.Step:
        x, recurrent, before = (part[:, visit.places] for part in tape)
        return cells.step(self.cell, x, recurrent, before, self.p)


def forward_scan(scan: Scan, x: np.ndarray, W_hh: np.ndarray | None, planes: np.ndarray) -> tuple[np.ndarray, Tape]:
    """The outputs. Moves `planes` from the first state to the last."""
    cell = scan.cell
    outputs = np.zeros((cell.outputs, *x.shape[1:]))
    tape = Tape(x, np.zeros_like(x), np.zeros((len(planes), *x.shape[1:])))
    for visit in scan.visits:
        planes[:, visit.reset] = 0
        tape.before[:, visit.places] = planes[:, visit.rows]
        if W_hh is not None:
            h = np.hstack(list(planes[: cell.outputs, visit.rows]))
            tape.recurrent[:, visit.places] = unstack(h @ W_hh.T, cell.gates)
        planes[:, visit.rows] = scan.step(tape, visit).after
        outputs[:, visit.places] = planes[: cell.outputs, visit.rows]
    return outputs, tape


def backward_scan(
    scan: Scan, tape: Tape, g: np.ndarray, W_hh: np.ndarray | None, planes: np.ndarray, deltas: Deltas
) -> None:
    """Moves `planes` from the gradient of the last state to that of the first, through the unit alone."""
    outputs = scan.cell.outputs
    through_weights = np.zeros_like(planes[:outputs])
    for visit in reversed(scan.visits):
        step = scan.step(tape, visit)
        after = planes[:, visit.rows]
        after[:outputs] = step.slope * (after[:outputs] + through_weights[:, visit.rows] + g[:, visit.places])
        gradient = step.backward(after)
        deltas.take(visit, gradient)
        planes[:, visit.rows] = gradient.before
        if W_hh is not None:
            through_weights[:, visit.rows] = unstack(np.hstack(list(gradient.recurrent)) @ W_hh, outputs)
        planes[:, visit.reset] = through_weights[:, visit.reset] = 0


def cola_scan(
    scan: Scan, tape: Tape, g: np.ndarray, gain: LoopGain, prev: np.ndarray | None, settings: Settings, deltas: Deltas
) -> None:
    """For a cell with one output. Moves `gain` and `prev` at each step; without `prev`, mu stays as it is."""
    for visit in scan.visits:
        step, by_h = scan.step(tape, visit), g[0, visit.places]
        scored = np.count_nonzero(by_h, axis=1) > 0
        before = np.zeros((4, *by_h.shape)) if prev is None else prev[:, visit.rows]
        now = signal(step.slope * by_h, step.slope, gain, before, scored, settings, np.inf)
        if prev is not None:
            prev[:, visit.rows] = now
        after = np.zeros_like(step.after)
        after[0] = now[1]
        deltas.take(visit, step.backward(after))


def signal(
    s: np.ndarray,
    slope: np.ndarray,
    gain: LoopGain,
    prev: np.ndarray,
    scored: np.ndarray,
    settings: Settings,
    most_loop_gain: float = MOST_LOOP_GAIN,
) -> np.ndarray:
    """One step of the rule. `prev` and the result are s, delta, slope and 1 in the scored rows, and 0 in the others."""
    gain.mu = np.clip(gain.mu, -settings.mu_max, settings.mu_max)
    now = Signal(s, s / (1 - np.minimum(gain.mu * slope, most_loop_gain)), slope)
    track_loop_gain(gain, now, Signal(*prev[:3]), scored & (prev[3, :, 0] > 0), settings)
    return np.where(scored[:, None], [*now, np.ones_like(s)], 0)
