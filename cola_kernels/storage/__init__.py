"""The parts that checkpoints are built from."""
