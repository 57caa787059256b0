"""What `RNN` and `teaching_signal` hand to a back end, and how their tensors are laid out.

A back end is a module with the functions of `Scans`, listed in `ops.backends`. A scan covers one direction of one
layer; the large matrix products before and after it are in `ops.rnn_products`. Shapes, types and devices have been
checked, and T and B are at least 1. Values have not: NaN and inf must reach the results, for a GradScaler to see.

All floating-point tensors of a call have one type, float32 or float64. Sequences are packed as in a PackedSequence:
[N, H] holds step 0's rows, then step 1's, and so on. Such a tensor has unit stride along H, but its rows may lie
further apart than H, as one direction's half of [N, 2H] does. All other tensors are contiguous.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from cola_kernels.job import STATE, STATS
from cola_kernels.reference import Settings

# The rows of the statistics, as in reference.LoopGain.
GAIN = STATS[:-1]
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
