"""What the online kernels know at compile time, and where they find things in a workspace.

M models, R rows (B padded with dead rows), N steps in a window, F feeds (M, or 1 if the models share their data).
Indices that can grow with the problem are int64.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from cola_kernels.gpu.cells import CellKernel
from cola_kernels.gpu.common.rule import Signal, store_three
from cola_kernels.gpu.losses import LossKernel
from cola_kernels.spec import design

PLANE_R, PLANE_S, PLANE_SCORED = (tl.constexpr(design.STATE.index(name)) for name in ("r", "s", "scored"))
PLANE_PRIVATE, GAIN_ROWS = tl.constexpr(len(design.STATE)), tl.constexpr(len(design.GAIN))


@dataclass(frozen=True)
class Shape:
    """Of a call. Kernels are compiled for each, so nothing in it depends on T or M."""

    loss: LossKernel
    D: int
    K: int
    targets: int  # values in a target, or classes
    L: int
    R: int
    W: int  # Design.width
    input_width: int  # of a staged input row, with one-hot tokens; 0 where token ids are staged instead
    tokens: bool
    learn: bool
    normalized: bool  # the call learns by the normalised update, and so averages its weights
    trace: bool  # some model's readout_decay is not 0
    ragged: bool  # the call has lengths
    resets: bool
    input_grad: bool
    activity: bool
    own_data: bool  # F is M
    forward: int  # the precision of the products of weights and activities
    backward: int  # and of those that carry an error, which would underflow fp16
    model_stride: int = 0  # from one model's Buffers to the next
    average_offset: int = 0  # from a weight that learns to its average


@dataclass(frozen=True)
class LayerShape:
    """Of a layer, or with no cell of the readout. A weight's rows are the recurrent ones, the inputs' and the bias."""

    cell: CellKernel | None
    units: int
    outputs: int
    recurrent: int
    inputs: int
    columns: int
    row_stride: int
    column_stride: int
    centred: int = 0  # rows
    bottom: bool = False  # it reads the staged inputs
    tokens: bool = False
    parts: int = 1  # of the gradient by the sums: one for each gate, or two if the sums are separate


class Buffers(NamedTuple):
    """One layer's part of each model's memory, or the readout's. One that it lacks is an alias, and is not touched."""

    weight: tl.tensor
    ratio: tl.tensor  # its rate over lr
    power: tl.tensor  # its average of |z|^2
    centre: tl.tensor
    stats: tl.tensor  # [statistics, W]
    constants: tl.tensor  # [constants, W]
    state: tl.tensor  # [planes, R, W]
    norms: tl.tensor  # the model's
    settings: tl.tensor
    # What one tiled kernel leaves for another
    inputs: tl.tensor  # [R, W]: the h of the layer below, or for the readout r
    h_prev: tl.tensor  # [2, R, W]: step t reads slot t % 2, and fills the other
    z: tl.tensor  # [R, z_width]: the centred [h_prev u 1] of the scored rows. See tiled_forward.z_width
    d: tl.tensor  # [R, outputs per unit, parts, units]: the gradient by the sums, first for a delta of 1
    signal: tl.tensor  # [2, R, W]: the slope and s
    sums: tl.tensor  # [4, R]: each row's |z|^2, the readout's w l and |e / w|^2, and one number: the total |z|^2
    pending_decay: tl.tensor  # for each square of a weight with tokens, the decay that it has not had yet
    share: tl.tensor  # how far the model's average moves at this step


class Work(NamedTuple):
    """The faults, the loss, and a window of data and results."""

    faults: tl.tensor  # int32 [M]
    totals: tl.tensor  # float64 [M, 2]: the sums of w l and of w
    inputs: tl.tensor  # [N, F, R, input_width], or int32 [N, F, R]; 0 in a dead row
    targets: tl.tensor  # int32 [N, F, R], or [N, F, R, targets]
    step_weights: tl.tensor  # [N, F, R]: w in a scored row, 0 in another live row, -1 in a dead one
    keep: tl.tensor  # [N, F, R]: 0 where the state is reset before the step, else 1
    tallies: tl.tensor  # [N, F, Tally]
    outputs: tl.tensor  # [N, M, R, K]
    input_grad: tl.tensor  # [N, M, R, D]
    hidden: tl.tensor  # [N, M, L, R, W]
    potentials: tl.tensor  # likewise


class Tally(NamedTuple):
    """What is known of a step before it runs."""

    n: tl.tensor  # the number of scored rows
    weight: tl.tensor  # their sum of w
    factor: tl.tensor  # of the schedule


@triton.jit
def of_model(buffers: Buffers, m: tl.tensor, C: tl.constexpr) -> Buffers:
    return Buffers(*[at + m * C.model_stride for at in buffers])


@triton.jit
def feed_index(t: tl.tensor, m: tl.tensor, M: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Indexes [N, F]."""
    return t.to(tl.int64) * M + m if C.own_data else t.to(tl.int64)


@triton.jit
def load_tally(work: Work, fed: tl.tensor) -> Tally:
    at = work.tallies + fed * 3
    return Tally(tl.load(at), tl.load(at + 1), tl.load(at + 2))


@triton.jit
def report(fault: tl.tensor, code: tl.constexpr) -> None:
    """The first fault stands, since the later ones may only be its effects."""
    tl.atomic_cas(fault, tl.full((), 0, tl.int32), tl.full((), code, tl.int32), sem="relaxed")


@triton.jit
def add_loss(work: Work, m: tl.tensor, loss: tl.tensor, weight: tl.tensor) -> None:
    tl.atomic_add(work.totals + m * 2, loss.to(tl.float64), sem="relaxed")
    tl.atomic_add(work.totals + m * 2 + 1, weight.to(tl.float64), sem="relaxed")


@triton.jit
def load_rows(at: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Of statistics or constants."""
    rows: tl.tuple = ()
    for row in tl.static_range(COUNT):
        rows += (tl.load(at + row * C.W, mask, 0.0),)
    return rows


@triton.jit
def plane_places(at: tl.tensor, C: tl.constexpr, L: tl.constexpr) -> tl.tuple:
    """Pointers to each of the cell's planes, from a tile of them into the state's h."""
    OUTPUTS: tl.constexpr = L.cell.entry.outputs
    places: tl.tuple = ()
    for plane in tl.static_range(tl.constexpr(L.cell.planes)):
        places += (at + (plane * L.units if plane < OUTPUTS else (PLANE_PRIVATE + plane - OUTPUTS) * C.R * C.W),)
    return places


@triton.jit
def store_all(places: tl.tuple, tiles: tl.tuple, mask: tl.tensor) -> None:
    for index in tl.static_range(len(tiles)):
        tl.store(places[index], tiles[index], mask)


@triton.jit
def store_signal(
    at: tl.tensor, mask: tl.tensor, now: Signal, trained: tl.tensor, scored: tl.tensor, C: tl.constexpr
) -> None:
    """`at` points into the state's h."""
    store_three(at + C.R * C.W * PLANE_S, C.R * C.W, mask, [tl.where(trained, tile, 0.0) for tile in now])
    tl.store(at + C.R * C.W * PLANE_SCORED, scored, mask)


@triton.jit
def record(work: Work, at: tl.tensor, mask: tl.tensor, planes: tl.tuple, live: tl.tensor, L: tl.constexpr) -> None:
    """`at` is a tile of offsets into the recorded activity."""
    for output in tl.static_range(tl.constexpr(L.cell.entry.outputs)):
        tl.store(work.hidden + at + output * L.units, tl.where(live[None, :], planes[output], 0.0), mask)
    if L.cell.entry.has_potential:
        tl.store(work.potentials + at, tl.where(live[None, :], planes[L.cell.entry.outputs], 0.0), mask)
