"""The drop-ins for torch.nn.RNN, GRU and LSTM. docs/rnn.md describes each argument."""

from typing import Any, ClassVar

import torch

from cola_kernels import cells, checkpoint
from cola_kernels.nn.base import public
from cola_kernels.nn.scan_layer import COLA_SETTINGS, ScanLayer, check_sizes
from cola_kernels.spec.checks import one_of
from cola_kernels.spec.scan import Weights

_STOCK = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")
_NONLINEARITIES = {"tanh": cells.Tanh(), "relu": cells.ReLU()}


# It derives from RNNBase, and not from the stock layer, because torch.compile refuses every instance of those.
class DropIn(ScanLayer, torch.nn.RNNBase):
    """A layer with torch's arguments, parameters and first weights."""

    stock: ClassVar[type[torch.nn.RNNBase]]

    def direction_weights(self) -> list[Weights]:
        plain: dict[str, Any] = self._parameters  # quicker than getattr, which a pruned or computed weight needs
        weights = [plain[name] if name in plain else getattr(self, name) for name in self._flat_weights_names]
        count = 4 if self.bias else 2
        if len(weights) == count:
            return [Weights(*weights)]
        return [Weights(*weights[first : first + count]) for first in range(0, len(weights), count)]

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if "stats" in self._buffers:
            self.stats.zero_()

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it lies."""

    def to_torch(self) -> Any:
        """A stock layer with copies of the weights."""
        stock = self.stock(**stock_arguments(self), device="meta").train(self.training)
        for name in self._flat_weights_names:
            weight = getattr(self, name)
            setattr(stock, name, torch.nn.Parameter(weight.detach().clone(), weight.requires_grad))
        stock.flatten_parameters()
        return stock

    def config(self) -> dict[str, Any]:
        """The constructor's arguments for a layer like this one."""
        return stock_arguments(self)


@checkpoint.register
@public
class RNN(DropIn):
    """`torch.nn.RNN` on fused kernels. Its backward pass gives COLA's gradient, or with rule="bptt" the exact one.

    COLA needs a loss at most steps, directly or through pooling.
    """

    stock = torch.nn.RNN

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
        cell = _NONLINEARITIES[one_of("nonlinearity", nonlinearity, tuple(_NONLINEARITIES))]
        sizes = input_size, hidden_size, num_layers
        check_sizes(cell, *sizes, bidirectional)
        mode = f"RNN_{nonlinearity.upper()}"
        super().__init__(mode, *sizes, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype)
        self.nonlinearity = nonlinearity
        self.finish(cell, rule, backend, dict(zip(COLA_SETTINGS, (mu_max, rho_alpha, rho_mu, alpha_max), strict=True)))

    def config(self) -> dict[str, Any]:
        return super().config() | {name: getattr(self, name) for name in ("rule", *COLA_SETTINGS)}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, nonlinearity={self.nonlinearity!r}, rule={self.rule!r}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "nonlinearity" and "cell" in vars(self):
            self.use_cell(_NONLINEARITIES[one_of(name, value, tuple(_NONLINEARITIES))])
        super().__setattr__(name, value)


class _Gated(DropIn):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rule: str = "bptt",
        backend: str = "auto",
    ) -> None:
        mode = self.stock.__name__
        if proj_size:
            raise ValueError(
                f"proj_size is {proj_size}, but ck.{mode} has no projection; keep nn.{mode} for this layer"
            )
        cell, sizes = cells.resolve(mode.lower()), (input_size, hidden_size, num_layers)
        check_sizes(cell, *sizes, bidirectional)
        super().__init__(mode, *sizes, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype)
        self.finish(cell, rule, backend, {})


@checkpoint.register
@public
class GRU(_Gated):
    """`torch.nn.GRU` on fused kernels, with its exact gradient."""

    stock = torch.nn.GRU
    promotes_on_cpu = True


@checkpoint.register
@public
class LSTM(_Gated):
    """`torch.nn.LSTM` on fused kernels, with its exact gradient. It has no `proj_size`."""

    stock = torch.nn.LSTM


def stock_arguments(layer: torch.nn.RNNBase) -> dict[str, Any]:
    names = (*_STOCK, "nonlinearity") if layer.mode.startswith("RNN") else _STOCK
    return {name: getattr(layer, name) for name in names}
