"""The convolutional recurrent network. `reference.conv_rnn` has the equations."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cola_kernels import cells, checkpoint
from cola_kernels.nn import calls, pooling
from cola_kernels.nn.arguments import Data, Form, as_tensor, check_state, make_batch, read_lr
from cola_kernels.nn.base import CapturedResult, OnlineModule, Result, defaults_for, master_dtype, public
from cola_kernels.nn.first_look import FirstLook
from cola_kernels.ops.backends import BACKENDS
from cola_kernels.ops.conv import encoders
from cola_kernels.ops.conv.call import execute, raise_fault
from cola_kernels.ops.online.call import Request
from cola_kernels.spec.checks import check_memory, check_rate, check_size, one_of
from cola_kernels.spec.conv import WEIGHTS, ConvModel, shapes
from cola_kernels.spec.design import GAIN, STATE, Design, Layer
from cola_kernels.spec.losses import LOSSES
from cola_kernels.spec.online import Batch, Model
from cola_kernels.spec.settings import Settings
from cola_kernels.torch_private import own_tensors

DEFAULTS = Settings(lr=0.25, readout_lr_ratio=2.0, weight_decay=2e-5)
DEFAULT_WIDTHS = (8, 16)
MOST_STEPS = 100_000
_FIXED = ("in_channels", "hidden_channels", "output_size", "feature_channels", "loss", "update", "gain")
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "steps": partial(check_size, "steps", most=MOST_STEPS),
    "encoder_lr_ratio": partial(check_rate, "encoder_lr_ratio"),
    "backend": partial(one_of, "backend", choices=BACKENDS),
    "batch_first": bool,
}


def _fixed(name: str) -> Any:
    return property(lambda net: net._fixed[name])


@checkpoint.register
@public
class ConvRNN(OnlineModule):
    """An encoder, a recurrent 3x3 convolution and a linear readout of the map's mean. All three learn by COLA.

    Inputs are still images [B, C, Y, X], which are shown for `steps` steps, or frames [T, B, C, Y, X].
    `encoder` is a module from images to feature maps, or the widths of a stack of stride-2 convolutions.
    `feature_channels` is the depth of its maps; by default, that of its last convolution.
    The other arguments, `learn` and `forward` are OnlineRNN's; docs/conv-rnn.md has the differences.
    """

    derived = ("head", "settings", "_fixed", "_feature_shapes", "_first_look")

    stats: Tensor
    norms: Tensor

    in_channels, hidden_channels, output_size, feature_channels, loss, update, gain = map(_fixed, _FIXED)

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        output_size: int,
        *,
        encoder: torch.nn.Module | Sequence[int] | None = None,
        steps: int = 5,
        feature_channels: int | None = None,
        encoder_lr_ratio: float = 0.25,
        loss: str = "cross_entropy",
        update: str = "normalized",
        gain: float | None = None,
        batch_first: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: float | None,
    ) -> None:
        arguments = dict(locals())
        if unknown := settings.keys() - set(Settings._fields):
            raise TypeError(f"{type(self).__name__} got an unexpected argument {unknown.pop()!r}")
        super().__init__()
        self.steps, self.encoder_lr_ratio, self.batch_first, self.backend = (
            steps,
            encoder_lr_ratio,
            batch_first,
            backend,
        )
        self.encoder = _as_module(encoder, check_size("in_channels", in_channels))
        if feature_channels is None:
            depths = [layer.out_channels for layer in self.encoder.modules() if hasattr(layer, "out_channels")]
            arguments["feature_channels"] = depths[-1] if depths else in_channels
        self.configure(arguments | settings)

        sizes = shapes(self.head, self.feature_channels)
        check_memory("the weights", 4 * sum(map(math.prod, sizes.values())), "use fewer channels or outputs")
        sizes["encoder_norms"] = (sum(encoders.norm_sizes(self.encoder)),)
        if self.head.averaged:
            sizes["encoder_lead"] = (sum(tensor.numel() for tensor in encoders.averaged_tensors(self.encoder)),)
        weights = self._first_weights()
        for name, shape in sizes.items():
            if name in WEIGHTS:
                self.register_parameter(name, torch.nn.Parameter(weights[name], requires_grad=False))
            else:
                self.register_buffer(name, torch.zeros(shape))
        self.to(device=device, dtype=master_dtype(dtype))

    def _first_weights(self) -> dict[str, Tensor]:
        H, F, normal = self.hidden_channels, self.feature_channels, partial(torch.randn, dtype=torch.float32)
        return {
            "readout": torch.nn.functional.pad(normal(self.head.outputs, H) * H**-0.5, (0, 1)),
            "weight": normal(H, 3, 3, H) * (self.gain * (9 * H) ** -0.5),  # K_hh, with the channels last
            "input_weight": normal(H, 3, 3, F) * (9 * F) ** -0.5,  # K_xh
            "bias": torch.zeros(H),
        }

    def configure(self, config: dict[str, Any]) -> None:
        self._fixed: dict[str, Any] = {name: check_size(name, config[name]) for name in _FIXED[:4]}
        self._fixed["loss"] = one_of("loss", config["loss"], tuple(LOSSES))
        self._fixed["update"] = one_of("update", config["update"], ("normalized", "sgd"))
        self._fixed["gain"] = 1.0 if config["gain"] is None else check_rate("gain", config["gain"])
        layer = Layer(cells.Tanh(), self.feature_channels, self.hidden_channels)
        self.head = Design((layer,), self.output_size, LOSSES[self.loss], self.update)
        self.use_settings(defaults_for(self.update, DEFAULTS), config)
        self._feature_shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._first_look = FirstLook()

    def config(self) -> dict[str, Any]:
        widths = encoders.widths_of(self.encoder)
        options = {name: getattr(self, name) for name in ("steps", "encoder_lr_ratio", "batch_first")}
        return (
            self._fixed | self.settings._asdict() | options | {"encoder": checkpoint.OWN if widths is None else widths}
        )

    def learn(
        self,
        inputs: Data,
        targets: Data,
        state: Tensor | None = None,
        *,
        lr: float | Data | None = None,
        lengths: Data | None = None,
        resets: Data | None = None,
        step_weights: Data | None = None,
        return_outputs: bool = True,
    ) -> Result:
        """Runs all T steps, each with its update. A call that raises changes nothing."""
        self.check_averaged()
        if targets is None:
            raise TypeError("targets is None; to run without learning, call the layer itself")
        masks = {"lengths": lengths, "resets": resets, "step_weights": step_weights}
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(inputs, state, lr, bool(return_outputs), targets=targets, **masks)

    def forward(
        self, inputs: Data, state: Tensor | None = None, *, lengths: Data | None = None, resets: Data | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the new state, without learning."""
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        outputs, _, state = run(inputs, state, None, True, lengths=lengths, resets=resets)
        return outputs, state  # type: ignore[return-value]

    def _run(self, inputs: Data, state: Tensor | None, lr: Any, outputs: bool, **arguments: Any) -> Result:
        """The keywords are those of `make_batch`. Without targets, the result has no loss."""
        rate, schedule = read_lr(lr)
        images, shape, batch = self._read(inputs, state, schedule=schedule, **arguments)
        learning = batch.targets is not None
        settings = self.settings if rate is None else self.settings._replace(lr=rate)
        model = ConvModel(self.head, own_tensors(self), [], settings, self.encoder_lr_ratio)
        input_grad = learning and images.requires_grad and torch.is_grad_enabled()
        request = Request(self.backend, self.batch_first, False, outputs, input_grad)
        results, fault = execute(model, self.encoder, batch, images, shape, request)
        result = calls.join_to_graph(images, batch, results, self.batch_first)
        if fault is not None:
            result = CapturedResult(*result)
            result.raise_faults = partial(raise_fault, fault, self.head, batch, images, self.batch_first)
        elif learning and self._first_look.steps_left > 0:
            steps = images.detach().flatten(-3).expand(*batch.inputs.shape[:2], -1)
            view = Model({"norms": self.norms, "stats": self.stats[None]}, settings, (1.0,))
            self._first_look.see(self.head, view, batch._replace(inputs=steps))
        return result

    def _read(self, inputs: Data, state: Tensor | None, **arguments: Any) -> tuple[Tensor, tuple[int, ...], Batch]:
        """The time-major images, the shape of one image's features, and the other checked arguments."""
        like, C = self.norms, self.in_channels
        images = as_tensor("inputs", inputs, like.device)
        if images.dim() not in (4, 5) or images.shape[-3] != C or 0 in images.shape[-2:]:
            grid = "B, T" if self.batch_first else "T, B"
            raise ValueError(
                f"inputs has shape {list(images.shape)}, expected images [B, {C}, Y, X] or frames [{grid}, {C}, Y, X]"
            )
        if images.dim() == 5 and self.batch_first:
            images = images.transpose(0, 1)
        T, B = len(images) if images.dim() == 5 else self.steps, images.shape[-4]
        shape = self._feature_shape(images.shape[-2:])
        target = () if self.head.loss.ids else (self.output_size,)
        form = Form((0,), target, (len(STATE), *shape[1:], self.hidden_channels), self.batch_first)
        placeholder = like.new_empty((B, T, 0) if self.batch_first else (T, B, 0))
        batch = make_batch(form, like, placeholder, state, **arguments)
        return images, shape, calls.cut_from_history(images, batch)

    def _feature_shape(self, image_size: Sequence[int]) -> tuple[int, ...]:
        size = tuple(image_size)
        if size not in self._feature_shapes:
            check_memory("an image", 16 * self.in_channels * math.prod(size), "use smaller images")
            widths = encoders.widths_of(self.encoder)
            if widths is not None:
                shape = [2, [self.in_channels, *widths][-1], *(-(-side // 2 ** len(widths)) for side in size)]
            else:
                with torch.no_grad():
                    blank = self.norms.new_zeros(2, self.in_channels, *size)
                    shape = list(encoders.for_inference(self.encoder)(blank).shape)
            if len(shape) != 4 or shape[:2] != [2, self.feature_channels]:
                raise ValueError(
                    f"the encoder turned 2 images into shape {shape}, expected [2, {self.feature_channels}, Y, X]; "
                    "give feature_channels if the depth is not that of its last convolution"
                )
            self._feature_shapes[size] = tuple(shape[1:])
        return self._feature_shapes[size]

    def predict(self, inputs: Data, *, lengths: Data | None = None) -> Tensor:
        """Each sequence's or still image's answer, [B, K]: `pool` of the outputs."""
        return self.pool(self(inputs, lengths=lengths)[0], lengths)

    def pool(self, outputs: Tensor, lengths: Data | None = None) -> Tensor:
        """Each sequence's answer, [B, K]: the mean of its scores, or its last values."""
        outputs = calls.as_given(outputs, self.batch_first)
        return pooling.pool(outputs, lengths, ramp=False, classes=self.head.loss.scores)

    def initial_state(self, batch_size: int, image_size: tuple[int, int]) -> Tensor:
        """The state that `state=None` stands for: zeros."""
        return self.norms.new_zeros(len(STATE), *self._feature_shape(image_size)[1:], batch_size, self.hidden_channels)

    def state_parts(self, state: Tensor) -> dict[str, Tensor]:
        """Views of a state by name, each [B, hidden_channels, Y, X]: "h" is the hidden map."""
        state = check_state(state, (len(STATE), *state.shape[1:3], state.shape[-2], self.hidden_channels), self.norms)
        return dict(zip(STATE, state.permute(0, 3, 4, 1, 2), strict=True))

    @property
    def alpha(self) -> Tensor:
        """How much of each channel's teaching signal persists from step to step: [H]."""
        return self.stats[GAIN.index("alpha")]

    @property
    def mu(self) -> Tensor:
        """Each channel's loop gain as the next step will use it, within mu_max: [H]."""
        return self.stats[GAIN.index("mu")].clamp(-self.mu_max, self.mu_max)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "encoder":
            self._feature_shapes = {}
        super().__setattr__(name, _CHECKS[name](value) if name in _CHECKS else value)

    def extra_repr(self) -> str:
        sizes = f"{self.in_channels}, {self.hidden_channels}, {self.output_size}"
        names = ("loss", "update", "lr", "mu_max", "batch_first")
        return ", ".join([sizes, *(f"{name}={getattr(self, name)!r}" for name in names)])


def _as_module(encoder: Any, in_channels: int) -> torch.nn.Module:
    if isinstance(encoder, torch.nn.Module):
        return encoder
    if isinstance(encoder, str) and encoder == checkpoint.OWN:
        raise ValueError("its encoder is a module of your own: build one and pass it, ck.load(path, encoder=...)")
    if not isinstance(encoder, list | tuple | None):
        raise TypeError(f"encoder is {encoder!r}, expected a torch.nn.Module or widths such as (8, 16)")
    widths = [check_size("a width in encoder", width) for width in (DEFAULT_WIDTHS if encoder is None else encoder)]
    count = sum(9 * before * after for before, after in pairwise([in_channels, *widths]))
    check_memory("the encoder's weights", 8 * count, "use smaller widths")
    return encoders.built_in(in_channels, widths)
