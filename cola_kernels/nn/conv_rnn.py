"""The convolutional recurrent network. `reference.conv_rnn` has the equations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from cola_kernels import checkpoint
from cola_kernels.job import STATE
from cola_kernels.nn.arguments import Data, as_tensor, check_state, make_batch
from cola_kernels.nn.base import check_size, master_dtype
from cola_kernels.nn.conv_encoder import EncoderTrainer, default_encoder, evaluating, layers_of, norm_sizes
from cola_kernels.nn.step_size import Pace, Scored, UnitSteps
from cola_kernels.nn.stepwise import StepwiseModule, frozen
from cola_kernels.nn.time_loop import Call, Cell
from cola_kernels.reference import Settings

ROWS = STATE[:6]
DEFAULTS = Settings(lr=0.25, readout_lr_ratio=2.0, weight_decay=2e-5)
DEFAULT_WIDTHS = (8, 16)
OWN = "own"  # what a checkpoint says in place of an encoder that the user built


@checkpoint.register
class ConvRNN(StepwiseModule):
    """An encoder, a recurrent 3x3 convolution and a linear readout of the map's mean. All three learn by COLA.

    Inputs are still images [B, C, Y, X], which are shown for `steps` steps, or frames [T, B, C, Y, X].
    `encoder` is a module from images to feature maps, or the widths of a stack of stride-2 convolutions.
    `feature_channels` is the depth of its maps; by default, that of its last convolution.
    The other arguments, `learn` and `forward` are OnlineRNN's; docs/cells.md has the differences.
    """

    encoder_norms: Tensor

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        output_size: int,
        *,
        encoder: torch.nn.Module | Sequence[int] | None = None,
        steps: int = 5,
        feature_channels: int | None = None,
        loss: str = "cross_entropy",
        update: str = "normalized",
        gain: float | None = None,
        batch_first: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: float | None,
    ) -> None:
        sizes = {"in_channels": in_channels, "hidden_channels": hidden_channels, "output_size": output_size}
        super().__init__(DEFAULTS, sizes, loss, update, gain, batch_first, backend, **settings)
        self.in_channels, self.hidden_channels = self.design.input_size, self.design.hidden_size
        self.steps = check_size("steps", steps)
        self._widths: list[int] | None = None
        if encoder == OWN:
            raise ValueError("its encoder is a module of your own: build one and pass it, ck.load(path, encoder=...)")
        if not isinstance(encoder, torch.nn.Module):
            if not isinstance(encoder, list | tuple | None):
                raise TypeError(f"encoder is {encoder!r}, expected a torch.nn.Module or widths such as (8, 16)")
            encoder = default_encoder(self.in_channels, DEFAULT_WIDTHS if encoder is None else encoder)
            self._widths = [layer.out_channels for layer in layers_of(encoder)]
        self.encoder, layers = encoder, layers_of(encoder)
        if feature_channels is None:
            depths = [layer.out_channels for layer in encoder.modules() if hasattr(layer, "out_channels")]
            feature_channels = depths[-1] if depths else self.in_channels  # type: ignore[assignment]
        self.feature_channels = check_size("feature_channels", feature_channels)

        H, F = self.hidden_channels, self.feature_channels
        weight = torch.randn(H, 3, 3, H + F, dtype=torch.float32)  # [K_hh K_xh], channels last
        weight[..., :H] *= self.gain * (9 * H) ** -0.5
        weight[..., H:] *= (9 * F) ** -0.5
        self.weight, self.bias = frozen(weight), frozen(weight.new_zeros(H))
        self.register_buffer("encoder_norms", torch.zeros(sum(norm_sizes(layers))))
        self._map_sizes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self.to(device=device, dtype=master_dtype(dtype))

    def initial_state(self, batch_size: int, image_size: tuple[int, int]) -> Tensor:
        """The state that `state=None` stands for: zeros."""
        return self.stats.new_zeros(len(ROWS), *self._map_size(image_size), batch_size, self.hidden_channels)

    def state_parts(self, state: Tensor) -> dict[str, Tensor]:
        """Views of a state by name, each [B, hidden_channels, Y, X]: "h" is the hidden map."""
        state = check_state(state, (len(ROWS), *state.shape[1:3], state.shape[-2], self.hidden_channels), self.stats)
        return dict(zip(ROWS, state.permute(0, 3, 4, 1, 2), strict=True))

    def config(self) -> dict[str, Any]:
        encoder = OWN if self._widths is None else self._widths
        return super().config() | {"encoder": encoder, "steps": self.steps, "feature_channels": self.feature_channels}

    def _map_size(self, image_size: Sequence[int]) -> tuple[int, ...]:
        size = tuple(image_size)
        if size not in self._map_sizes:
            with torch.no_grad(), evaluating(self.encoder):
                shape = list(self.encoder(self.stats.new_zeros(2, self.in_channels, *size)).shape)
            if len(shape) != 4 or shape[:2] != [2, self.feature_channels]:
                raise ValueError(
                    f"the encoder turned 2 images into shape {shape}, expected [2, {self.feature_channels}, Y, X]; "
                    "give feature_channels if the depth is not that of its last convolution"
                )
            self._map_sizes[size] = tuple(shape[2:])
        return self._map_sizes[size]

    def _call(self, inputs: Data, state: Tensor | None, *arguments: Any) -> Call:
        images, C = as_tensor("inputs", inputs, self.stats.device), self.in_channels
        if images.dim() not in (4, 5) or images.shape[-3] != C or 0 in images.shape[-2:]:
            grid = "B, T" if self.batch_first else "T, B"
            raise ValueError(
                f"inputs has shape {list(images.shape)}, expected images [B, {C}, Y, X] or frames [{grid}, {C}, Y, X]"
            )
        if images.dim() == 5 and self.batch_first:
            images = images.transpose(0, 1)
        T, B = len(images) if images.dim() == 5 else self.steps, images.shape[-4]
        placeholder = self.stats.new_empty((B, T, 0) if self.batch_first else (T, B, 0))
        form = self._form((0,), (len(ROWS), *self._map_size(images.shape[-2:]), self.hidden_channels))
        return Call(make_batch(form, self.stats, placeholder, state, *arguments), images)

    def _state_shape(self, call: Call) -> tuple[int, ...]:
        return len(ROWS), *self._map_size(call.inputs.shape[-2:]), call.inputs.shape[-4], self.hidden_channels

    def _cell(self, call: Call, input_grad: bool) -> Cell:
        return _ConvCell(self, call, input_grad)


def _gradient(d: Tensor, x: Tensor, kernel: Tensor, *wanted: bool) -> Any:
    """By the input, the kernel and the bias of a 3x3 convolution, as far as `wanted`."""
    one = [1, 1]
    return torch.ops.aten.convolution_backward.default(
        d, x, kernel, [len(kernel)], one, one, one, False, [0, 0], 1, wanted
    )


class _ConvCell(Cell):
    """Maps are [B, Y, X, channels], which torch's convolutions take as a permuted view without a copy."""

    def __init__(self, net: ConvRNN, call: Call, input_grad: bool) -> None:
        _, Y, X, B, H = net._state_shape(call)
        super().__init__(net, B)
        self.shape, self.positions, self.still, self.encoder = (B, Y, X, H), Y * X, call.still, net.encoder
        self.kernel, self.bias = net.weight.detach().permute(0, 3, 1, 2), net.bias.detach()
        self.learning = call.batch.targets is not None
        if self.learning:
            self.steps, self.trainer = UnitSteps(net.norms), EncoderTrainer(net.encoder, net.encoder_norms, input_grad)
        self.one, self.minus_one = self.stats.new_ones(()), self.stats.new_full((), -1)
        self.features: Any = None
        self.held: list[Any] = []  # for a still: the sums of the features' gradient, of w, of the rate and of 1

    def unpack(self, state: Tensor | None) -> None:
        self.h: Any = None  # stands for zeros, which need no convolution
        self.r.zero_()
        if state is not None:
            maps = state.permute(0, 3, 1, 2, 4)
            self.h, self.prev = maps[0], maps[2:].reshape(4, -1, self.shape[3])
            self.r.copy_(state[1, 0, 0])

    def pack(self) -> Tensor:
        state = self.r.new_empty(len(ROWS), *self.shape)
        state[0], state[1] = 0 if self.h is None else self.h, self.r[:, None, None]
        state[2:] = 0 if self.prev is None else self.prev.view(4, *self.shape)
        return state.permute(0, 2, 3, 1, 4)

    def _encode(self, x: Tensor, live: Tensor | None, scored: bool) -> Tensor:
        """The encoder never sees padding, which would spoil its batch statistics."""
        self.live, images = live, x if live is None else x[live]
        images = images.to(memory_format=torch.channels_last, copy=True)
        if not self.learning:
            with evaluating(self.encoder):
                features = self.encoder(images)
        else:
            features = self.trainer.forward(images) if scored or self.still else self.encoder(images)
        features = features.permute(0, 2, 3, 1)
        return features.contiguous() if live is None else self._padded(features)

    def _padded(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.live), *values.shape[1:]).index_put_((self.live,), values)  # type: ignore[arg-type]

    def forward(self, x: Tensor, live: Tensor | None, scored: bool) -> Tensor:
        if self.features is None or not self.still:
            self.features = self._encode(x, live, scored)
        if self.h is None:
            self.pre, self.used = self.features, self.kernel[:, self.shape[3] :]
        else:
            self.pre, self.used = torch.cat([self.h, self.features], 3), self.kernel
        x = conv2d(self.pre.permute(0, 3, 1, 2), self.used, self.bias, padding=1).permute(0, 2, 3, 1).contiguous()
        self.h = torch.add(self.minus_one, x.add_(x).sigmoid_(), alpha=2, out=x)  # torch's own tanh is much slower
        return self.h.mean((1, 2))

    def update(self, g: Tensor, rows: Scored, pace: Pace, input_grad: Tensor | None) -> None:
        (B, _, _, H), N = self.shape, self.positions
        slope = torch.addcmul(self.one, self.h, self.h, value=-1)
        s = slope * g.div_(N)[:, None, None]
        delta = self.teach(
            s.view(-1, H), slope.view(-1, H), None if rows.mask is None else rows.mask.repeat_interleave(N)
        )
        d = delta.view(self.shape).permute(0, 3, 1, 2)
        if self.trainer.needed:
            grad = _gradient(d, self.features.permute(0, 3, 1, 2), self.kernel[:, H:], True, False, False)[0]
            if self.still:
                self._hold(grad, rows, pace)
            else:
                self._update_encoder(grad, rows, pace, input_grad)

        _, kernel_grad, bias_grad = _gradient(d, self.pre.permute(0, 3, 1, 2), self.used, False, True, True)
        step, per_channel = self.steps(pace, rows, delta.view(B, N, H), 1 + 9 * rows.power(self.pre) / N)
        if pace.shrink != 1:
            self.kernel.mul_(pace.shrink)
            self.bias.mul_(pace.shrink)
        self.used.addcmul_(kernel_grad, per_channel[:, None, None, None], value=-step)
        self.bias.addcmul_(bias_grad, per_channel, value=-step)

    def _hold(self, grad: Tensor, rows: Scored, pace: Pace) -> None:
        w = self.one.expand(len(grad), 1) if rows.weights is None else rows.weights
        now = [grad, w if rows.mask is None else w * rows.mask[:, None], pace.rate, 1]
        self.held = [total + value for total, value in zip(self.held, now, strict=True)] if self.held else now
        self.pace = pace

    def _update_encoder(self, grad: Tensor, rows: Scored, pace: Pace, input_grad: Tensor | None) -> None:
        if self.live is not None:
            grad = grad[self.live]
            rows = Scored(rows.n, *(None if part is None else part[self.live] for part in rows[1:]))
        by_images = self.trainer.update(grad, rows, pace)
        if input_grad is not None and by_images is not None:
            input_grad.copy_(by_images if self.live is None else self._padded(by_images))

    def finish(self, input_grad: Tensor | None) -> None:
        if self.held:
            grad, w, rate, count = self.held
            scored = w[:, 0] > 0
            rows = Scored(int(scored.sum()), (w / count).where(w > 0, 1), None if scored.all() else scored)
            pace = Pace(rate / count, 1 - self.settings.weight_decay * rate / count, self.pace.normalized)
            self._update_encoder(grad / count, rows, pace, input_grad)
            if input_grad is not None:
                input_grad *= count
        self.steps.averages.write_back()
        self.trainer.finish()
