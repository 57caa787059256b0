"""The rule in float64 NumPy: the oracle that every kernel is tested against."""
