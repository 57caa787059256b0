"""What the online kernels know at compile time, and where they find things in a workspace.

M models, R rows (B padded with dead rows), N steps in a window, F feeds (M, or 1 if the models share their data).
Indices that can grow with the problem are int64.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels import job
from cola_kernels.gpu.common.old_cells import RADLIF, TANH, Cell, Neurons, load_neurons
from cola_kernels.gpu.common.rule import load_settings
from cola_kernels.gpu.online.step_size import Norms
from cola_kernels.reference import Settings

LIMIT = tl.constexpr(job.LIMIT)
BAD_INPUT, DIVERGED, TIMED_OUT = map(tl.constexpr, (job.BAD_INPUT, job.DIVERGED, job.TIMED_OUT))
ROW_R, ROW_S, ROW_SCORED, ROW_V, ROW_W = (tl.constexpr(job.STATE.index(row)) for row in ("r", "s", "scored", "v", "w"))
STATS, SIGNAL = tl.constexpr(len(job.STATS)), tl.constexpr(job.STATS.index("signal"))
NORMS = tl.constexpr(len(job.NORMS))


class Shape(NamedTuple):
    """One kernel is compiled for each. Nothing in it depends on T or M."""

    cell: int
    H: int
    D: int
    K: int
    L: int
    R: int
    state_rows: int
    width: int  # of a staged input row, with one-hot tokens; 0 where token ids are staged instead
    tokens: bool
    classes: bool
    normalized: bool
    trace: bool  # some model's readout_decay is not 0
    ragged: bool  # the call has lengths
    resets: bool
    learn: bool
    input_grad: bool
    activity: bool
    own_data: bool  # F is M
    forward: int  # the precision of the products of weights and activities
    backward: int  # and of those that carry an error, which would underflow fp16
    # Where the parts of a model lie in its row of `nets`. The layers' weights come first.
    readout_at: int
    stats_at: int
    norms_at: int
    neurons_at: int
    settings_at: int
    size: int


class Work(NamedTuple):
    """The tensors of a workspace. One that a call does not need is an alias of `nets`, and is never touched."""

    nets: tl.tensor  # [M, size]: copies of the models
    state: tl.tensor  # [M, L, STATE, R, H]
    faults: tl.tensor  # int32 [M]
    totals: tl.tensor  # float64 [M, 2]: the sums of w l and of w
    # Staged by `feed`. A dead row's input is 0.
    inputs: tl.tensor  # [N, F, R, width], or int32 [N, F, R]
    targets: tl.tensor  # int32 [N, F, R], or [N, F, R, K]
    weights: tl.tensor  # [N, F, R]: w in a scored row, 0 in another live row, -1 in a dead one
    keep: tl.tensor  # [N, F, R]: 0 where the state is reset before the step, else 1
    tallies: tl.tensor  # [N, F, Tally]
    # Results
    outputs: tl.tensor  # [N, M, R, K]
    input_grad: tl.tensor  # [N, M, R, D]
    hidden: tl.tensor  # [N, M, L, R, H]
    potentials: tl.tensor  # likewise


class Tally(NamedTuple):
    """What is known of a step before it runs."""

    n: tl.tensor  # the number of scored rows
    weight: tl.tensor  # their sum of w
    power: tl.tensor  # their sum of |u|^2
    factor: tl.tensor  # of the schedule


@triton.jit
def feed_index(t: tl.tensor, m: tl.tensor, M: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Indexes [N, F]."""
    index = t.to(tl.int64)
    if C.own_data:
        index = index * M + m
    return index


@triton.jit
def load_tally(work: Work, fed: tl.tensor) -> Tally:
    at = work.tallies + fed * 4
    return Tally(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3))


@triton.jit
def report(fault: tl.tensor, code: tl.constexpr) -> None:
    """The first fault stands, since the later ones may only be its effects."""
    tl.atomic_cas(fault, tl.full((), 0, tl.int32), tl.full((), code, tl.int32), sem="relaxed")


@triton.jit
def weights_of(net: tl.tensor, layer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[H + fan-in + 1, H]."""
    return net + (layer * (2 * C.H + 1) + tl.where(layer > 0, C.D - C.H, 0)) * C.H


@triton.jit
def stats_of(net: tl.tensor, layer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return net + C.stats_at + layer * STATS * C.H


@triton.jit
def neurons_of(net: tl.tensor, layer: tl.tensor, units: tl.tensor, C: tl.constexpr) -> Neurons:
    return load_neurons(net + C.neurons_at + layer * 4 * C.H + units, C.H, units < C.H, C.cell)


@triton.jit
def settings_of(net: tl.tensor, C: tl.constexpr) -> Settings:
    return load_settings(net + C.settings_at)


@triton.jit
def load_norms(net: tl.tensor, layer: tl.tensor, C: tl.constexpr) -> Norms:
    at = net + C.norms_at
    return Norms(tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + NORMS + layer))


@triton.jit
def store_norms(net: tl.tensor, layer: tl.tensor, norms: Norms, C: tl.constexpr, TOP: tl.constexpr) -> None:
    """The top layer moves the norms that all layers share."""
    at = net + C.norms_at
    if TOP:
        tl.store(at, norms.mass)
        tl.store(at + 1, norms.error)
        tl.store(at + 2, norms.readout)
    tl.store(at + NORMS + layer, norms.pre)


@triton.jit
def state_of(work: Work, m: tl.tensor, layer: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """[STATE, R, H]."""
    return work.state + (m * C.L + layer) * (C.state_rows * C.R * C.H)


@triton.jit
def load_cell(at: tl.tensor, mask: tl.tensor, C: tl.constexpr) -> Cell:
    """`at` is a tile of pointers into a state's first row."""
    h = tl.load(at, mask, 0.0)
    r, v, w = h, h, h
    if C.trace:
        r = tl.load(at + C.R * C.H * ROW_R, mask, 0.0)
    if C.cell != TANH:
        v = tl.load(at + C.R * C.H * ROW_V, mask, 0.0)
    if C.cell == RADLIF:
        w = tl.load(at + C.R * C.H * ROW_W, mask, 0.0)
    return Cell(h, r, v, w)


@triton.jit
def store_cell(at: tl.tensor, mask: tl.tensor, cell: Cell, C: tl.constexpr, top: tl.tensor) -> None:
    tl.store(at, cell.h, mask)
    if top:
        tl.store(at + C.R * C.H * ROW_R, cell.r if C.trace else cell.h, mask)
    if C.cell != TANH:
        tl.store(at + C.R * C.H * ROW_V, cell.v, mask)
    if C.cell == RADLIF:
        tl.store(at + C.R * C.H * ROW_W, cell.w, mask)


@triton.jit
def record(work: Work, at: tl.tensor, mask: tl.tensor, cell: Cell, live: tl.tensor, C: tl.constexpr) -> None:
    """`at` is a tile of offsets into the recorded activity."""
    tl.store(work.hidden + at, tl.where(live[None, :], cell.h, 0.0), mask)
    if C.cell != TANH:
        tl.store(work.potentials + at, tl.where(live[None, :], cell.v, 0.0), mask)
