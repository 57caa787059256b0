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
from cola_kernels.nn.base import keep_precision, master_dtype
from cola_kernels.ops.host import on_host, warn_once
from cola_kernels.slp import gradient
from cola_kernels.slp.matrices import as_real, to_numpy
from cola_kernels.slp.options import MOST_STEPS, Options
from cola_kernels.slp.rule import check_range
from cola_kernels.spec.checks import check_size

# With Dale's signs and full-size output weights, the feedback loop runs away. This suits up to 10 classes.
_OUTPUT_SCALE = 0.2
# Learning is stable while lr times the squared length of the mean input is small. The default rates suit up to this
# much; MNIST has 35.
_USUAL_INPUT = 45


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
        lr_factor: multiplies the learning rates. Unless `lr` was given, dense first inputs set it below 1.
    """

    seen: Tensor
    lr_factor: Tensor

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
        self.register_buffer("lr_factor", torch.ones((), dtype=dtype))
        for index, shape in enumerate(pairwise(self.options.sizes)):
            sparse = self.options.density[index] < 1
            self.register_buffer(f"mask{index}", torch.empty(shape, dtype=torch.bool) if sparse else None)
            self.weights.append(nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False))
            self.biases.append(nn.Parameter(torch.zeros(shape[1], dtype=dtype), requires_grad=False))
        if not self.seen.is_meta:  # `load` brings its own values
            self._initialise()

    def _initialise(self) -> None:
        options, generator = self.options, torch.Generator().manual_seed(self.options.seed)
        for index, (weight, bias, mask) in enumerate(zip(self.weights, self.biases, self.masks, strict=True)):
            m, n = weight.shape
            weight.copy_((2 * torch.rand(m, n, generator=generator) - 1) * (6 / (m + n)) ** 0.5)
            if options.engine != "gradient" and index == 1:
                weight.abs_().mul_(_OUTPUT_SCALE * min(1, 10 / n) ** 0.5)[1::2] *= -1
            if mask is not None:
                mask.copy_(torch.rand(m, n, generator=generator) < options.density[index])
                weight.div_(options.density[index] ** 0.5).masked_fill_(~mask, 0)
            # Cancels the pull of the conductances, which would leave excitatory neurons firing with no input.
            reversal = 2 - torch.arange(n) % 2 * (index == 0)
            bias.sub_((1 - options.leak) * options.conductance * reversal)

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
        self,
        inputs: Any,
        labels: Any,
        epochs: int = 1,
        *,
        augment: Callable[[np.ndarray, np.random.Generator], Any] | None = None,
        after_epoch: Callable[[int, np.ndarray], None] | None = None,
    ) -> Self:
        """Shuffled passes, over which the learning rates fall to zero along half a cosine.

        Args:
            augment: gives each epoch's inputs, from the original ones and a random generator.
            after_epoch: gets the epoch's number and, for each sample in turn, whether it was right before its update.
        """
        inputs = self._inputs(inputs)
        labels = self._labels(labels, len(inputs))
        epochs, batches = check_size("epochs", epochs), -(-len(inputs) // self.options.batch_size)
        for epoch in range(epochs if batches else 0):
            rng = np.random.default_rng([self.options.seed, int(self.seen)])
            order = rng.permutation(len(inputs))
            scales = (1 + np.cos(np.pi * (epoch + np.arange(batches) / batches) / epochs)) / 2
            shown = self._inputs(augment(inputs, rng)) if augment else inputs
            if len(shown) != len(inputs):
                raise ValueError(f"augment returned {len(shown)} samples, expected {len(inputs)}")
            scores = self._learn(shown, Lesson(labels, order, scales, self.seen))
            if after_epoch:
                after_epoch(epoch + 1, to_numpy(scores).argmax(1) == labels[order])
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keep_precision(fn), recurse)

    def _learn(self, inputs: np.ndarray, lesson: Lesson) -> Tensor:
        options = self.options
        if max(options.lr) * lesson.lr_scale.max(initial=0) * options.weight_decay > 1:
            raise ValueError("lr * lr_scale * weight_decay is above 1, which would flip the weights; lower one of them")
        if options.adapt_lr and len(lesson.order) and not self.seen:
            mean = inputs[lesson.order[:1000]].mean(0, np.float64)
            self.lr_factor.fill_(_USUAL_INPUT / max(mean @ mean, _USUAL_INPUT))
        layers, encoding = self._layers(), Encoding(options.steps, self._stream() + 1 + int(self.seen), 1)
        if options.engine == "gradient":
            return self._run(gradient.learn, options, encoding, layers, inputs, lesson)
        torch.autograd.graph.increment_version([*self.weights, *self.biases])
        return self._run(kernels.network, options, encoding, layers, inputs, lesson)

    def _infer(self, inputs: np.ndarray, steps: int | None, rates: Tensor | None) -> Tensor:
        steps = self.options.steps if steps is None else check_size("steps", steps, MOST_STEPS)
        encoding = Encoding(steps, self._stream(), 0)
        with torch.no_grad():
            if self.options.engine == "gradient":
                return self._run(gradient.infer, self.options, encoding, self._layers(), inputs, rates)
            return self._run(kernels.network, self.options, encoding, self._layers(), inputs, None, rates)

    def _run(self, engine: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.seen.is_cpu:
            return engine(*arguments)
        warn_once(self.seen.device, "SLP has no GPU kernels")
        return on_host(engine, *arguments)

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
            lr = self.options.lr[index] * float(self.lr_factor)
            layers.append(Layer(weight, bias, mask, self.options.rule(index), lr))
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
    if not (tensor.shape == shape and tensor.dtype == dtype and not tensor.is_meta and tensor.is_contiguous()):
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}, "
            f"expected contiguous {dtype} {list(shape)}; set it with .copy_()"
        )
