"""Trains and scores any layer that has OnlineRNN's `learn`, `forward` and `pool`, or an Ensemble, on data in memory."""

from cola_learn.training.loop import Dataset, Plan, Progress, fit, train
from cola_learn.training.sequences import Sequences
from cola_learn.training.stream import Stream
from cola_learn.training.tagged import Tagged

__all__ = ["Dataset", "Plan", "Progress", "Sequences", "Stream", "Tagged", "fit", "train"]
