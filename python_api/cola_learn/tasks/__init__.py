"""The task table. Each entry is a `cola-kernels train` command, and `evaluate` can score the models that it saves."""

from cola_learn.tasks import cells, npz, rows, synthetic, text
from cola_learn.tasks.recipe import Recipe
from cola_learn.tasks.task import Problem, Source, Task

_TABLE = [
    synthetic.ADDING,
    synthetic.DELAYED_XOR,
    synthetic.COPY,
    synthetic.EVIDENCE,
    synthetic.LORENZ,
    rows.ROW_MNIST,
    rows.PSMNIST,
    rows.ROW_CIFAR10,
    rows.HAR,
    text.PTB_CHAR,
    text.WIKITEXT_2,
    text.TEXT,
    *cells.TASKS,
    npz.NPZ,
]
TASKS = {task.name: task for task in _TABLE}

__all__ = ["TASKS", "Problem", "Recipe", "Source", "Task"]
