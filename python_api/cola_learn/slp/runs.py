"""One training run, and the paper's measures of the network that it leaves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from cola_kernels.slp import Network
from cola_learn.slp.data import Data, Samples

ADD, MULTIPLY_ADD = 0.9, 4.6  # picojoules, as Eq. 13 has them
WINDOW = 1000  # samples that the running accuracy is taken over


def predict(net: Network, samples: Samples) -> np.ndarray:
    return net(samples.inputs).argmax(1).numpy()


def accuracy(net: Network, samples: Samples) -> float:
    return float(np.mean(predict(net, samples) == samples.labels))


@dataclass
class Run:
    net: Network
    data: Data
    seconds: float = 0.0  # of training alone
    held_out: list[float] = field(default_factory=list)  # the accuracy after each epoch
    correct: list[np.ndarray] = field(default_factory=list)  # for each epoch and sample, before its update

    def train(self, epochs: int, shift: int = 0, show: Callable[[float, str], None] | None = None) -> "Run":
        start = time.perf_counter()

        def after_epoch(epoch: int, correct: np.ndarray) -> None:
            nonlocal start
            self.seconds += time.perf_counter() - start
            self.correct.append(correct)
            self.held_out.append(accuracy(self.net, self.data.held_out))
            if show:
                show(epoch / epochs, f"epoch {epoch}, training accuracy {correct.mean():.2%}")
            start = time.perf_counter()

        augment = self.data.shifter(shift) if shift else None
        self.net.fit(*self.data.train, epochs, augment=augment, after_epoch=after_epoch)
        return self

    def running_accuracy(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples seen, and the accuracy on the last WINDOW of them."""
        totals = np.cumsum(np.concatenate([[0], *self.correct]))
        window = min(WINDOW, len(totals) - 1)
        return np.arange(window, len(totals)), (totals[window:] - totals[:-window]) / window

    def confusion(self) -> np.ndarray:
        """Held-out counts [true class, predicted class]."""
        classes, samples = self.data.classes, self.data.held_out
        return np.bincount(samples.labels * classes + predict(self.net, samples), minlength=classes**2).reshape(
            classes, -1
        )

    def weight_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """For each neuron of the first hidden layer, the sum of |W| into it and out of it."""
        return self.net.weights[0].abs().sum(0).numpy(), self.net.weights[1].abs().sum(1).numpy()

    def measures(self) -> dict[str, float | None]:
        options, inputs = self.net.options, self.data.held_out.inputs
        rates = [float(inputs.mean()), *(float(layer.mean()) for layer in self.net.rates(inputs))]
        synapses = [m * n * density for (m, n), density in zip(pairwise(options.sizes), options.density, strict=True)]
        conventional = MULTIPLY_ADD * sum(synapses)
        spiking = ADD * options.steps * float(np.dot(synapses, rates[: len(synapses)]))
        energy = conventional if options.engine == "rate" else spiking
        seen, running = self.running_accuracy()
        needed = int(seen[np.argmax(running >= 0.9)]) if running.max() >= 0.9 else None

        errors = self.confusion()[~np.eye(self.data.classes, dtype=bool)]
        shares = errors[errors > 0] / errors.sum()
        incoming, outgoing = (float(sums.std() / (sums.mean() or 1)) for sums in self.weight_sums())
        return {
            "hidden_rate": rates[1],
            "incoming_weight_spread": incoming,
            "outgoing_weight_spread": outgoing,
            "confusion_evenness": float(-shares @ np.log(shares) / np.log(len(errors))) if len(shares) else None,
            "samples_to_90_percent": needed,
            "picojoules_per_sample": energy,
            "conventional_picojoules_per_sample": conventional,
            "picojoules_to_90_percent": None if needed is None else needed * energy,
        }
