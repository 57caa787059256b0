"""Sends a call down the first path that this GPU takes."""

from triton.runtime.errors import OutOfResources

from cola_kernels.gpu.online import call, table
from cola_kernels.spec.design import Design
from cola_kernels.spec.online import Batch, Faults, Model, Results


def run(design: Design, models: list[Model], batch: Batch, results: Results, barrier: bool) -> Faults:
    """`barrier` allows the path whose programs wait for each other."""
    *resident, last = table.eligible(call.problem_of(design, models, batch, results))
    for path in resident:
        if path == "split" and not barrier:
            continue
        try:
            return call.run(path, design, models, batch, results)
        except (OutOfResources, RuntimeError) as error:
            if not isinstance(error, OutOfResources) and "cooperative" not in str(error):
                raise
    return call.run(last, design, models, batch, results)
