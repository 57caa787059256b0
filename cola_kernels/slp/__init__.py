"""Self-lateral propagation: a change at one synapse spreads to its siblings on the same axon or dendrite."""

from cola_kernels.slp.network import Network
from cola_kernels.slp.operators import gain, spread
from cola_kernels.slp.optimizer import attach
from cola_kernels.slp.options import Options
from cola_kernels.slp.rule import preset, radii

__all__ = ["Network", "Options", "attach", "gain", "preset", "radii", "spread"]
