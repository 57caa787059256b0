"""What `cola-kernels check` runs: the `cases`, for `correctness` and for `speed`."""
