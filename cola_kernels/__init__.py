"""Fused kernels that train recurrent and spiking networks online."""

from cola_kernels import ops, reference
from cola_kernels.checkpoint import load, save
from cola_kernels.nn.ensemble import Ensemble
from cola_kernels.nn.online_rnn import OnlineRNN

__all__ = [
    "Ensemble",
    "OnlineRNN",
    "load",
    "ops",
    "reference",
    "save",
]
