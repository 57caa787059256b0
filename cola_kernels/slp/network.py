"""The excitatory/inhibitory network that learns with SLP."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cola_kernels import checkpoint
from cola_kernels.cpu import slp as kernels
from cola_kernels.cpu.slp import Encoding, Layer, Lesson
from cola_kernels.nn.base import check_size, keep_precision, master_dtype
from cola_kernels.slp import gradient
from cola_kernels.slp.matrices import as_real, to_numpy
from cola_kernels.slp.options import MOST_STEPS, Options
from cola_kernels.slp.rule import check_range

# With Dale's signs and full-size output weights, the feedback loop runs away.
_OUTPUT_SCALE = 0.2


@checkpoint.register
class Network(nn.Module):
    """A classifier of inputs in [0, 1], whose weight updates go through SLP. It runs on the CPU.

    Args:
        sizes: (inputs, hidden, classes). The gradient engine takes further hidden layers.
        engine: "spiking" (LIF neurons and STDP on spike counts), "rate" (the same network and STDP without spikes) or
            "gradient" (LIF neurons and a surrogate gradient).
        seed: fixes the first weights, the connections, the input spikes and the shuffling. By default it is drawn from
            torch's generator.
        options: the other fields of `Options`, such as `form`, `strengths` and `lr`.

    Attributes:
        weights, biases: one for each layer; weights are [pre, post].
        seen: how many samples it has learnt from.
    """

    seen: Tensor

    @torch.inference_mode(False)
    def __init__(
        self,
        sizes: Sequence[int],
        *,
        engine: str = "spiking",
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        dtype = master_dtype(dtype)
        seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
        self.options = Options.of(sizes, engine, seed=seed, **options)
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        self.register_buffer("seen", torch.tensor(0))
        generator = torch.Generator().manual_seed(self.options.seed)
        for index, (m, n) in enumerate(pairwise(self.options.sizes)):
            density = self.options.density[index]
            weight = (2 * torch.rand(m, n, generator=generator) - 1) * (6 / (m + n)) ** 0.5
            if engine != "gradient" and index == 1:
                weight = _OUTPUT_SCALE * weight.abs()
                weight[1::2] *= -1
            mask = torch.rand(m, n, generator=generator) < density if density < 1 else None
            if mask is not None:
                weight = torch.where(mask, weight / density**0.5, 0)
            self.register_buffer(f"mask{index}", mask)
            self.weights.append(nn.Parameter(weight.to(dtype), requires_grad=False))
            self.biases.append(nn.Parameter(torch.zeros(n, dtype=dtype), requires_grad=False))

    @property
    def masks(self) -> list[Tensor | None]:
        """For each layer, True where a synapse exists; None if all do."""
        return [getattr(self, f"mask{index}") for index in range(len(self.weights))]

    def config(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        return dict(vars(self.options))

    def extra_repr(self) -> str:
        return f"{list(self.options.sizes)}, engine={self.options.engine!r}, form={self.options.form!r}"

    def forward(self, inputs: Any, *, steps: int | None = None) -> Tensor:
        """Scores [N, classes] for inputs [N, features]: the largest is the prediction.

        Every sample sees the same random numbers, so its scores do not depend on the others. More `steps` than in
        training average out more of the input noise.
        """
        return self._infer(self._inputs(inputs), steps, None)

    def rates(self, inputs: Any) -> list[Tensor]:
        """Spikes per neuron and step, [N, size], in each layer after the input. The gradient engine's last has none."""
        inputs = self._inputs(inputs)
        sizes = self.options.sizes[1 : -1 if self.options.engine == "gradient" else None]
        rates = self.biases[0].new_empty(len(inputs), sum(sizes))
        self._infer(inputs, None, rates)
        return list(rates.split(list(sizes), 1))

    def learn(self, inputs: Any, labels: Any, *, order: Any = None, lr_scale: Any = 1.0) -> Tensor:
        """One pass, with an update after each batch. Returns each sample's scores from before its update.

        Args:
            labels: class ids [N].
            order: the samples to take, in turn. By default, all as they come.
            lr_scale: a factor on the learning rates: a number, or one for each batch.
        """
        inputs = self._inputs(inputs)
        labels = self._labels(labels, len(inputs))
        order = np.arange(len(inputs)) if order is None else _ids("order", order, len(inputs))
        scales, batches = np.array(to_numpy(lr_scale), np.float64), -(-len(order) // self.options.batch_size)
        if scales.shape not in ((), (batches,)):
            raise ValueError(f"lr_scale has shape {list(scales.shape)}, expected a number or [{batches}], one a batch")
        check_range("lr_scale", scales.min(initial=0) or scales.max(initial=0))
        return self._learn(inputs, Lesson(labels, order, np.broadcast_to(scales, batches), self.seen))

    def fit(
        self, inputs: Any, labels: Any, epochs: int = 1, *, after_epoch: Callable[[int, float], None] | None = None
    ) -> Self:
        """Shuffled passes, over which the learning rates fall to zero along half a cosine.

        `after_epoch(number, accuracy)` gets the share of that epoch's samples that were right before their update.
        """
        inputs = self._inputs(inputs)
        labels = self._labels(labels, len(inputs))
        epochs, batches = check_size("epochs", epochs), -(-len(inputs) // self.options.batch_size)
        for epoch in range(epochs if batches else 0):
            order = np.random.default_rng([self.options.seed, 1 + int(self.seen)]).permutation(len(inputs))
            scales = (1 + np.cos(np.pi * (epoch + np.arange(batches) / batches) / epochs)) / 2
            scores = self._learn(inputs, Lesson(labels, order, scales, self.seen))
            if after_epoch:
                after_epoch(epoch + 1, float(np.mean(scores.numpy().argmax(1) == labels[order])))
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keep_precision(fn), recurse)

    def _learn(self, inputs: np.ndarray, lesson: Lesson) -> Tensor:
        layers, options = self._layers(), self.options
        if max(options.lr) * lesson.lr_scale.max(initial=0) * options.weight_decay > 1:
            raise ValueError("lr * lr_scale * weight_decay is above 1, which would flip the weights; lower one of them")
        encoding = Encoding(options.steps, self._stream() + 1 + int(self.seen), 1)
        if options.engine == "gradient":
            return gradient.learn(options, encoding, layers, inputs, lesson)
        torch.autograd.graph.increment_version([*self.weights, *self.biases])
        return kernels.network(options, encoding, layers, inputs, lesson)

    def _infer(self, inputs: np.ndarray, steps: int | None, rates: Tensor | None) -> Tensor:
        steps = self.options.steps if steps is None else check_size("steps", steps, MOST_STEPS)
        encoding = Encoding(steps, self._stream(), 0)
        with torch.no_grad():
            if self.options.engine == "gradient":
                return gradient.infer(self.options, encoding, self._layers(), inputs, rates)
            return kernels.network(self.options, encoding, self._layers(), inputs, rates=rates)

    def _stream(self) -> int:
        """The random stream for prediction; those of the training samples follow it. Near seeds land far apart."""
        return self.options.seed * 0x9E3779B9 % 2**32

    def _layers(self) -> list[Layer]:
        """The kernels write where the tensors live, so they must still be what the constructor made."""
        layers, dtype = [], master_dtype(self.weights[0].dtype)
        _check_tensor("seen", self.seen, (), torch.int64)
        for index, (shape, mask) in enumerate(zip(pairwise(self.options.sizes), self.masks, strict=True)):
            weight, bias = self.weights[index], self.biases[index]
            _check_tensor(f"weights[{index}]", weight, shape, dtype)
            _check_tensor(f"biases[{index}]", bias, shape[1:], dtype)
            if mask is not None:
                _check_tensor(f"mask{index}", mask, shape, torch.bool)
            layers.append(Layer(weight, bias, mask, self.options.rule(index), self.options.lr[index]))
        return layers

    def _inputs(self, inputs: Any) -> np.ndarray:
        inputs, width = to_numpy(inputs), self.options.sizes[0]
        if inputs.ndim != 2 or inputs.shape[1] != width:
            raise ValueError(f"inputs has shape {list(inputs.shape)}, expected [N, {width}]")
        inputs = inputs if inputs.dtype in (bool, np.uint8) else as_real("inputs", inputs)
        # As unsigned integers, NaN and negative numbers are above 1 too, so one pass clears nearly all inputs.
        bits = f"u{inputs.itemsize}"
        if inputs.view(bits).max(initial=0) <= np.ones((), inputs.dtype).view(bits):
            return inputs
        for sample, feature in np.argwhere(~((inputs >= 0) & (inputs <= 1)))[:1]:
            raise ValueError(
                f"inputs[{sample}, {feature}] is {inputs[sample, feature]}, expected a spike probability from 0 to 1; "
                "scale the inputs (pixels by 1 / 255)"
            )
        return inputs

    def _labels(self, labels: Any, count: int) -> np.ndarray:
        labels = _ids("labels", labels, self.options.sizes[-1])
        if len(labels) != count:
            raise ValueError(f"labels has {len(labels)} entries, expected {count}, one for each sample")
        return labels


def _ids(name: str, values: Any, count: int) -> np.ndarray:
    values = to_numpy(values)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise ValueError(f"{name} is {values.dtype} of shape {list(values.shape)}, expected integers [N]")
    for place in np.flatnonzero((values < 0) | (values >= count))[:1]:
        raise ValueError(f"{name}[{place}] is {values[place]}, expected 0 to {count - 1}")
    return values.astype(np.int64)


def _check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if not (tensor.shape == shape and tensor.dtype == dtype and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}, "
            f"expected contiguous {dtype} {list(shape)} on the CPU; set it with .copy_()"
        )
