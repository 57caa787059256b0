"""The Triton back end. It is imported on first use, so the rest of the package needs no Triton.

`online` is the step engine and `scan` the scan engine. Both inline the pieces in `common` and `cells`.

A tile of activations is [units, rows]. A small tile is replicated over warps, of which all load and one stores, so
`tl.debug_barrier()` stands between any load and store of one address within a program.
"""
