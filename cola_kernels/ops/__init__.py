"""The operators behind the layers. They pick the back end."""

from cola_kernels.ops.signal import teaching_signal

__all__ = ["teaching_signal"]
