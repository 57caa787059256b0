"""The rules in float64 NumPy: the oracle that every kernel is tested against.

Read `rule` for the paper's equations, `online` for one step of a network and `sequence` for the time loop. `cells` and
`losses` have one file for each entry.
"""

from cola_kernels.reference.network import Network
from cola_kernels.reference.rule import LoopGain, Signal, teaching_signal, track_loop_gain
from cola_kernels.reference.sequence import Sequences, run
from cola_kernels.spec.settings import Settings

__all__ = ["LoopGain", "Network", "Sequences", "Settings", "Signal", "run", "teaching_signal", "track_loop_gain"]
