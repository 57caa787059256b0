"""What the autograd layers and `teaching_signal` hand to a back end, and how their tensors are laid out.

A back end is a module with the functions of `Passes`, or with those of `Scans`, which leave the large matrix products
to torch. T and B are at least 1. Values have not been checked: NaN and inf must reach the results, for a GradScaler to
see.

A layer has U units, each with G gates, C constants and S traced planes, and H outputs. Gate g of unit i is entry
g U + i of a summed input, and likewise for the outputs. All floating-point tensors of a call have one type, float32
or float64, and are contiguous unless noted. Sequences are packed as in a PackedSequence: [N, H] holds step 0's rows,
then step 1's, and so on.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from cola_kernels.cells import Cell
from cola_kernels.spec.design import STATE
from cola_kernels.spec.settings import Settings

# The rows of what COLA carries to the next step. All are 0 in an unscored row.
PREV = STATE[STATE.index("s") :]


class Weights(NamedTuple):
    """One direction's parameters, laid out as in torch, or their gradients.

    Both biases are added to W_xh u. But torch keeps a GRU's constant b_hn at the end of `b_hh`: so where `constants`
    is None, the last C U entries of `b_hh` are the constants instead of biases, and without `b_hh` the constants are 0.
    """

    w_xh: Tensor  # [G U, D]
    w_hh: Tensor | None = None  # [G U, H]; None exactly when the cell has no recurrence. Its diagonal is not special.
    b_xh: Tensor | None = None  # [G U]
    b_hh: Tensor | None = None  # [G U]; only with b_xh
    constants: Tensor | None = None  # [C, U]


class Layer(NamedTuple):
    """One layer's call. Its tensors are read-only."""

    cell: Cell
    units: int
    rows: int  # B
    inputs: Tensor  # [T, B, D], or packed [N, D]; any strides
    batch_sizes: Tensor | None  # int64 [T] on the CPU, exactly when the inputs are packed
    # h [directions, B, H], then each private plane [directions, B, U]. An empty list stands for zeros.
    state: list[Tensor]
    weights: list[Weights]  # one for each direction; the second runs from each row's last step to its first
    # [B, S, Z G + C, U], as they are before the first step; Z counts the rows of [W_hh W_xh b] transposed, with or
    # without biases. Entry [b, s, z G + g, i] is the derivative of traced plane s of unit i by gate g's weight from
    # entry z of [h_prev u 1]; the derivatives by the constants follow. Only with one direction, unpacked inputs and
    # the exact rule, and never empty.
    traces: Tensor | None = None


class Results(NamedTuple):
    """What the forward pass returns, as fresh tensors."""

    outputs: Tensor  # [T, B, directions H], or packed [N, directions H]
    state: list[Tensor]  # as Layer.state, after each row's last step
    # [directions, N, saved_width], with any contents that the back end's backward pass needs. None if that width is 0,
    # or if no backward pass follows.
    saved: Tensor | None = None
    # The traces after the last step, exactly when Layer.traces is given. They follow each unit's planes, never W_hh.
    traces: Tensor | None = None


class Cola(NamedTuple):
    """The rule that replaces the exact backward pass, for a cell that learns under it and is not stateless.

    It runs in each direction's forward order. g is the gradient of the outputs, with the final h's added at each row's
    last step, and a row is scored where its g is not all 0. The cell's backward step gets delta for its outputs and 0
    for its private planes. Of the state only h has gradients, and that of the first h is W_hh^T d at the first step.
    """

    stats: Tensor  # [directions, GAIN, H]; mu is clipped to +-mu_max as it is read
    settings: Settings
    track: bool  # move the statistics, unless a delta or a new statistic is not finite; without, mu stays as it is
    # [PREV, B, H], only with `track`, one direction and unpacked inputs. It holds the step before the first, and
    # becomes the last step. None stands for zeros.
    prev: Tensor | None = None


class Incoming(NamedTuple):
    """The gradients of the forward pass's results. None stands for zeros."""

    outputs: Tensor | None  # any strides
    state: list[Tensor | None]  # one for each of Results.state


class Wanted(NamedTuple):
    """Which of `Grads` the backward pass makes."""

    inputs: bool
    state: bool  # never with traces
    weights: bool


class Grads(NamedTuple):
    """What the backward pass returns: fresh tensors that share no memory, or None where not wanted."""

    inputs: Tensor | None
    state: list[Tensor] | None  # as Results.state; under COLA, h's alone
    # With a tensor wherever Layer.weights has one. With traces they include the sum over rows and traced planes of the
    # traces times the gradient that the first step passes back through the unit alone.
    weights: list[Weights] | None


class Signal(NamedTuple):
    """One step of the rule, for `teaching_signal`. An unscored row's s and slope may hold anything."""

    s: Tensor  # [B, H]
    slope: Tensor  # [B, H]
    stats: Tensor  # [GAIN, H], read as in Cola; a unit whose new statistics are not all finite keeps its old ones
    prev: Tensor | None  # [PREV, B, H]: the last step's `now`; None stands for zeros
    scored: Tensor | None  # bool [B]; None stands for all rows
    settings: Settings
    delta: Tensor  # [B, H], filled with s / (1 - min(mu * slope, MOST_LOOP_GAIN)), and with 0 in an unscored row
    now: Tensor  # [PREV, B, H], filled; s, delta and slope may be its rows


# A caller's slope may be of any size, so `signal` caps mu * slope. That keeps its denominator positive.
MOST_LOOP_GAIN = 0.999


class Passes(Protocol):
    """A layer's whole passes, products included. `ops.scan.products` makes them out of any `Scans`.

    Python's checks would cost more than a small step. So `forward` itself raises ValueError for a tensor of the wrong
    shape, type, device or strides, and its caller then finds the words or mends the tensor. Tensors may require grad.
    """

    def saved_width(self, cell: Cell, units: int) -> int:
        """How many numbers the forward pass saves for each step of each row."""

    def forward(self, layer: Layer, keep: bool) -> Results:
        """With `keep`, a backward pass may follow."""

    def backward(self, layer: Layer, results: Results, incoming: Incoming, cola: Cola | None, wanted: Wanted) -> Grads:
        """Exact if `cola` is None. `results` has only `outputs` and `saved`. It may be run again, so they stay."""

    def signal(self, job: Signal) -> None: ...


class Scan(NamedTuple):
    """One direction of one layer: which rows it visits, and in which order."""

    cell: Cell
    units: int
    steps: int  # T
    rows: int  # B
    constants: Tensor | None  # [C, U]; None if C is 0
    # int64 [T + 1]: step t holds rows 0 to starts[t + 1] - starts[t] - 1, a number that never grows with t, from
    # index starts[t] on. None stands for t * B.
    starts: Tensor | None = None
    reverse: bool = False  # the forward order is t = T - 1 ... 0, so shorter rows join late instead of ending early
    # The two masks of a window of OnlineRNN, bool [T, B]. They go with neither `starts`, `reverse` nor COLA.
    # Where a row is not live, its planes and their gradients pass unchanged, its outputs and its d are 0, and its g is
    # ignored. A row that has stopped being live stays so. None stands for all rows.
    live: Tensor | None = None
    resets: Tensor | None = None  # the planes are 0 before this step, so no gradient passes it; only where live


class Tape(NamedTuple):
    """What a forward scan fills, and the backward scans read."""

    outputs: Tensor  # [N, H]; its rows may lie further apart than H, as one direction's half of [N, 2H] does
    saved: Tensor | None  # [N, saved_width]; None if that width is 0, or if no backward scan follows


class Deltas(NamedTuple):
    """What a backward scan fills: the gradients by the arguments of the cell's step."""

    d: Tensor  # [N, G U], by W_xh u + b
    d_recurrent: Tensor | None  # [N, G U], by W_hh h; given exactly when the cell has separate sums
    constants: Tensor | None  # [C, B, U], summed over each row's steps; None if not wanted


class Scans(Protocol):
    """No function may wait for the device, so that all can be captured in a CUDA graph.

    `w_hh` [G U, H] has any strides, and is None for a cell without recurrence. `planes` [outputs + private, B, U] has
    the cell's order. `g` [N, H] is read-only, and its rows may lie further apart than H.
    """

    def saved_width(self, cell: Cell, units: int) -> int:
        """As in `Passes`."""

    def forward_scan(self, scan: Scan, x: Tensor, w_hh: Tensor | None, planes: Tensor, tape: Tape) -> None:
        """`x` [N, G U] holds W_xh u + b, and may be overwritten. `planes` moves from the first state to the last."""

    def backward_scan(
        self, scan: Scan, tape: Tape, g: Tensor | None, w_hh: Tensor | None, planes: Tensor, deltas: Deltas
    ) -> None:
        """The exact gradient, for the outputs' gradient g, where None stands for zeros.

        `planes` holds the gradient of the last state. It becomes that of the first state through the unit alone: the
        caller adds W_hh^T d of the first step. Traces call this with neither `g` nor `w_hh`, for any cell.
        """

    def cola_scan(self, scan: Scan, tape: Tape, g: Tensor, cola: Cola, deltas: Deltas) -> None:
        """`g` includes the final h's gradient. `cola.stats` is [GAIN, H]: a copy that the caller may drop."""

    def signal(self, job: Signal) -> None: ...
