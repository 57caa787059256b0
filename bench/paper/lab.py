"""Makes each measurement once, and keeps it in a file."""

import json
import math
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from bench.harness import THREAD_COUNTS, on_threads
from bench.paper import memory
from bench.paper.methods import LAST_STEP, METHODS, Trial
from bench.rivals.backward import BPTT
from bench.rivals.learner import STREAM_WINDOW
from cola_kernels.storage.atomic import write_atomically
from cola_learn.tasks import TASKS, Problem, Source
from cola_learn.training import Sequences

FOLDERS = {"row-mnist": "mnist", "row-cifar10": "cifar-10", "har": "har", "ptb-char": "ptb", "wikitext-2": "wikitext-2"}
MOST_RATES = 6
SHORTEST_STRETCH = 0.15  # seconds
KINDS = ("scores", "memory", "times")


class Lab:
    """A measurement that is neither in the file nor of a kind in `kinds` comes back as NaN."""

    def __init__(self, data: Path, path: Path, kinds: list[str]) -> None:
        self.data, self.path, self.kinds = data, path, kinds
        self.records = json.loads(path.read_text("utf-8")) if path.exists() else {kind: {} for kind in KINDS}
        self.problem = cache(self._load)

    def has(self, task: str) -> bool:
        return task not in FOLDERS or (self.data / FOLDERS[task]).exists()

    def _load(self, task: str) -> Problem:
        path = self.data / FOLDERS[task] if task in FOLDERS else None
        return TASKS[task].load(Source(path, TASKS[task].recipe, {}))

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
        return METHODS[trial.method].learner(TASKS[trial.task].new_net(self.problem(trial.task), trial.recipe))

    def score(self, trial: Trial, validate: bool = False) -> float:
        """NaN if training diverged."""

        def measure() -> float | None:
            (data, held_out), learner = self.problem(trial.task).parts(validate), self._learner(trial)
            if isinstance(learner, BPTT):  # the same gradient, sooner; time and memory are measured on nn.RNN
                learner.fuse()
            try:
                learner.fit(data, trial.recipe.plan())
            except FloatingPointError:
                return None
            return score if math.isfinite(score := held_out.score(learner.trained())) else None

        return self._once("scores", f"{'validation' if validate else 'test'} of {trial}", measure)

    def scores(self, trial: Trial, seeds: int) -> list[float]:
        return [self.score(trial.but(seed=seed)) for seed in range(seeds)]

    def tuned(self, trial: Trial, epochs: float) -> Trial:
        """Doubles or halves lr for as long as that helps on validation data, in runs of `epochs`.

        On sequences, BPTT first picks between a loss at every step and a loss at the last.
        """
        data = self.problem(trial.task).train

        def error(candidate: Trial) -> float:
            score = self.score(candidate.but(epochs=epochs), validate=True)
            return math.inf if math.isnan(score) else -score if data.metric == "accuracy" else score

        if trial.method == "BPTT" and isinstance(data, Sequences):
            trial = min(trial, trial._replace(method=LAST_STEP), key=error)
        rates = [trial.recipe.lr, trial.recipe.lr * 2]
        while True:
            best = min(rates, key=lambda lr: error(trial.but(lr=lr)))
            if len(rates) == MOST_RATES or rates[0] < best < rates[-1]:
                return trial.but(lr=best)
            rates = [best / 2, *rates] if best == rates[0] else [*rates, best * 2]

    def _run_seconds(self, trial: Trial, threads: int) -> float:
        data, learner = self.problem(trial.task).train, self._learner(trial)
        with on_threads(threads):
            start = time.perf_counter()
            learner.fit(data, trial.recipe.plan())
            return time.perf_counter() - start

    def _epoch_seconds(self, trial: Trial, threads: int) -> float:
        """The better of two stretches that take just long enough to time. Shorter ones come first, as a warm-up."""
        data = self.problem(trial.task).train
        epochs = trial.recipe.batch_size * (2 if isinstance(data, Sequences) else 2 * STREAM_WINDOW) / len(data)
        self._run_seconds(trial.but(epochs=epochs / 2), threads)
        while (seconds := self._run_seconds(trial.but(epochs=epochs), threads)) < SHORTEST_STRETCH:
            epochs *= min(8, math.ceil(1.2 * SHORTEST_STRETCH / seconds))
        return min(seconds, self._run_seconds(trial.but(epochs=epochs), threads)) / epochs

    def _fastest(self, trial: Trial) -> tuple[float, int]:
        """Seconds for an epoch, and the thread count that gave them. The rate does not change the work."""
        trial = trial.but(epochs=1, lr=Trial.of(trial.task, trial.method).recipe.lr / 4)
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

    def megabytes(self, trial: Trial, steps: int | None = None) -> float:
        """The peak for one batch of the task's sequences or of its stream, or for one of `steps` steps."""
        problem, recipe = self.problem(trial.task), trial.recipe
        steps = steps or (int(problem.train.lengths[0]) if isinstance(problem.train, Sequences) else STREAM_WINDOW)
        layer = problem.layer | {"hidden_size": recipe.hidden_size, "update": recipe.update, "lr": 1e-4}
        name = f"{trial.task} by {trial.method}: steps={steps} rows={recipe.batch_size} hidden={recipe.hidden_size}"
        return self._once("memory", name, lambda: memory.peak_megabytes(trial.method, layer, steps, recipe.batch_size))
