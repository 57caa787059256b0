"""Fused kernels that train recurrent and spiking networks online."""

from cola_kernels import cells, distributed, ops, reference, slp
from cola_kernels.checkpoint import load, save
from cola_kernels.criticality import init_critical_, lyapunov_exponent
from cola_kernels.diagnostics import Diagnosis, diagnose
from cola_kernels.nir_export import to_nir
from cola_kernels.nn.conv_rnn import ConvRNN
from cola_kernels.nn.convert import convert
from cola_kernels.nn.egru import EGRU
from cola_kernels.nn.ensemble import Ensemble
from cola_kernels.nn.online_rnn import OnlineRNN
from cola_kernels.nn.recurrent import Recurrent
from cola_kernels.nn.rnn import GRU, LSTM, RNN
from cola_kernels.nn.traces import Traces

__all__ = [
    "EGRU",
    "GRU",
    "LSTM",
    "RNN",
    "ConvRNN",
    "Diagnosis",
    "Ensemble",
    "OnlineRNN",
    "Recurrent",
    "Traces",
    "cells",
    "convert",
    "diagnose",
    "distributed",
    "init_critical_",
    "load",
    "lyapunov_exponent",
    "ops",
    "reference",
    "save",
    "slp",
    "to_nir",
]
