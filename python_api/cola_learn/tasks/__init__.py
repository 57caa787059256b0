"""The task table. Each entry is a `cola-kernels train` command, and `evaluate` can score the models that it saves."""

from cola_learn.tasks import rows, synthetic
from cola_learn.tasks.task import Problem, Recipe, Source, Task

_TABLE = [
    synthetic.ADDING,
    rows.ROW_MNIST,
]
TASKS = {task.name: task for task in _TABLE}

__all__ = ["TASKS", "Problem", "Recipe", "Source", "Task"]
