"""aeon's MiniRocket, as a program of its own: aeon needs an older NumPy, so it may be in another environment.

python minirocket.py export NAME FILE      writes one of aeon's own data sets as an .npz file, padded with NaN
python minirocket.py run FILE...           prints each file's accuracy and seconds, warmed up, as a line of JSON
"""

import json
import os
import sys
import time

import numpy as np


def export(name: str, path: str) -> None:
    from aeon import datasets

    load = {"BasicMotions": datasets.load_basic_motions, "JapaneseVowels": datasets.load_japanese_vowels}[name]
    splits = {split: load(split) for split in ("train", "test")}
    longest = max(series.shape[1] for X, _ in splits.values() for series in X)
    arrays = {}
    for split, (X, y) in splits.items():
        padded = [np.pad(series, ((0, 0), (0, longest - series.shape[1])), constant_values=np.nan) for series in X]
        arrays |= {f"x_{split}": np.swapaxes(padded, 1, 2), f"y_{split}": y}
    np.savez(path, **arrays)


def run(paths: list[str]) -> None:
    import aeon
    from aeon.classification.convolution_based import MiniRocketClassifier

    def fit_and_score(path: str, threads: int) -> tuple[float, float]:
        with np.load(path) as file:
            x_train, x_test = (
                np.nan_to_num(np.atleast_3d(file[key])).swapaxes(1, 2).copy() for key in ("x_train", "x_test")
            )
            y_train, y_test = file["y_train"], file["y_test"]
        start = time.perf_counter()
        predictions = MiniRocketClassifier(n_jobs=threads, random_state=0).fit(x_train, y_train).predict(x_test)
        return time.perf_counter() - start, float(np.mean(predictions == y_test))

    for path in paths[0], paths[-1]:  # compiles for one channel and for many
        fit_and_score(path, 1)
    for path in paths:
        seconds, accuracy = min(fit_and_score(path, threads) for threads in (1, len(os.sched_getaffinity(0))))
        print(json.dumps({"seconds": seconds, "accuracy": accuracy, "version": aeon.__version__}))


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(*sys.argv[2:])
    else:
        run(sys.argv[2:])
