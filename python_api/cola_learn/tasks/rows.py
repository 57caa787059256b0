"""Classifying images row by row, and sensor windows step by step."""

from cola_learn.data.mnist import read_mnist
from cola_learn.tasks.task import Recipe, Task, classification

ROW_MNIST = Task(
    "row-mnist",
    "Classify MNIST digits, one row of 28 pixels a step.",
    lambda source: classification(read_mnist(source.path), source),
    Recipe(),
)
