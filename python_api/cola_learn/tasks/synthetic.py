"""Tasks that make their own data."""

import torch

from cola_learn.data import synthetic
from cola_learn.tasks.task import Problem, Recipe, Source, Standardise, Task
from cola_learn.training import Sequences, Stream


def _refuse_data(source: Source) -> None:
    if source.path:
        raise ValueError("this task makes its own data; leave out --data")


def load_adding(source: Source) -> Problem:
    _refuse_data(source)
    parts = [synthetic.adding(count, 50, seed) for count, seed in ((96_000, 0), (10_000, 1))]
    scale = Standardise.fit(parts[0][0], per_feature=True)
    # Taking the mean off the sums leaves their squared errors as they are.
    train, test = (Sequences.of(scale(torch.from_numpy(x)), y - 1) for x, y in parts)
    return Problem(train, test, {"input_size": 2, "output_size": 1, "loss": "mse"})


def load_delayed_xor(source: Source) -> Problem:
    _refuse_data(source)
    train, test = (Sequences.of(*synthetic.delayed_xor(count, 20, seed)) for count, seed in ((64_000, 0), (10_000, 1)))
    return Problem(train, test, {"input_size": 2, "output_size": 2})


def load_lorenz(source: Source) -> Problem:
    _refuse_data(source)
    train, test = Stream.next_step(synthetic.lorenz(30_001)).split(1 / 3)
    return Problem(train, test, {"input_size": 3, "output_size": 3, "loss": "mse"})


ADDING = Task(
    "adding",
    "Add the two marked values among 50. Needs no data.",
    load_adding,
    Recipe(64, epochs=10, lr=0.01, gain=0.4),
)
DELAYED_XOR = Task(
    "delayed-xor",
    "Say whether the first and last of 20 steps differ in sign: long memory, no early signal. Needs no data.",
    load_delayed_xor,
    Recipe(64, epochs=1),
)
LORENZ = Task(
    "lorenz",
    "Predict the Lorenz system's next point. Needs no data.",
    load_lorenz,
    Recipe(64, epochs=10, batch_size=8, lr=0.02),
)
