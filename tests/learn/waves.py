"""Small labelled data for the estimators' tests."""

import numpy as np

from cola_learn import SequenceClassifier
from tests.support import data_folder

NAMES = np.array(["slow", "=fast", "schnäller"])


def waves(count, seed=0, steps=30):
    """[count, steps, 2], in three classes that differ in frequency alone."""
    rng, ids = np.random.default_rng(seed), np.arange(count) % 3
    phase = (0.2 + 0.35 * ids)[:, None] * np.arange(steps) + rng.uniform(0, 7, (count, 1))
    return np.stack([np.sin(phase), np.cos(phase)], -1) + 0.1 * rng.standard_normal((count, steps, 2)), NAMES[ids]


def overlapping(count, seed=0, share=0.5):
    """[count, 30] of noise, a little higher in class 1, which has this `share`. No model can tell them apart well."""
    rng = np.random.default_rng(seed)
    y = (rng.random(count) < share).astype(int)
    return rng.standard_normal((count, 30)) + 0.3 * y[:, None], y


def ucr(name):
    with np.load(data_folder("ucr") / f"{name}.npz") as file:
        return [file[key] for key in ("x_train", "y_train", "x_test", "y_test")]


def small(**options):
    return SequenceClassifier(**{"hidden_size": 16, "epochs": 5, "random_state": 0} | options)
