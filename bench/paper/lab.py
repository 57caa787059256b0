"""Makes each measurement once, and keeps it in a file."""

import json
import math
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.harness import THREAD_COUNTS, on_threads
from bench.paper import memory
from bench.paper.methods import LEARNERS, Trial
from bench.rivals.learner import STREAM_STEPS
from cola_kernels.storage.atomic import write_atomically
from cola_learn.tasks import TASKS, Problem, Source
from cola_learn.tasks.groups import folds
from cola_learn.training import Dataset, Sequences

PATHS = {
    "row-mnist": "mnist",
    "psmnist": "mnist",
    "row-cifar10": "cifar-10",
    "har": "har",
    "ptb-char": "ptb",
    "wikitext-2": "wikitext-2",
    "npz": "fsdd/fsdd_spikes.npz",
    "n-mnist": "nmnist/nmnist_small.tar.xz",
}
MOST_RATES = 6
SHORTEST_STRETCH = 0.15  # seconds
KINDS = ("scores", "memory", "times")


class Lab:
    """A measurement that is neither in the file nor of a kind in `kinds` comes back as NaN."""

    def __init__(self, data: Path, path: Path, kinds: list[str]) -> None:
        self.data, self.path, self.kinds = data, path, kinds
        self.records = json.loads(path.read_text("utf-8")) if path.exists() else {kind: {} for kind in KINDS}
        self._loaded = lru_cache(6)(self._load)

    def has(self, task: str) -> bool:
        return task not in PATHS or (self.data / PATHS[task]).exists()

    def problem(self, trial: Trial) -> Problem:
        """Spikes are scaled to suit the cell, and an .npz file's sequences get a tail that suits the rule."""
        cell = trial.recipe.cell if trial.task in ("npz", "n-mnist") else "tanh"
        rule, tail = (trial.recipe.rule, trial.recipe.tail) if trial.task == "npz" else (None, None)
        return self._loaded(trial.task, cell, trial.recipe.length, rule, tail)

    def metric(self, trial: Trial) -> str:
        return self.problem(trial).train.metric

    def _load(self, task: str, cell: str, length: int | None, rule: str | None, tail: int | None) -> Problem:
        path = self.data / PATHS[task] if task in PATHS else None
        recipe = Trial.of(task, cell=cell, length=length).but(rule=rule, tail=tail).recipe
        return TASKS[task].load(Source(path, recipe, {}, frozenset(vars(recipe))))

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path, json.dumps(self.records, indent=1).encode() + b"\n")

    def _once(self, kind: str, name: str, measure: Callable[[], float | None]) -> float:
        if name not in self.records[kind] and kind in self.kinds:
            self.records[kind][name] = measure()
            self.save()
            print(f"{name} -> {self.records[kind][name]}", flush=True)
        value = self.records[kind].get(name)
        return math.nan if value is None else value

    def _learner(self, trial: Trial) -> Any:
        return LEARNERS[trial.learner](TASKS[trial.task].new_net(self.problem(trial), trial.recipe))

    def _parts(self, trial: Trial, split: str) -> list[tuple[Dataset, Dataset]]:
        if split in ("test", "validation"):
            return [self.problem(trial).parts(split == "validation")]
        return [fold[1:] for fold in folds(self.problem(trial), self.data / PATHS[trial.task], split, 10)]

    def score(self, trial: Trial, split: str = "test") -> float:
        """`split` may also be "validation", or the name of groups to hold out in turn. NaN if training diverged."""

        def measure() -> float | None:
            scores = []
            for data, held_out in self._parts(trial, split):
                learner = self._learner(trial)
                try:
                    learner.fit(data, trial.recipe.plan())
                except FloatingPointError:
                    return None
                scores.append(held_out.score(learner.trained()))
            return fmean(scores) if all(map(math.isfinite, scores)) else None

        return self._once("scores", f"{split} of {trial}", measure)

    def scores(self, trial: Trial, seeds: int, split: str = "test") -> list[float]:
        return [self.score(trial.but(seed=seed), split) for seed in range(seeds)]

    def tuned(self, trial: Trial, epochs: float) -> Trial:
        """Doubles or halves lr for as long as that helps on validation data, in runs of `epochs`."""

        def error(lr: float) -> float:
            score = self.score(trial.but(epochs=epochs, lr=lr), "validation")
            return math.inf if math.isnan(score) else -score if self.metric(trial) == "accuracy" else score

        rates = [trial.recipe.lr, trial.recipe.lr * 2]
        while True:
            best = min(rates, key=error)
            if len(rates) == MOST_RATES or rates[0] < best < rates[-1]:
                return trial.but(lr=best)
            rates = [best / 2, *rates] if best == rates[0] else [*rates, best * 2]

    def _run_seconds(self, trial: Trial, threads: int) -> float:
        data, learner = self.problem(trial).train, self._learner(trial)
        with on_threads(threads):
            start = time.perf_counter()
            learner.fit(data, trial.recipe.plan())
            return time.perf_counter() - start

    def _epoch_seconds(self, trial: Trial, threads: int) -> float:
        """The better of two stretches that take just long enough to time. Shorter ones come first, as a warm-up."""
        data = self.problem(trial).train
        epochs = trial.recipe.batch_size * (2 if isinstance(data, Sequences) else STREAM_STEPS) / len(data)
        self._run_seconds(trial.but(epochs=epochs / 2), threads)
        while (seconds := self._run_seconds(trial.but(epochs=epochs), threads)) < SHORTEST_STRETCH:
            epochs *= min(8, math.ceil(1.2 * SHORTEST_STRETCH / seconds))
        return min(seconds, self._run_seconds(trial.but(epochs=epochs), threads)) / epochs

    def _fastest(self, trial: Trial) -> tuple[float, int]:
        """Seconds for an epoch, and the thread count that gave them. The rate and the seed do not change the work."""
        trial = trial.but(epochs=1, lr=0.002, seed=0)
        return min(
            (self._once("times", f"stretch of {trial} threads={n}", lambda n=n: self._epoch_seconds(trial, n)), n)
            for n in THREAD_COUNTS
        )

    def scaled_seconds(self, trial: Trial) -> float:
        """The run's training time, scaled up from a short stretch."""
        return self._fastest(trial)[0] * trial.recipe.epochs

    def whole_seconds(self, trial: Trial) -> float:
        """The run's training time, measured whole."""
        return self._once("times", f"whole of {trial}", lambda: self._run_seconds(trial, self._fastest(trial)[1]))

    def megabytes(self, trial: Trial, steps: int) -> float:
        """The peak for a batch of this many steps."""
        trial = trial.but(epochs=1, lr=1e-4)

        def measure() -> float:
            config = TASKS[trial.task].new_net(self.problem(trial), trial.recipe).config()
            return memory.peak_megabytes(trial.learner, config, steps, trial.recipe.batch_size)

        return self._once("memory", f"{steps} steps of {trial}", measure)
