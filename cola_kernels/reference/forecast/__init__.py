"""The forecaster's steps in NumPy, on the same state as `cpu.forecast`."""

from cola_kernels.reference.forecast.steps import predict, update

__all__ = ["predict", "update"]
