"""The step engine. `call` stages the data in a `workspace`, and runs the `resident` kernel or the `tiled` ones."""
