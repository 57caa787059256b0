"""Classifies pen strokes of different lengths, with text labels, under scikit-learn's cross-validation."""

import numpy as np
from sklearn.model_selection import cross_val_score

from cola_learn import SequenceClassifier

rng = np.random.default_rng(0)
SHAPES = {
    "clockwise": lambda t: (np.sin(t), np.cos(t)),
    "anticlockwise": lambda t: (np.cos(t), np.sin(t)),
    "figure eight": lambda t: (np.sin(t), np.sin(2 * t)),
}


def stroke(shape):
    """[steps, 2], in pixels, from a random point of the shape."""
    t = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, rng.integers(30, 80))
    return (400 + 100 * np.column_stack(SHAPES[shape](t)) + rng.normal(0, 10, (len(t), 2))).astype(int)


labels = list(SHAPES) * 30
strokes = [stroke(label) for label in labels]

accuracy = cross_val_score(SequenceClassifier(random_state=0), strokes, labels, cv=3).mean()
print(f"cross-validated accuracy: {accuracy:.1%}")
