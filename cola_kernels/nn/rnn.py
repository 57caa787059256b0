"""The drop-in for torch.nn.RNN."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cola_kernels import checkpoint
from cola_kernels.nn.base import Setting, keep_precision, master_dtype
from cola_kernels.nn.blueprint import MAX_LAYERS
from cola_kernels.ops import rnn
from cola_kernels.ops.backends import BACKENDS
from cola_kernels.reference import Settings
from cola_kernels.scan_job import GAIN, Layer
from cola_kernels.spec.checks import check_size, one_of

RULES = ("cola", "bptt")
_STOCK = ("input_size", "hidden_size", "num_layers", "nonlinearity", "bias", "batch_first", "dropout", "bidirectional")
_SETTINGS = ("mu_max", "rho_alpha", "rho_mu", "alpha_max")


# It derives from RNNBase, and not from nn.RNN, because torch.compile refuses every instance of the latter.
@checkpoint.register
class RNN(torch.nn.RNNBase):
    """`torch.nn.RNN` on fused kernels. Its backward pass gives COLA's gradient, or with rule="bptt" the exact one.

    COLA needs a loss at most steps, directly or through pooling. docs/rnn.md describes each argument.
    """

    stats: Tensor  # [layers * directions, GAIN, H]

    max_slope = 1.0
    mu_max = Setting()
    rho_alpha = Setting()
    rho_mu = Setting()
    alpha_max = Setting()

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rule: str = "cola",
        mu_max: float | None = None,
        rho_alpha: float | None = None,
        rho_mu: float | None = None,
        alpha_max: float | None = None,
        backend: str = "auto",
    ) -> None:
        mode = "RNN_" + one_of("nonlinearity", nonlinearity, ("tanh", "relu")).upper()
        sizes = input_size, hidden_size, check_size("num_layers", num_layers, MAX_LAYERS)
        super().__init__(mode, *sizes, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity
        self.rule = rule
        self.backend = one_of("backend", backend, BACKENDS)
        self.settings = Settings()
        for name, value in zip(_SETTINGS, (mu_max, rho_alpha, rho_mu, alpha_max), strict=True):
            if value is not None:
                setattr(self, name, value)
        self.register_buffer("stats", self.fresh_stats(self.all_weights[0][0]))
        self._unchecked = torch.ones((), dtype=torch.bool, device="cpu")

    def forward(self, input: Tensor | PackedSequence, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        """As `torch.nn.RNN.forward`: the top layer's output at each step, and each layer's h_n."""
        if isinstance(input, PackedSequence):
            data, batch_sizes, order, inverse = input
            self._check(data, (2,), hx, (rows := int(batch_sizes[0]) if order is None else order.shape[0],))
            if hx is None:
                hx = data.new_zeros(len(self._all_weights), rows, self.hidden_size)
            elif order is not None:
                hx = hx.index_select(1, order)
            output, h_n = self._run(data, batch_sizes.contiguous(), hx)
            return PackedSequence(output, batch_sizes, order, inverse), self.permute_hidden(h_n, inverse)

        if not isinstance(input, Tensor):
            raise TypeError(f"input is a {type(input).__name__}, expected a tensor or a PackedSequence")
        if input.dim() != 3:
            self._check(input, (2, 3), hx, ())
            output, h_n = self._run(input.unsqueeze(1), None, None if hx is None else hx.unsqueeze(1))
            return output.squeeze(1), h_n.squeeze(1)
        self._check(input, (3,), hx, (input.shape[0 if self.batch_first else 1],))
        if not self.batch_first:
            return self._run(input, None, hx)
        output, h_n = self._run(input.transpose(0, 1), None, hx)
        return output.transpose(0, 1), h_n

    def _check(self, input: Tensor, ranks: tuple[int, ...], hx: Tensor | None, rows: tuple[int, ...]) -> None:
        """The errors have the types that nn.RNN's have."""
        if input.dim() not in ranks:
            raise ValueError(f"input has shape {list(input.shape)}, expected {' or '.join(map(str, ranks))} dimensions")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(f"input has {input.shape[-1]} features, expected input_size = {self.input_size}")
        if hx is not None:
            if not isinstance(hx, Tensor):
                raise TypeError(f"hx is a {type(hx).__name__}, expected one tensor")
            if hx.shape != (shape := (len(self._all_weights), *rows, self.hidden_size)):
                raise RuntimeError(f"hx has shape {list(hx.shape)}, expected {list(shape)} for this input")

    def _run(self, x: Tensor, batch_sizes: Tensor | None, hx: Tensor | None) -> tuple[Tensor, Tensor]:
        """The stack, on time-major inputs. It computes in fp32 at least, whatever type it returns."""
        plain: dict[str, Any] = self._parameters  # quicker than getattr, which a pruned or computed weight needs
        weights = [plain[name] if name in plain else getattr(self, name) for name in self._flat_weights_names]
        given, device = weights[0].dtype, weights[0].device
        dtype, returned = master_dtype(given), given
        if autocast := torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
            returned = given if given == torch.float64 else torch.get_autocast_dtype(device.type)
        x = _read("input", x, given, dtype, device, autocast)
        hx = None if hx is None else _read("hx", hx, given, dtype, device, autocast)

        H, directions = self.hidden_size, 2 if self.bidirectional else 1
        count, cola = len(weights) // self.num_layers, self._rule == "cola"
        stats, unchecked = (self._buffers["stats"], self._unchecked) if cola else (None, None)
        finals = []
        for index in range(self.num_layers):
            if index and self.dropout and self.training:
                x = torch.nn.functional.dropout(x, self.dropout)
            shapes = ((H, x.shape[-1]), (H, H), (H,), (H,))[: count // directions] * directions
            own = [_weight(w, shape, dtype, device) for w, shape in zip(weights[index * count :], shapes, strict=False)]
            h_0 = hx if hx is None or self.num_layers == 1 else hx[index * directions : (index + 1) * directions]
            layer = Layer(x, batch_sizes, h_0, own, directions, self.nonlinearity == "relu")
            x, h_n = rnn.run(layer, self.backend, rnn.Rule(stats, unchecked, index, self.settings, self.training))
            finals.append(h_n)
        h_n = finals[0] if len(finals) == 1 else torch.cat(finals)
        return (x, h_n) if returned == dtype else (x.to(returned), h_n.to(returned))

    @property
    def rule(self) -> str:
        return self._rule

    @rule.setter
    def rule(self, value: str) -> None:
        self._rule = one_of("rule", value, RULES)

    @property
    def alpha(self) -> Tensor:
        """How much of each unit's teaching signal persists from step to step: [H], or [layers * directions, H]."""
        return self.stats[:, GAIN.index("alpha")].squeeze(0)

    @property
    def mu(self) -> Tensor:
        """Each unit's loop gain: [H], or [layers * directions, H]."""
        return self.stats[:, GAIN.index("mu")].squeeze(0)

    def fresh_stats(self, weight: Tensor) -> Tensor:
        """Zeros that suit a layer with this weight."""
        return weight.new_zeros(len(self._all_weights), len(GAIN), self.hidden_size, dtype=master_dtype(weight.dtype))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if "stats" in self._buffers:
            self.stats.zero_()

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it lies."""

    def to_torch(self) -> torch.nn.RNN:
        """A stock layer with copies of the weights."""
        stock = torch.nn.RNN(**stock_arguments(self), device="meta").train(self.training)
        for name in self._flat_weights_names:
            weight = getattr(self, name)
            setattr(stock, name, torch.nn.Parameter(weight.detach().clone(), weight.requires_grad))
        stock.flatten_parameters()
        return stock

    def config(self) -> dict[str, Any]:
        """The constructor's arguments for a layer like this one."""
        return stock_arguments(self) | {name: getattr(self, name) for name in ("rule", *_SETTINGS)}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, nonlinearity={self.nonlinearity!r}, rule={self.rule!r}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        stats, precise = self.stats, keep_precision(fn)
        return super()._apply(lambda tensor: (precise if tensor is stats else fn)(tensor), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """An nn.RNN's weights come without statistics, so those start afresh."""
        weight = next((state_dict[key] for name in self._parameters if (key := prefix + name) in state_dict), None)
        if prefix + "stats" not in state_dict and isinstance(weight, Tensor):
            state_dict[prefix + "stats"] = self.fresh_stats(weight)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def stock_arguments(layer: torch.nn.RNNBase) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in _STOCK}


def _read(name: str, x: Tensor, given: torch.dtype, dtype: torch.dtype, device: torch.device, autocast: bool) -> Tensor:
    if x.device != device:
        raise RuntimeError(f"{name} is on {x.device}, expected {device} like the layer; use {name}.to('{device}')")
    if x.dtype != given and not (autocast and x.is_floating_point()):
        raise ValueError(f"{name} is {x.dtype}, expected the weights' dtype, {given}; use {name}.to({given})")
    return (x if x.dtype == dtype else x.to(dtype)).resolve_neg()


def _weight(weight: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if weight.shape != shape or weight.device != device:
        raise RuntimeError(f"a weight is {list(weight.shape)} on {weight.device}, expected {list(shape)} on {device}")
    return (weight if weight.dtype == dtype else weight.to(dtype)).contiguous()
