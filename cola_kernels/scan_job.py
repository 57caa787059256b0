"""What `RNN` and `teaching_signal` hand to a back end, and how their tensors are laid out.

A back end is a module with the functions of `Passes`, or with those of `Scans`, each of which covers one direction of
one layer and leaves the large matrix products to torch. Shapes, types and devices have been checked, and T and B are
at least 1. Values have not: NaN and inf must reach the results, for a GradScaler to see.

All floating-point tensors of a call have one type, float32 or float64. Sequences are packed as in a PackedSequence:
[N, H] holds step 0's rows, then step 1's, and so on. Such a tensor has unit stride along H, but its rows may lie
further apart than H, as one direction's half of [N, 2H] does. All other tensors are contiguous.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from cola_kernels.reference import Settings
from cola_kernels.spec.design import GAIN as GAIN
from cola_kernels.spec.design import STATE

# The rows of what `teaching_signal` carries to the next step, as in reference.State. All are 0 in an unscored row.
PREV = STATE[2:6]


class Scan(NamedTuple):
    """Which rows a scan visits, in which order, and through which non-linearity."""

    steps: int  # T
    rows: int  # B
    # int64 [T + 1]: step t holds rows 0 to starts[t + 1] - starts[t] - 1, a number that never grows with t, from
    # index starts[t] on. None stands for t * B.
    starts: Tensor | None
    reverse: bool  # the direction's forward order is t = T - 1 ... 0, so shorter rows join late instead of ending early
    relu: bool  # slope = h > 0; otherwise tanh, with slope = 1 - h^2


class Scans(Protocol):
    def forward_scan(self, scan: Scan, x: Tensor, w_hh: Tensor, h: Tensor) -> None:
        """`x` [N, H] holds W_xh u + b and becomes the outputs. `h` [B, H] holds h_0 and becomes h_n.

        `w_hh` is [post, pre], as in torch.
        """

    def cola_scan(self, scan: Scan, g: Tensor, h: Tensor, stats: Tensor, settings: Settings, track: bool) -> None:
        """`g` [N, H] holds the gradient of the outputs `h` [N, H], with h_n's added, and becomes delta.

        Runs in forward order. A row is scored where its g is not all 0. With `track`, `stats` [GAIN, H] moves at each
        step; it is a copy that the caller drops if anything is not finite. Without, mu stays as it is throughout.
        """

    def bptt_scan(self, scan: Scan, g: Tensor, h: Tensor, w_hh: Tensor) -> None:
        """As `cola_scan`, against the forward order, for the exact delta = slope * (g + W_hh^T delta_next)."""

    def signal(
        self,
        s: Tensor,
        slope: Tensor,
        stats: Tensor,
        prev: Tensor | None,
        scored: Tensor | None,
        settings: Settings,
        delta: Tensor,
        now: Tensor,
    ) -> None:
        """One step of the rule. Fills `delta` [B, H] and `now` [PREV, B, H], and moves `stats` [GAIN, H].

        `prev` is the last step's `now`, and None stands for zeros. `scored` is bool [B], and None stands for all rows.
        An unscored row's s and slope may hold anything, and its delta is 0. A unit whose new statistics are not all
        finite keeps its old ones.
        """


class Layer(NamedTuple):
    """One layer's call. Its tensors are read-only, and all but the weights may have any strides."""

    inputs: Tensor  # [T, B, D], or packed [N, D]
    batch_sizes: Tensor | None  # int64 [T] on the CPU, exactly when the inputs are packed
    h_0: Tensor | None  # [directions, B, H]; None stands for zeros, and never goes with packed inputs
    weights: list[Tensor]  # for each direction W_xh, W_hh and, if the layer has them, its two biases
    directions: int
    relu: bool

    def rows(self) -> int:
        return (self.inputs if self.h_0 is None else self.h_0).shape[1]

    def weights_of(self, direction: int) -> list[Tensor]:
        count = len(self.weights) // self.directions
        return self.weights[direction * count : (direction + 1) * count]


class Cola(NamedTuple):
    stats: Tensor  # [directions, GAIN, H]
    settings: Settings
    track: bool  # move the statistics, unless a delta or a new statistic is not finite


class Grads(NamedTuple):
    """Fresh contiguous tensors, or None where not wanted."""

    inputs: Tensor | None
    h_0: Tensor | None
    weights: list[Tensor] | None  # for each direction, the gradient of W_xh, of W_hh and of either bias


class Passes(Protocol):
    """A layer's whole passes, products included. `ops.rnn_products` makes them out of any `Scans`."""

    def forward(self, layer: Layer, outputs: Tensor, h_n: Tensor) -> None:
        """Fills `outputs`, [T, B, directions * H] or [N, directions * H], and `h_n`."""

    def backward(
        self, layer: Layer, outputs: Tensor, g: Tensor | None, g_n: Tensor | None, cola: Cola | None, grads: Grads
    ) -> None:
        """Fills `grads`, exactly if `cola` is None. `g` and `g_n`, of any strides, belong to the outputs and to h_n."""

    def signal(self, *arguments: Any) -> None:
        """As `Scans.signal`."""
