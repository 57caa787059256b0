"""The convolutional recurrent network. `reference.conv_rnn` has the equations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cola_kernels import checkpoint
from cola_kernels.nn.arguments import Data, as_tensor, check_state, make_batch
from cola_kernels.nn.base import master_dtype
from cola_kernels.nn.cell_state import Cell
from cola_kernels.nn.conv_cell import ROWS, ConvCell
from cola_kernels.nn.conv_encoder import default_encoder, evaluating, layers_of, norm_sizes, widths_of
from cola_kernels.nn.stepwise import StepwiseModule, frozen
from cola_kernels.nn.time_loop import Call
from cola_kernels.reference import Settings
from cola_kernels.spec.checks import check_rate, check_size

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

    weight_names = ("weight", "input_weight", "bias", "readout")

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
        sizes = {"in_channels": in_channels, "hidden_channels": hidden_channels, "output_size": output_size}
        super().__init__(DEFAULTS, sizes, loss, update, gain, batch_first, backend, **settings)
        self.in_channels, self.hidden_channels = self.design.input_size, self.design.width
        self.steps, self.encoder_lr_ratio = check_size("steps", steps), check_rate("encoder_lr_ratio", encoder_lr_ratio)
        if encoder == OWN:
            raise ValueError("its encoder is a module of your own: build one and pass it, ck.load(path, encoder=...)")
        if not isinstance(encoder, torch.nn.Module):
            if not isinstance(encoder, list | tuple | None):
                raise TypeError(f"encoder is {encoder!r}, expected a torch.nn.Module or widths such as (8, 16)")
            encoder = default_encoder(self.in_channels, DEFAULT_WIDTHS if encoder is None else encoder)
        self.encoder, layers = encoder, layers_of(encoder)
        if feature_channels is None:
            depths = [layer.out_channels for layer in encoder.modules() if hasattr(layer, "out_channels")]
            feature_channels = depths[-1] if depths else self.in_channels  # type: ignore[assignment]
        self.feature_channels = check_size("feature_channels", feature_channels)

        H, F = self.hidden_channels, self.feature_channels
        # K_hh and K_xh, with the channels last.
        self.weight = frozen(torch.randn(H, 3, 3, H, dtype=torch.float32) * (self.gain * (9 * H) ** -0.5))
        self.input_weight = frozen(torch.randn(H, 3, 3, F, dtype=torch.float32) * (9 * F) ** -0.5)
        self.bias = frozen(torch.zeros(H))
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
        widths = widths_of(self.encoder)
        options = {name: getattr(self, name) for name in ("steps", "feature_channels", "encoder_lr_ratio")}
        return super().config() | options | {"encoder": OWN if widths is None else widths}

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
        return ConvCell(self, call, input_grad)
