"""How close a recurrent network runs to the edge of chaos, and the gain that puts it there."""

from cola_kernels.criticality.exponent import init_critical_, lyapunov_exponent

__all__ = ["init_critical_", "lyapunov_exponent"]
