"""The excitatory/inhibitory network that learns with SLP."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from cola_kernels import checkpoint, migrations
from cola_kernels.cpu import slp as kernels
from cola_kernels.cpu.runtime import claim
from cola_kernels.cpu.slp import Encoding, Layer, Lesson
from cola_kernels.nn.base import keep_precision, master_dtype
from cola_kernels.ops.host import on_host, warn_once
from cola_kernels.slp import gradient
from cola_kernels.slp.arguments import check_tensor, read_ids, read_inputs, read_labels
from cola_kernels.slp.matrices import to_numpy
from cola_kernels.slp.options import MOST_STEPS, Options
from cola_kernels.slp.rule import check_range
from cola_kernels.spec.checks import check_memory, check_size
from cola_kernels.torch_private import version_of

# With Dale's signs and full-size output weights, the feedback loop runs away. This suits up to 10 classes.
_OUTPUT_SCALE = 0.2
# Learning is stable while lr times the squared length of the mean input is small. The default rates suit up to this
# much; MNIST has 35.
_USUAL_INPUT = 45
_OPTIONS = frozenset(field.name for field in fields(Options))
_FIXED = ("sizes", "engine", "density")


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
        options: its settings. Each is also an attribute, and all but sizes, engine and density may be changed.
        seen: how many samples it has learnt from.
        lr_factor: multiplies the learning rates. Unless `lr` was given, dense first inputs set it below 1.
    """

    __module__ = "cola_kernels.slp"  # the name in a pickle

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
        count = sum(m * n for m, n in pairwise(self.options.sizes))
        check_memory("the weights", count * (dtype.itemsize + 4), "use smaller layers")
        self._checked_masks: list[Any] = []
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

    def __getattr__(self, name: str) -> Any:
        return getattr(self.options, name) if name in _OPTIONS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OPTIONS:
            self._change_options({name: value})
        elif name == "options" and "options" in vars(self):
            self._change_options({key: new for key, new in vars(value).items() if new != getattr(self, key)})
        else:
            super().__setattr__(name, value)

    def _change_options(self, changes: dict[str, Any]) -> None:
        if fixed := [name for name in _FIXED if name in changes]:
            raise AttributeError(f"{fixed[0]} is fixed once a Network is made; make a new one")
        if changes.get("lr") is not None:
            changes = {"adapt_lr": False} | changes
        options = vars(self)["options"] = Options.of(**self.config() | changes)
        if not options.adapt_lr:
            self.lr_factor.fill_(1)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"options": self.config()}
        del state["_checked_masks"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = Options.of(**migrations.upgrade_slp_options(state["options"]))
        super().__setstate__(state | {"options": options, "_checked_masks": []})

    def extra_repr(self) -> str:
        return f"{list(self.options.sizes)}, engine={self.options.engine!r}, form={self.options.form!r}"

    def forward(self, inputs: Any, *, steps: int | None = None) -> Tensor:
        """Scores [N, classes] for inputs [N, features]: the largest is the prediction.

        Every sample sees the same random numbers, so its scores do not depend on the others. More `steps` than in
        training average out more of the input noise.
        """
        return self._infer(read_inputs(inputs, self.sizes), steps, None)

    def rates(self, inputs: Any) -> list[Tensor]:
        """Spikes per neuron and step, [N, size], in each layer after the input. The gradient engine's last has none."""
        inputs = read_inputs(inputs, self.sizes)
        sizes = self.options.sizes[1 : -1 if self.options.engine == "gradient" else None]
        check_memory("the rates", 4 * len(inputs) * sum(sizes), "pass fewer samples")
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
        inputs = read_inputs(inputs, self.sizes)
        labels = read_labels(labels, len(inputs), self.sizes[-1])
        order = np.arange(len(inputs)) if order is None else read_ids("order", order, len(inputs))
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
        inputs = read_inputs(inputs, self.sizes)
        labels = read_labels(labels, len(inputs), self.sizes[-1])
        epochs, batches = check_size("epochs", epochs), -(-len(inputs) // self.options.batch_size)
        for epoch in range(epochs if batches else 0):
            rng = np.random.default_rng([self.options.seed, int(self.seen)])
            order = rng.permutation(len(inputs))
            scales = (1 + np.cos(np.pi * (epoch + np.arange(batches) / batches) / epochs)) / 2
            shown = read_inputs(augment(inputs, rng), self.sizes) if augment else inputs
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
        self._check_room(min(options.batch_size, len(lesson.order)), options.steps)
        with claim([self.seen], True):
            if options.adapt_lr and len(lesson.order) and not self.seen:
                mean = inputs[lesson.order[:1000]].mean(0, np.float64)
                self.lr_factor.fill_(_USUAL_INPUT / max(mean @ mean, _USUAL_INPUT))
            layers, encoding = self._layers(), Encoding(options.steps, self._stream() + 1 + int(self.seen), 1)
            torch.autograd.graph.increment_version([*self.weights, *self.biases])
            engine = gradient.learn if options.engine == "gradient" else kernels.network
            scores = self._run(engine, options, encoding, layers, inputs, lesson)
            self._checked_masks = self._mask_versions()  # learning keeps absent synapses at 0
        return scores

    def _infer(self, inputs: np.ndarray, steps: int | None, rates: Tensor | None) -> Tensor:
        steps = self.options.steps if steps is None else check_size("steps", steps, MOST_STEPS)
        encoding = Encoding(steps, self._stream(), 0)
        self._check_room(1, steps)
        with torch.no_grad(), claim([self.seen], False):
            if self.options.engine == "gradient":
                return self._run(gradient.infer, self.options, encoding, self._layers(), inputs, rates)
            return self._run(kernels.network, self.options, encoding, self._layers(), inputs, None, rates)

    def _run(self, engine: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.seen.is_cpu:
            return engine(*arguments)
        warn_once(self.seen.device, "SLP has no GPU kernels")
        return on_host(engine, *arguments)

    def _check_room(self, batch: int, steps: int) -> None:
        """The gradient engine keeps every step of a batch, and the others those of one sample."""
        sizes = self.options.sizes
        kept = batch if self.options.engine == "gradient" else 1
        count = 4 * kept * steps * sum(sizes[1:]) + 8 * batch * sum(sizes)
        check_memory("one batch's steps", 4 * count, "lower steps or batch_size")

    def _mask_versions(self) -> list[Any]:
        masked: list[Any] = [pair for pair in zip(self.weights, self.masks, strict=True) if pair[1] is not None]
        return [(id(tensor), version_of(tensor)) for pair in masked for tensor in pair]

    def _check_masks(self) -> None:
        """The kernels would use a weight whose synapse is absent. Looks only after something was written."""
        versions = self._mask_versions()
        if versions == self._checked_masks:
            return
        for index, (weight, mask) in enumerate(zip(self.weights, self.masks, strict=True)):
            if mask is not None and weight.masked_fill(mask, 0).any():
                raise ValueError(
                    f"weights[{index}] is not 0 where masks[{index}] has no synapse; "
                    f"call net.weights[{index}].mul_(net.masks[{index}])"
                )
        self._checked_masks = versions

    def _stream(self) -> int:
        """The random stream for prediction; those of the training samples follow it. Near seeds land far apart."""
        return self.options.seed * 0x9E3779B9 % 2**32

    def _layers(self) -> list[Layer]:
        """The kernels write where the tensors live, so they must still be what the constructor made."""
        layers, dtype = [], master_dtype(self.weights[0].dtype)
        check_tensor("seen", self.seen, (), torch.int64)
        for index, (shape, mask) in enumerate(zip(pairwise(self.options.sizes), self.masks, strict=True)):
            weight, bias = self.weights[index], self.biases[index]
            check_tensor(f"weights[{index}]", weight, shape, dtype)
            check_tensor(f"biases[{index}]", bias, shape[1:], dtype)
            if mask is not None:
                check_tensor(f"mask{index}", mask, shape, torch.bool)
            lr = self.options.lr[index] * float(self.lr_factor)
            layers.append(Layer(weight, bias, mask, self.options.rule(index), lr))
        self._check_masks()
        return layers
