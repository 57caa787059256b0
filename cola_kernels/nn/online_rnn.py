"""The fused layer."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cola_kernels import checkpoint
from cola_kernels.job import NORMS, STATE, STATS, Design, Model
from cola_kernels.nn import calls, cells, pooling
from cola_kernels.nn.arguments import Data, Form, check_rate, check_state, make_batch, read_lr
from cola_kernels.nn.base import OnlineModule, Result, check_size, master_dtype, not_a_parameter, one_of
from cola_kernels.ops.backends import BACKENDS
from cola_kernels.ops.online import Request
from cola_kernels.reference import Settings

MAX_LAYERS = 256


class Weights(NamedTuple):
    """Live views of one layer's weights, in torch's [post, pre] order."""

    hh: Tensor
    xh: Tensor
    bias: Tensor


class Recording(NamedTuple):
    """What `record` returns. T and B are in the layer's order."""

    outputs: Tensor  # [T, B, K]
    state: Tensor
    hidden: Tensor  # [L, T, B, H]; in a spiking cell, the spikes
    potentials: Tensor | None  # [L, T, B, H]; None for tanh
    rates: Tensor  # [L, H]: the mean of `hidden` over all steps within the rows' lengths


def _fixed(name: str) -> Any:
    return property(lambda net: getattr(net.design, name))


@checkpoint.register
class OnlineRNN(OnlineModule):
    """A recurrent network with a linear readout that learns by COLA at every time step, in constant memory.

    A setting left at None takes the cell's default; the attribute of the same name gives the value in use.
    docs/online-rnn.md describes each argument.
    """

    stats: Tensor
    norms: Tensor
    neurons: Tensor | None
    readout: Tensor

    cell = _fixed("cell")
    input_size = _fixed("input_size")
    hidden_size = _fixed("hidden_size")
    output_size = _fixed("output_size")
    num_layers = _fixed("num_layers")
    tokens = _fixed("tokens")
    loss = _fixed("loss")
    update = _fixed("update")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        output_size: int,
        *,
        cell: str = "tanh",
        num_layers: int = 1,
        tokens: bool = False,
        loss: str = "cross_entropy",
        update: str = "normalized",
        lr: float | None = None,
        gain: float | None = None,
        mu_max: float | None = None,
        weight_decay: float | None = None,
        readout_lr_ratio: float | None = None,
        readout_decay: float | None = None,
        rho_alpha: float | None = None,
        rho_mu: float | None = None,
        alpha_max: float | None = None,
        batch_first: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        design = Design(
            one_of("cell", cell, cells.CELLS),
            check_size("input_size", input_size),
            check_size("hidden_size", hidden_size),
            check_size("output_size", output_size),
            check_size("num_layers", num_layers, MAX_LAYERS),
            bool(tokens),
            one_of("loss", loss, ("cross_entropy", "mse")),
            one_of("update", update, ("normalized", "sgd")),
        )
        super().__init__(
            cells.default_settings(design),
            lr=lr,
            weight_decay=weight_decay,
            readout_lr_ratio=readout_lr_ratio,
            readout_decay=readout_decay,
            rho_alpha=rho_alpha,
            rho_mu=rho_mu,
            alpha_max=alpha_max,
            mu_max=mu_max,
        )
        self.design = design
        self.gain = cells.default_gain(design) if gain is None else check_rate("gain", gain)
        self.backend = one_of("backend", backend, BACKENDS)
        L, rows, _, H = design.state_shape(0)
        target = (design.output_size,) if loss == "mse" else ()
        self.form = Form(() if tokens else (design.input_size,), target, (L, rows, H), bool(batch_first))

        self._weight_names = (*(f"weight_l{layer}" for layer in range(L)), "readout")
        for name, weight in zip(self._weight_names, cells.initial_weights(design, self.gain), strict=True):
            self.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
        self.register_buffer("stats", torch.zeros(L, len(STATS), H))
        self.register_buffer("norms", torch.zeros(len(NORMS) + L))
        self.register_buffer("neurons", cells.initial_neurons(design))
        self.to(device=device, dtype=master_dtype(dtype))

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
        """Runs all T steps, each with its update, in one launch. A call that raises changes nothing."""
        self.check_averaged()
        rate, schedule = (None, None) if lr is None else read_lr(lr)
        model, batch_first = self.model(rate), self.form.batch_first
        if lengths is resets is step_weights is schedule is None and targets is not None and return_outputs:
            short = calls.try_short(self.design, model, inputs, targets, state, batch_first, self.backend)
            if short:
                return Result(*short)
        batch = make_batch(self.form, model.stats, inputs, state, lengths, resets, targets, step_weights, schedule)
        request = Request(self.backend, batch_first, False, bool(return_outputs))
        return calls.learn(self.design, [model], batch, request)

    def forward(
        self, inputs: Data, state: Tensor | None = None, *, lengths: Data | None = None, resets: Data | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the new state, without learning."""
        model, batch_first = self.model(), self.form.batch_first
        if lengths is resets is None:
            short = calls.try_short(self.design, model, inputs, None, state, batch_first, self.backend)
            if short:
                return short[0], short[2]
        batch = make_batch(self.form, model.stats, inputs, state, lengths, resets)
        results = calls.infer(self.design, [model], batch, Request(self.backend, batch_first, False))
        return calls.as_given(results.outputs, batch_first), results.state

    def record(
        self, inputs: Data, state: Tensor | None = None, *, lengths: Data | None = None, resets: Data | None = None
    ) -> Recording:
        """As `forward`, and also every unit's output or spikes, membrane potential and mean rate."""
        batch = make_batch(self.form, self.stats, inputs, state, lengths, resets)
        request = Request(self.backend, self.batch_first, False, activity=True)
        results = calls.infer(self.design, [self.model()], batch, request)
        outputs, hidden, potentials = (
            calls.as_given(tensor, self.batch_first) for tensor in (results.outputs, results.hidden, results.potentials)
        )
        steps = max(1, hidden.shape[1] * hidden.shape[2] if batch.lengths is None else int(batch.lengths.sum()))
        return Recording(outputs, results.state, hidden, potentials, hidden.sum((1, 2)) / steps)

    def pool(self, outputs: Tensor, lengths: Data | None = None) -> Tensor:
        """Each sequence's answer, [B, K]: class scores averaged as the steps were weighted, or the last values."""
        outputs = calls.as_given(outputs, self.batch_first)
        return pooling.pool(outputs, lengths, ramp=self.cell == "tanh", classes=self.loss == "cross_entropy")

    def initial_state(self, batch_size: int) -> Tensor:
        """The state that `state=None` stands for: zeros."""
        return self.stats.new_zeros(self.design.state_shape(batch_size))

    def state_parts(self, state: Tensor) -> dict[str, Tensor]:
        """Views of a state by name, each [L, B, H]: "h" is the output, and "v" a spiking cell's potential."""
        state = check_state(state, self.design.state_shape(state.shape[-2]), self.stats)
        return dict(zip(STATE, state.unbind(1), strict=False))

    def weights(self, layer: int = 0) -> Weights:
        weight, H = self.model().weights[:-1][layer], self.hidden_size
        return Weights(weight[:H].T, weight[H:-1].T, weight[-1])

    @property
    def batch_first(self) -> bool:
        return self.form.batch_first

    @batch_first.setter
    def batch_first(self, value: bool) -> None:
        self.form = self.form._replace(batch_first=bool(value))

    @property
    def alpha(self) -> Tensor:
        """How much of each unit's teaching signal persists from step to step: [H], or [L, H] in a stack."""
        return self.stats[:, STATS.index("alpha")].squeeze(0)

    @property
    def mu(self) -> Tensor:
        """Each unit's loop gain: [H], or [L, H] in a stack."""
        return self.stats[:, STATS.index("mu")].squeeze(0)

    def model(self, lr: float | None = None) -> Model:
        """The live tensors and the settings, as a back end takes them."""
        parameters: dict[str, Any] = self._parameters
        buffers: dict[str, Any] = self._buffers
        try:
            weights = [parameters[name] for name in self._weight_names]
        except KeyError as missing:
            raise not_a_parameter(missing.args[0]) from None
        settings = self.settings if lr is None else Settings(lr, *self.settings[1:])
        return Model(weights, buffers["stats"], buffers["norms"], buffers["neurons"], settings)

    @classmethod
    def from_torch(cls, rnn: torch.nn.RNNBase, readout: torch.nn.Linear, **options: Any) -> Self:
        """A net with copies of these modules' weights. The two biases of each layer are added together."""
        if not isinstance(rnn, torch.nn.RNNBase) or not isinstance(readout, torch.nn.Linear):
            raise TypeError(f"got {type(rnn).__name__} and {type(readout).__name__}, expected nn.RNN and nn.Linear")
        if rnn.mode != "RNN_TANH" or rnn.bidirectional or options.get("cell", "tanh") != "tanh":
            raise ValueError("only a one-way tanh nn.RNN converts to an OnlineRNN; for the others, use ck.RNN")
        if readout.in_features != rnn.hidden_size:
            raise ValueError(f"the readout takes {readout.in_features} features, expected {rnn.hidden_size}")
        like = readout.weight
        options = {"batch_first": rnn.batch_first, "device": like.device, "dtype": like.dtype, **options}
        with torch.random.fork_rng(devices=[]):
            sizes = rnn.input_size, rnn.hidden_size, readout.out_features
            net = cls(*sizes, num_layers=rnn.num_layers, **options)
        with torch.no_grad():
            for layer, (w_ih, w_hh, *biases) in enumerate(rnn.all_weights):
                hh, xh, bias = net.weights(layer)
                hh.copy_(w_hh)
                xh.copy_(w_ih)
                for part in biases:
                    bias += part.to(bias)
            net.readout[:, :-1] = readout.weight
            net.readout[:, -1] = 0 if readout.bias is None else readout.bias
        return net

    def to_torch(self) -> tuple[torch.nn.RNN, torch.nn.Linear]:
        """Stock modules with copies of the weights. With `tokens`, they take one-hot vectors."""
        if self.cell != "tanh" or self.readout_decay:
            raise ValueError('only cell="tanh" with readout_decay=0 has an equal among the stock modules')
        blank: dict[str, Any] = {"device": "meta", "dtype": self.stats.dtype}
        rnn = torch.nn.RNN(self.input_size, self.hidden_size, self.num_layers, batch_first=self.batch_first, **blank)
        readout = torch.nn.Linear(self.hidden_size, self.output_size, **blank)
        rnn, readout = rnn.to_empty(device=self.stats.device), readout.to_empty(device=self.stats.device)
        with torch.no_grad():
            for layer, (w_ih, w_hh, b_ih, b_hh) in enumerate(rnn.all_weights):
                for theirs, ours in zip((w_hh, w_ih, b_ih), self.weights(layer), strict=True):
                    theirs.copy_(ours)
                b_hh.zero_()
            readout.weight.copy_(self.readout[:, :-1])
            readout.bias.copy_(self.readout[:, -1])
        return rnn, readout

    def config(self) -> dict[str, Any]:
        """The constructor's arguments for a net like this one."""
        return self.design._asdict() | self.settings._asdict() | {"gain": self.gain, "batch_first": self.batch_first}

    def extra_repr(self) -> str:
        sizes = f"{self.input_size}, {self.hidden_size}, {self.output_size}"
        names = ("cell", "num_layers", "tokens", "loss", "update", "lr", "mu_max", "batch_first")
        return ", ".join([sizes, *(f"{name}={getattr(self, name)!r}" for name in names)])
