"""Classifying images row by row, and sensor windows step by step."""

from dataclasses import replace
from pathlib import Path

from cola_learn.data.cifar import read_cifar10
from cola_learn.data.har import read_har
from cola_learn.data.mnist import permuted, read_mnist
from cola_learn.data.npz import read_npz
from cola_learn.tasks.task import Problem, Recipe, Source, Task, classification


def load_cifar10(source: Source) -> Problem:
    x_train, y_train, x_test, y_test = read_cifar10(source.path)
    return classification((x_train.reshape(-1, 32, 96), y_train, x_test.reshape(-1, 32, 96), y_test), source)


def load_psmnist(source: Source) -> Problem:
    x_train, y_train, x_test, y_test = read_mnist(source.path)
    x_train, x_test = (permuted(images).reshape(len(images), -1, 1) for images in (x_train, x_test))
    return classification((x_train, y_train, x_test, y_test), source)


def har_file(path: Path | None) -> Path | None:
    return path / "har_windows.npz" if path and (path / "har_windows.npz").exists() else path


def load_har(source: Source) -> Problem:
    path = har_file(source.path)
    arrays = read_npz(path).arrays if path and path.suffix == ".npz" else read_har(path)
    problem = classification(arrays, source, per_feature=True)
    # Windows overlap and come in order of subject, so a random part would be far easier than the test set.
    held = max(1, len(arrays[0]) // 5)
    return replace(problem, rest=problem.train[:-held], valid=problem.train[-held:])


ROW_MNIST = Task(
    "row-mnist",
    "Classify MNIST digits, one row of 28 pixels a step.",
    lambda source: classification(read_mnist(source.path), source),
    Recipe(lr=0.05, gain=0.5),
    others=(Recipe(cell="gru", window=28, sequence_loss="last", epochs=3, batch_size=32, lr=0.006),),
    better="--cell gru",
)
PSMNIST = Task(
    "psmnist",
    "Classify MNIST digits, one pixel a step in a shuffled order: 784 steps.",
    load_psmnist,
    # A memory well beyond the sequence lets its first pixels count as much as its last.
    Recipe(256, num_layers=2, cell="lru", memory=3000, sequence_loss="last", epochs=10, lr=0.8, weight_decay=1e-3),
)
ROW_CIFAR10 = Task("row-cifar10", "Classify CIFAR-10 images, one row of 32 RGB pixels a step.", load_cifar10, Recipe())
HAR = Task(
    "har",
    "Classify activities from 128 steps of a phone's motion sensors.",
    load_har,
    Recipe(epochs=5, batch_size=128),
    others=(Recipe(64, cell="gru", window=64, memory=8, epochs=8, batch_size=32, lr=0.012, weight_decay=0.1),),
    better="--cell gru",
    data_file=har_file,
)
