"""Tasks that make their own data."""

from cola_learn.data import synthetic
from cola_learn.tasks.task import Problem, Recipe, Source, Task
from cola_learn.training import Sequences


def load_adding(source: Source) -> Problem:
    train, test = (Sequences.of(*synthetic.adding(count, 50, seed)) for count, seed in ((96_000, 0), (10_000, 1)))
    return Problem(train, test, {"input_size": 2, "output_size": 1, "loss": "mse"})


ADDING = Task("adding", "Add the two marked values among 50. Needs no data.", load_adding, Recipe(64, epochs=1))
