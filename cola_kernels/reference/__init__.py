"""The rule in float64 NumPy: the oracle that every kernel is tested against.

Read `rule` for the paper's equations, `online` for one step of a network and `sequence` for the time loop.
`egru` and `conv_rnn` each hold one step of that cell.
"""

from cola_kernels.reference.cells import Neurons, State
from cola_kernels.reference.online import Layer, Network
from cola_kernels.reference.rule import LoopGain, Settings, Signal, teaching_signal, track_loop_gain
from cola_kernels.reference.sequence import Sequences, run
from cola_kernels.reference.step_size import Norms

__all__ = [
    "Layer",
    "LoopGain",
    "Network",
    "Neurons",
    "Norms",
    "Sequences",
    "Settings",
    "Signal",
    "State",
    "run",
    "teaching_signal",
    "track_loop_gain",
]
