"""The Triton back end. It is imported on first use, so the rest of the package needs no Triton.

Pieces, inlined into every kernel: `tiles` (products and sums), `rule`, `cells`, `losses`, `step_size`.
OnlineRNN: `online` picks a path from `table`, `feed` stages the data in a `workspace`, `resident` or `tiled` runs.
RNN and teaching_signal: `scans`.

A tile of activations is [units, rows]. A small tile is replicated over warps, of which all load and one stores, so
`tl.debug_barrier()` stands between any load and store of one address within a program.
"""
