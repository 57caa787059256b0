"""The fused layer."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from cola_kernels import cells, checkpoint, migrations
from cola_kernels.nn import blueprint, calls, pooling, stock
from cola_kernels.nn.arguments import Data, Form, check_state, make_batch, read_lr
from cola_kernels.nn.base import OnlineModule, Result, master_dtype, public
from cola_kernels.nn.first_look import FirstLook
from cola_kernels.nn.recording import Recording, synaptic_operations
from cola_kernels.nn.writes import Writes
from cola_kernels.ops.backends import BACKENDS
from cola_kernels.ops.online.call import Request, check_models
from cola_kernels.spec.checks import check_rate, one_of
from cola_kernels.spec.design import GAIN, STATE
from cola_kernels.spec.online import Batch, Model
from cola_kernels.torch_private import own_tensors

CellArgument = str | cells.Cell
_COLA_SETTINGS = ("mu_max", "alpha_max", "rho_alpha", "rho_mu")
_CELL_OPTIONS = frozenset(
    name
    for cell in cells.NAMES.values()
    for name in (*(field.name for field in fields(cell)), *(constant.name for constant in cell.constants))
    if len(name) > 1
)


class Weights(NamedTuple):
    """Live views of one layer's weights, in torch's [post, pre] order, with one gate's rows after another's."""

    hh: Tensor  # without columns in a layer without recurrence
    xh: Tensor
    bias: Tensor


def _fixed(name: str) -> Any:
    return property(lambda net: getattr(net.design, name))


def _one_or_each(values: list[Any]) -> Any:
    return values[0] if values.count(values[0]) == len(values) else values


@checkpoint.register
@public
class OnlineRNN(OnlineModule):
    """A recurrent network with a linear readout that learns as the steps go by, in constant memory.

    An argument left at None takes its default; the attribute of the same name gives the value in use.
    docs/online-rnn.md describes each argument.
    """

    derived = ("design", "settings", "form", "_first_look", "_writes")

    stats: Tensor
    norms: Tensor
    neurons: Tensor | None
    readout: Tensor

    input_size = _fixed("input_size")
    output_size = _fixed("output_size")
    tokens = _fixed("tokens")
    update = _fixed("update")
    rule = _fixed("rule")
    window = _fixed("window")
    sequence_loss = _fixed("sequence_loss")

    def __init__(
        self,
        input_size: int,
        hidden_size: int | Sequence[int],
        output_size: int,
        *,
        cell: CellArgument | Sequence[CellArgument] = "tanh",
        num_layers: int | None = None,
        tokens: bool = False,
        loss: str = "cross_entropy",
        sequence_loss: str = "all",
        rule: str | None = None,
        window: int | None = None,
        update: str | None = None,
        lr: float | None = None,
        layer_lr_ratios: Sequence[float] | None = None,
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
        arguments = dict(locals())
        super().__init__()
        self.configure(arguments)
        self.backend = backend
        tensors = blueprint.initial_tensors(self.design, self._gain)
        for spec in self.design.tensors:
            if spec.is_weight:
                self.register_parameter(spec.name, torch.nn.Parameter(tensors[spec.name], requires_grad=False))
            else:
                self.register_buffer(spec.name, tensors[spec.name])
        if "neurons" not in tensors:
            self.register_buffer("neurons", None)
        self.to(device=device, dtype=master_dtype(dtype))

    def configure(self, config: dict[str, Any]) -> None:
        self.design = design = blueprint.make_design(config)
        self.max_slope = blueprint.max_slope(design)
        self.use_settings(blueprint.default_settings(design), config)
        self.layer_lr_ratios = config["layer_lr_ratios"]
        self._gain = None if config["gain"] is None else check_rate("gain", config["gain"])
        self.form = Form.of(design, bool(config["batch_first"]))
        self._first_look = FirstLook()
        self._writes = Writes(design)

    def config(self) -> dict[str, Any]:
        names = ["input_size", "hidden_size", "output_size", "num_layers", "tokens", "loss", "sequence_loss"]
        names += ["rule", "window", "update", "batch_first"]
        config = {name: getattr(self, name) for name in names} | self.settings._asdict()
        if self.rule != "cola":
            config |= dict.fromkeys(_COLA_SETTINGS)
        entries = [cells.name_of(layer.cell) or layer.cell.config() for layer in self.design.layers]
        return config | {"cell": _one_or_each(entries), "layer_lr_ratios": list(self._lr_ratios), "gain": self._gain}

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
        """Runs all T steps, with their updates, in one launch. A call that raises changes nothing."""
        self.check_averaged()
        rate, schedule = (None, None) if lr is None else read_lr(lr)
        model, batch_first = self.model_for_learning(rate), self.form.batch_first
        unmasked = lengths is None and resets is None and step_weights is None and schedule is None
        if unmasked and targets is not None and return_outputs:
            short = calls.try_short(self.design, model, inputs, targets, state, batch_first, self.backend)
            if short:
                if self._first_look.steps_left > 0:
                    self.look_at(self.read_batch(inputs, state, targets=targets))
                return Result(*short)
        batch = self.read_batch(
            inputs, state, lengths=lengths, resets=resets, targets=targets, step_weights=step_weights, schedule=schedule
        )
        result = calls.learn(
            self.design, [model], batch, Request(self.backend, batch_first, False, bool(return_outputs))
        )
        self.look_at(batch)
        return result

    def forward(
        self, inputs: Data, state: Tensor | None = None, *, lengths: Data | None = None, resets: Data | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the new state, without learning."""
        model, batch_first = self.model(), self.form.batch_first
        if lengths is None and resets is None:
            short = calls.try_short(self.design, model, inputs, None, state, batch_first, self.backend)
            if short:
                return short[0], short[2]
        batch = self.read_batch(inputs, state, lengths=lengths, resets=resets)
        results = calls.infer(self.design, [model], batch, Request(self.backend, batch_first, False))
        return calls.as_given(results.outputs, batch_first), results.state

    def predict(self, inputs: Data, *, lengths: Data | None = None) -> Tensor:
        """Each sequence's answer, [B, K]. It is `pool` of the outputs, but skips those that are not needed."""
        if self.design.loss.scores and self.sequence_loss == "all":
            return self.pool(self(inputs, lengths=lengths)[0], lengths)
        batch = self.read_batch(inputs, None, lengths=lengths)
        request = Request(self.backend, self.batch_first, False, outputs=False)
        state = calls.infer(self.design, [self.model()], batch, request).state
        r = state[-1, STATE.index("r"), :, : self.design.layers[-1].outputs]
        with torch.autocast(r.device.type, enabled=False):
            answers = torch.addmm(self.readout[:, -1], r, self.readout[:, :-1].T)
        return answers if batch.lengths is None else answers * (batch.lengths > 0)[:, None]

    def record(
        self, inputs: Data, state: Tensor | None = None, *, lengths: Data | None = None, resets: Data | None = None
    ) -> Recording:
        """As `forward`, and also every unit's output or spikes, its potential and mean rate, and the work done."""
        batch = self.read_batch(inputs, state, lengths=lengths, resets=resets)
        request = Request(self.backend, self.batch_first, False, activity=True)
        results = calls.infer(self.design, [self.model()], batch, request)
        hidden = calls.as_given(results.hidden, self.batch_first)
        steps = hidden.shape[1] * hidden.shape[2] if batch.lengths is None else int(batch.lengths.sum())
        return Recording(
            outputs=calls.as_given(results.outputs, self.batch_first),
            state=results.state,
            hidden=hidden,
            potentials=calls.as_given(results.potentials, self.batch_first),
            rates=hidden.sum((1, 2)) / max(1, steps),
            synaptic_operations=synaptic_operations(self.design, batch, hidden),
        )

    def pool(self, outputs: Tensor, lengths: Data | None = None) -> Tensor:
        """Each sequence's answer, [B, K]: scores averaged as the steps were weighted, or else the last step's."""
        averaged = self.design.loss.scores and self.sequence_loss == "all"
        outputs = calls.as_given(outputs, self.batch_first)
        return pooling.pool(outputs, lengths, ramp=self.design.ramp, classes=averaged)

    def sequence_weights(self, steps: int, lengths: Tensor) -> Tensor:
        """[T, B], float64: the weights that `learn` gives the steps of sequences with one target each."""
        if self.sequence_loss == "last":
            return (torch.arange(1, steps + 1, device=lengths.device)[:, None] == lengths).double()
        return pooling.sequence_weights(steps, lengths, ramp=self.design.ramp, classes=self.design.loss.scores)

    def initial_state(self, batch_size: int) -> Tensor:
        """The state that `state=None` stands for: zeros."""
        return self.norms.new_zeros(self.design.state_shape(batch_size, learning=False))

    def state_parts(self, state: Tensor) -> dict[str, Tensor]:
        """Views of a state by name, each [L, B, H]: "h" is the output, "v" a potential and "c" a cell state."""
        state = migrations.upgrade_state(self, state)
        state = check_state(state, self.form.state_shape(state, state.shape[-2]), self.norms)
        private = {name: len(STATE) + i for layer in self.design.layers for i, name in enumerate(layer.cell.state)}
        return {name: state[:, plane] for name, plane in ({name: i for i, name in enumerate(STATE)} | private).items()}

    def weights(self, layer: int = 0) -> Weights:
        model = self.model()
        check_models(self.design, [model], learning=False)
        index = range(self.num_layers)[layer]
        weight, split = model.tensors[f"weight_l{index}"], self.design.layers[index].recurrent_rows
        return Weights(weight[:split].T, weight[split:-1].T, weight[-1])

    @classmethod
    def from_torch(cls, rnn: torch.nn.RNNBase, readout: torch.nn.Linear, **options: Any) -> Self:
        """A net with copies of these modules' weights. The two biases of each layer are added together."""
        return stock.from_torch(cls, rnn, readout, options)

    def to_torch(self) -> tuple[torch.nn.RNNBase, torch.nn.Linear]:
        """Stock modules with copies of the weights. With `tokens`, they take one-hot vectors."""
        return stock.to_torch(self)

    def model(self, lr: float | None = None) -> Model:
        """The live tensors and the settings, as a back end takes them."""
        return Model(own_tensors(self), self.settings if lr is None else self.settings._replace(lr=lr), self._lr_ratios)

    def model_for_learning(self, lr: float | None) -> Model:
        """As `model`, after passing on what has been written into the weights to those that learn."""
        model = self.model(lr)
        if not torch.compiler.is_compiling():
            self._writes.follow(model.tensors)
        return model

    def read_batch(self, inputs: Data, state: Tensor | None, **arguments: Any) -> Batch:
        """A call's checked arguments. The keywords are those of `make_batch`."""
        state = migrations.upgrade_state(self, state)
        return make_batch(self.form, self.norms, inputs, state, **arguments)

    def look_at(self, batch: Batch) -> None:
        """Warns if one of the first calls of `learn` had data that the net cannot learn."""
        if not torch.compiler.is_compiling() and self._first_look.steps_left > 0:
            self._first_look.see(self.design, self.model(), batch)

    @property
    def cell(self) -> Any:
        """The cell's name, or its entry if it has options; a list of those where the layers differ."""
        return _one_or_each([cells.name_of(layer.cell) or layer.cell for layer in self.design.layers])

    @property
    def hidden_size(self) -> Any:
        return _one_or_each([layer.outputs for layer in self.design.layers])

    @property
    def num_layers(self) -> int:
        return len(self.design.layers)

    @property
    def loss(self) -> str:
        return self.design.loss.name

    @property
    def gain(self) -> float:
        return self.design.layers[-1].cell.default_gain if self._gain is None else self._gain

    @property
    def layer_lr_ratios(self) -> tuple[float, ...]:
        return self._lr_ratios

    @layer_lr_ratios.setter
    def layer_lr_ratios(self, ratios: Sequence[float] | None) -> None:
        self._lr_ratios = blueprint.layer_lr_ratios(self.design, ratios)

    @property
    def batch_first(self) -> bool:
        return self.form.batch_first

    @batch_first.setter
    def batch_first(self, value: bool) -> None:
        self.form = self.form._replace(batch_first=bool(value))

    @property
    def alpha(self) -> Tensor:
        """How much of each unit's teaching signal persists from step to step: [H], or [L, H] in a stack."""
        return self.stats[:, GAIN.index("alpha")].squeeze(0)

    @property
    def mu(self) -> Tensor:
        """Each unit's loop gain as the next step will use it, within mu_max: [H], or [L, H] in a stack."""
        return self.stats[:, GAIN.index("mu")].squeeze(0).clamp(-self.mu_max, self.mu_max)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses a setting that would be stored and then ignored."""
        if name == "backend":
            one_of("backend", value, BACKENDS)
        if name in _COLA_SETTINGS and self.rule != "cola":
            raise ValueError(f"{name} is a setting of COLA, and has no effect with rule={self.rule!r}")
        if name in _CELL_OPTIONS and type(self).__module__ == "cola_kernels" and not hasattr(type(self), name):
            raise AttributeError(
                f"{name} belongs to the cell, which is fixed once a net is made; give it to an entry of ck.cells, "
                "as in cell=ck.cells.LIF(threshold=0.5), or write a unit's constants into net.neurons"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        sizes = f"{self.input_size}, {self.hidden_size}, {self.output_size}"
        names = ["cell", "num_layers", "tokens", "loss", "rule", "update", "lr", "batch_first"]
        names.append("mu_max" if self.rule == "cola" else "window")
        return ", ".join([sizes, *(f"{name}={getattr(self, name)!r}" for name in names)])
