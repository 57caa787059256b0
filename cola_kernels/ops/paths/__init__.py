"""Which of an engine's GPU paths takes a call.

A path must first pass a `trial` on this machine, and `verdicts` remembers the outcome. `choice` sends a call down the
first path that has passed. `online` and `scan` describe each engine's calls as a `Job`.
"""
