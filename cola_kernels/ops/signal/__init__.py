"""`teaching_signal`: one step of the rule, for any cell."""

from cola_kernels.ops.signal.call import teaching_signal

__all__ = ["teaching_signal"]
