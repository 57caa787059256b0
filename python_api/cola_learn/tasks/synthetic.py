"""Tasks that make their own data."""

import torch

from cola_kernels.spec.checks import check_size
from cola_learn.data import synthetic
from cola_learn.tasks.task import Problem, Recipe, Source, Standardise, Task
from cola_learn.training import Sequences, Stream, Tagged

MOST_STEPS = 5000


def _refuse_data(source: Source) -> None:
    if source.path:
        raise ValueError("this task makes its own data; leave out --data")


def _length(source: Source, usual: int, least: int) -> int:
    _refuse_data(source)
    return check_size("length", usual if source.recipe.length is None else source.recipe.length, MOST_STEPS, least)


def load_adding(source: Source) -> Problem:
    length = _length(source, 50, 2)
    fewer = max(0.2, min(1, 50 / length))  # long sequences, so that they fit in memory
    parts = [synthetic.adding(round(fewer * count), length, seed) for count, seed in ((96_000, 0), (10_000, 1))]
    scale = Standardise.fit(parts[0][0], per_feature=True)
    # Taking the mean off the sums leaves their squared errors as they are.
    train, test = (Sequences.of(scale(torch.from_numpy(x)), y - 1) for x, y in parts)
    return Problem(train, test, {"input_size": 2, "output_size": 1, "loss": "mse"})


def load_delayed_xor(source: Source) -> Problem:
    length = _length(source, 20, 2)
    fewer = max(0.3, min(1, 200 / length))
    parts = [synthetic.delayed_xor(round(fewer * count), length, seed) for count, seed in ((64_000, 0), (10_000, 1))]
    train, test = (Sequences.of(*part) for part in parts)
    return Problem(train, test, {"input_size": 2, "output_size": 2})


def load_copy(source: Source) -> Problem:
    delay = _length(source, 510, 11) - 10
    train, test = (Tagged.of(*synthetic.copy(count, delay, seed), _one_hot) for count, seed in ((20_000, 0), (2000, 1)))
    return Problem(train, test, {"input_size": 9, "output_size": 8})


def _one_hot(ids: torch.Tensor) -> torch.Tensor:
    """A blank is all zeros."""
    return torch.nn.functional.embedding(ids.int(), torch.eye(10, 9, device=ids.device))


def load_evidence(source: Source) -> Problem:
    length = _length(source, 100, 52)
    parts = [synthetic.evidence(count, length, seed) for count, seed in ((10_000, 0), (2000, 1))]
    train, test = (Sequences.of(*part) for part in parts)
    return Problem(train, test, {"input_size": 40, "output_size": 2})


def load_lorenz(source: Source) -> Problem:
    _refuse_data(source)
    train, test = Stream.next_step(synthetic.lorenz(30_001)).split(1 / 3)
    return Problem(train, test, {"input_size": 3, "output_size": 3, "loss": "mse"})


ADDING = Task(
    "adding",
    "Add the two marked values in a sequence. Needs no data.",
    load_adding,
    Recipe(64, epochs=10, lr=0.01, gain=0.4, length=50),
    others=(
        Recipe(
            32, cell="gru", rule="eprop", window=25, sequence_loss="last", epochs=1, batch_size=16, lr=0.03, length=50
        ),
    ),
    better="--rule eprop",
)
DELAYED_XOR = Task(
    "delayed-xor",
    "Say whether a sequence's first and last steps differ in sign: long memory, no early signal. Needs no data.",
    load_delayed_xor,
    Recipe(256, cell="lru", sequence_loss="last", epochs=3, batch_size=32, lr=1.5, length=20),
    others=(Recipe(64, epochs=1, length=20),),
)
COPY = Task(
    "copy",
    "Repeat 5 symbols, each one of 8, after 500 blank steps. Needs no data.",
    load_copy,
    Recipe(128, cell="lru", epochs=1, batch_size=32, length=510),
)
EVIDENCE = Task(
    "evidence",
    "Count spiking cues on the left and the right, and say after a delay which side had more. Needs no data.",
    load_evidence,
    Recipe(
        64, cell="radlif", rule="eprop", window=10, sequence_loss="last", epochs=4, batch_size=32, lr=0.06, length=100
    ),
)
LORENZ = Task(
    "lorenz",
    "Predict the Lorenz system's next point. Needs no data.",
    load_lorenz,
    Recipe(64, epochs=10, batch_size=8, lr=0.02),
)
