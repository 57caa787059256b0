"""A fixed net: banks of LRU resonators, under units that are pooled over time."""

from typing import NamedTuple

import numpy as np

MIXTURES = 4  # of the channels, for each bank; resonator j reads mixture j % MIXTURES
TAPS = 3  # steps that a bank's filter reads
SOURCES = 4  # outputs of its bank that a unit reads
POOLS = ("count", "rises", "maximum")


class PooledNet(NamedTuple):
    """Contiguous float32 arrays, except for `sources`, which is int32."""

    mixtures: np.ndarray  # [banks, MIXTURES, D]
    filters: np.ndarray  # [banks, TAPS], the oldest step first
    constants: np.ndarray  # [banks, resonators, 2]: the LRU's nu and theta
    sources: np.ndarray  # [banks, units, SOURCES]: output 2j is Re c of resonator j, and 2j + 1 is Im c
    weights: np.ndarray  # [banks, units, SOURCES]
    thresholds: np.ndarray  # [banks, units], none below 0

    def initial_state(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """The resonators' outputs [rows, banks, 2 * resonators] and the pools [rows, banks, POOLS, units]: zeros."""
        banks, resonators, _ = self.constants.shape
        outputs = np.zeros((rows, banks, 2 * resonators), np.float32)
        return outputs, np.zeros((rows, banks, len(POOLS), self.thresholds.shape[1]), np.float32)
