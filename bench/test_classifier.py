"""SequenceClassifier's accuracy, calibration and speed, beside MiniRocket.

AEON_PYTHON names a Python that has aeon. Without it, only MiniRocket's published figures are shown.
"""

import csv
import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from bench.harness import THREAD_COUNTS, Table, on_threads
from cola_learn import SequenceClassifier
from cola_learn.data.mnist import read_mnist
from tests.support import data_folder

OURS, SEEDS = "cola-kernels", range(3)
MULTIVARIATE = "BasicMotions", "JapaneseVowels"
LARGE = Table("SequenceClassifier on larger sets, the mean of 3 seeds")


def arrays(path):
    with np.load(path) as file:
        return [file[key] for key in ("x_train", "y_train", "x_test", "y_test")]


def ucr_files():
    return sorted(data_folder("ucr").glob("*.npz"))


def scores(model, X, y):
    """The accuracy and the mean confidence."""
    probabilities = model.predict_proba(X)
    return np.mean(model.classes_[probabilities.argmax(1)] == y), probabilities.max(1).mean()


def one_sorted_pass(X, y):
    model, order = SequenceClassifier(random_state=0), np.argsort(y, kind="stable")
    for batch in np.split(order, range(32, len(y), 32)):
        model.partial_fit(X[batch], y[batch], classes=np.unique(y))
    return model


def test_ucr_accuracy(show):
    with (data_folder("ucr") / "minirocket.csv").open(encoding="utf-8") as file:
        published = {row["name"]: float(row["accuracy"]) for row in csv.DictReader(file)}
    rows = {}
    for path in ucr_files():
        X, y, *test = arrays(path)
        accuracy, confidence = np.mean([scores(SequenceClassifier(random_state=s).fit(X, y), *test) for s in SEEDS], 0)
        streamed = one_sorted_pass(X, y).score(*test)
        rows[path.stem] = accuracy, published[path.stem], confidence, abs(confidence - accuracy), streamed
    values = np.array(list(rows.values()))
    rows |= {"mean of the development half": values[::2].mean(0), "mean of the other half": values[1::2].mean(0)}
    rows["mean"] = values.mean(0)
    columns = "accuracy", "MiniRocket, published", "confidence", "its distance", "one pass, sorted by label"
    table = Table("SequenceClassifier on UCR sets: test accuracy, the mean of 3 seeds")
    for name, row in rows.items():
        table.notes[name] = {column: f"{value:.3f}" for column, value in zip(columns, row, strict=True)}
    show(table)


def aeon(*arguments):
    if "AEON_PYTHON" not in os.environ:
        pytest.skip("needs AEON_PYTHON, a Python that has aeon")
    command = [os.environ["AEON_PYTHON"], "-P", Path(__file__).parent / "peers" / "minirocket.py", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_beside_aeon(show, tmp_path):
    """Both are warmed up, and each gets the better of one thread and all."""
    for name in MULTIVARIATE:
        aeon("export", name, tmp_path / f"{name}.npz")
    paths = [*ucr_files(), *(tmp_path / f"{name}.npz" for name in MULTIVARIATE)]
    peers = [json.loads(line) for line in aeon("run", *paths).splitlines()]
    table = Table(f"Fit and predict: milliseconds, beside MiniRocket in aeon {peers[0]['version']}")
    SequenceClassifier().fit(*arrays(paths[0])[:2])
    for path, peer in zip(paths, peers, strict=True):
        X, y, unseen, labels = arrays(path)
        for threads in THREAD_COUNTS:
            with on_threads(threads):
                start = time.perf_counter()
                predictions = SequenceClassifier(random_state=0).fit(X, y).predict(unseen)
                table.add(path.stem, OURS, 1e3 * (time.perf_counter() - start))
        table.add(path.stem, "aeon", 1e3 * peer["seconds"])
        accuracies = {"our accuracy": np.mean(predictions == labels), "aeon's": peer["accuracy"]}
        table.notes[path.stem] = {name: f"{value:.3f}" for name, value in accuracies.items()}
    show(table)


SETS = {
    "Row-MNIST": lambda: read_mnist(data_folder("mnist")),
    "HAR (rebuilt)": lambda: arrays(data_folder("har") / "har_windows.npz"),
}


@pytest.mark.parametrize("name", SETS)
def test_larger_sets(show, name):
    X, y, *test = SETS[name]()
    models = [SequenceClassifier(random_state=seed).fit(X, y) for seed in SEEDS]
    accuracy, confidence = np.mean([scores(model, *test) for model in models], 0)
    LARGE.notes[name] = {
        "model": models[0].cell_,
        "accuracy": f"{accuracy:.3f}",
        "confidence": f"{confidence:.3f}",
        "one pass, sorted by label": f"{one_sorted_pass(X, y).score(*test):.3f}",
    }
    show(LARGE)
