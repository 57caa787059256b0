"""The scan engine: any cell through time, with fixed weights.

`scans` launches the kernels of `recurrence` and `cola`. `steps` is one step of a tile, and `tape` says where data lies.
"""
