"""The parts of `Forecaster` that run in Python."""
