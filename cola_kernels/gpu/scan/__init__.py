"""The scan engine: recurrences with fixed weights. `scans` launches the kernels."""
