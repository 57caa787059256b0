"""Every operator under opcheck, torch.compile, autocast and a GradScaler."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import cola_kernels as ck
from tests.rnn_support import make_rnn
from tests.support import assert_close, assert_unchanged, snapshot


class Dropin(nn.Module):
    """Like the classes below, it maps inputs [T, B, 3] to a loss, with an encoder in front of the operator."""

    options = {"num_layers": 2, "bidirectional": True, "batch_first": True}  # noqa: RUF012
    operators = ("rnn_forward", "rnn_backward")

    def __init__(self, backend):
        super().__init__()
        self.encoder = nn.Linear(3, 4, device=backend.device)
        self.core = self.build(backend)

    def build(self, backend):
        return make_rnn(backend, 4, 8, **self.options)

    def forward(self, inputs):
        output, h_n = self.core(self.encoder(inputs).transpose(0, 1))
        return output.float().square().mean() + h_n.float().mean()


class Exact(Dropin):
    options = {"rule": "bptt", "bias": False, "nonlinearity": "relu", "batch_first": True}  # noqa: RUF012


class Gated(Dropin):
    def build(self, backend):
        return make_rnn(backend, 4, 8, kind=ck.LSTM, bidirectional=True)

    def forward(self, inputs):
        output, (_, c_n) = self.core(self.encoder(inputs))
        return output.float().square().mean() + c_n.float().mean()


class Streamed(Dropin):
    """Each call is the next chunk of a stream."""

    def build(self, backend):
        core = make_rnn(backend, 4, 8, kind=ck.Recurrent, cell="gru")
        self.traces, self.state = core.initial_traces(4), backend.tensor(torch.zeros(1, 4, 8))
        return core

    def forward(self, inputs):
        output, state = self.core(self.encoder(inputs), self.state, traces=self.traces)
        self.state = state.detach()
        return output.float().square().mean()


class Online(Dropin):
    operators = ("learn", "infer")

    def build(self, backend):
        return backend.net(4, 8, 3, loss="mse", num_layers=2)

    def forward(self, inputs):
        features = self.encoder(inputs)
        result = self.core.learn(features, inputs)
        return result.loss.sum() + self.core(features.detach(), result.state)[0].mean()


class Many(Online):
    def build(self, backend):
        return ck.Ensemble(backend.net(4, 8, 3, loss="mse", lr=lr) for lr in (0.01, 0.04))


class OwnCell(Dropin):
    operators = ("teaching_signal",)

    def build(self, backend):
        self.backend = backend.name
        self.register_buffer("stats", torch.zeros(6, 4, device=backend.device))

    def forward(self, inputs):
        loss, prev = 0, None
        for x in self.encoder(inputs[:3]):
            slope = 1 - x.tanh() ** 2
            delta, prev = ck.ops.teaching_signal(slope * x, slope, self.stats, prev, x[:, 0] > -1, backend=self.backend)
            loss = loss + (delta * x).mean()
        return loss


models = pytest.mark.parametrize(
    "kind", [Dropin, Exact, pytest.param(Gated, marks=pytest.mark.full), Streamed, Online, Many, OwnCell]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def draw(backend, T=5):
    return backend.tensor(torch.randn(T, 4, 3))


def assert_same_model(actual, expected, tolerance):
    for (name, a), b in zip(
        actual.state_dict(keep_vars=True).items(), expected.state_dict(keep_vars=True).values(), strict=True
    ):
        assert_close(a, b, tolerance, name)
        assert (a.grad is None) == (b.grad is None), name
        if b.grad is not None:
            assert_close(a.grad, b.grad, tolerance, f"{name}.grad")


class LastCalls(TorchDispatchMode):
    """Keeps the arguments of each of our operators' last call."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "cola_kernels":
            self.calls[operator] = args
        return operator(*args, **kwargs or {})


@models
@pytest.mark.interpreted_sample("Dropin", "Many")
def test_passes_opcheck(kernel, kind):
    with LastCalls() as seen:
        kind(kernel)(draw(kernel)).backward()
    assert {operator.name() for operator in seen.calls} == {f"cola_kernels::{name}" for name in kind.operators}
    for operator, args in seen.calls.items():
        torch.library.opcheck(operator, args)


def test_packed_sequences_pass_opcheck(kernel):
    packed = pack_padded_sequence(draw(kernel), [5, 3, 3, 1])
    with LastCalls() as seen:
        make_rnn(kernel, 3, 8)(packed)[0].data.sum().backward()
    assert len(seen.calls) == 2
    for operator, args in seen.calls.items():
        torch.library.opcheck(operator, args)


def assert_compiles(backend, kind, compiler):
    model = kind(backend)
    eager, counter = copy.deepcopy(model), CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for T in (5, 7, 11):
        inputs = draw(backend, T)
        torch._dynamo.maybe_mark_dynamic(inputs, 0)
        losses = compiled(inputs), eager(inputs)
        assert_close(*losses, 1e-4)
        for loss in losses:
            loss.backward()
    assert_same_model(model, eager, 1e-4)
    assert counter.frame_count == 1


@models
def test_compiles_to_one_graph_for_all_lengths(kernel, kind):
    assert_compiles(kernel, kind, "aot_eager")


@pytest.mark.parametrize(
    "kind",
    [Dropin, *(pytest.param(kind, marks=pytest.mark.full) for kind in (Exact, Gated, Streamed, Online, Many, OwnCell))],
)
def test_compiles_with_inductor(kernel, kind):
    assert_compiles(kernel, kind, "inductor")


def test_two_compiled_calls_share_one_backward_pass(kernel):
    layer = make_rnn(kernel, 3, 8)
    eager, inputs = copy.deepcopy(layer), draw(kernel)
    for call in (torch.compile(layer, fullgraph=True, backend="aot_eager"), eager):
        (call(inputs)[0].sum() + call(2 * inputs)[0].sum()).backward()
    assert_same_model(layer, eager, 1e-5)


@pytest.mark.parametrize("enforce_sorted", [False, True])
def test_packed_sequences_compile(kernel, enforce_sorted):
    layer = make_rnn(kernel, 3, 8, bidirectional=True)
    eager, packed = copy.deepcopy(layer), pack_padded_sequence(draw(kernel), [5, 3, 3, 1], False, enforce_sorted)
    for call in (torch.compile(layer, fullgraph=True, backend="aot_eager"), eager):
        call(packed)[0].data.sum().backward()
    assert_same_model(layer, eager, 1e-5)


@pytest.mark.full
def test_a_compiled_spiking_layer_learns_by_cola_in_chunks(kernel):
    layer = make_rnn(kernel, 3, 8, kind=ck.Recurrent, cell=ck.cells.LIF(threshold=0.2), rule="cola")
    eager, inputs = copy.deepcopy(layer), draw(kernel, 6)
    for each, call in (layer, torch.compile(layer, backend="aot_eager")), (eager, eager):
        state, traces = None, each.initial_traces(4)
        for chunk in inputs.split(2):
            output, state = call(chunk, state, traces=traces)
            output.sum().backward()
    assert_same_model(layer, eager, 1e-5)


def test_a_compiled_layer_refuses_a_loss_on_the_last_step(kernel):
    layer = make_rnn(kernel, 3, 8)
    last = torch.compile(lambda inputs: layer(inputs)[0][-1], fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="only one step"):
        last(draw(kernel)).sum().backward()


def test_a_compiled_call_refuses_bad_input_and_changes_nothing(kernel):
    net, inputs = kernel.net(3, 8, 3, loss="mse"), draw(kernel)
    before, inputs[2, 1, 0] = snapshot(net), torch.inf
    with pytest.raises(ValueError, match=r"inputs\[2, 1, 0\] is inf"):
        torch.compile(net.learn, fullgraph=True, backend="aot_eager")(inputs, draw(kernel))
    assert_unchanged(net, before)


def test_a_compiled_call_takes_a_new_lr_at_each_call(kernel):
    net, counter = kernel.net(3, 8, 3, loss="mse"), CompileCounterWithBackend("aot_eager")
    eager, compiled = copy.deepcopy(net), torch.compile(net.learn, fullgraph=True, backend=counter)
    for step in range(12):
        inputs = draw(kernel)
        for learn in (compiled, eager.learn):
            learn(inputs, inputs, lr=0.04 / (1 + step))
    assert_same_model(net, eager, 1e-5)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
@models
def test_trains_under_autocast_and_a_grad_scaler(kernel, kind, compiled):
    model = kind(kernel)
    plain, scaler = copy.deepcopy(model), torch.amp.GradScaler(kernel.device, init_scale=256.0)
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    optimiser, inputs = torch.optim.SGD(model.parameters(), 0), draw(kernel)
    with torch.autocast(kernel.device, torch.float16):
        loss = call(inputs)
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    plain(inputs).backward()
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float32}
    assert_close(model.encoder.weight.grad, plain.encoder.weight.grad, 0.02)


def test_a_grad_scaler_recovers_from_its_overflows(kernel):
    model, scaler = Dropin(kernel), torch.amp.GradScaler(kernel.device, init_scale=2.0**30, backoff_factor=2.0**-20)
    optimiser, before = torch.optim.SGD(model.parameters(), 0.1), snapshot(model)
    for step in range(2):
        assert_unchanged(model, before)
        optimiser.zero_grad()
        with torch.autocast(kernel.device, torch.float16):
            loss = model(draw(kernel))
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        assert scaler.get_scale() == 2.0**10, step
    assert model.core.mu.all() and all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [ck.RNN, ck.GRU, ck.LSTM])
def test_autocast_returns_the_stock_layers_type_from_fp32_sums(kernel, kind, given):
    layer, inputs = make_rnn(kernel, 3, 8, kind=kind), draw(kernel).to(given)
    with torch.autocast(kernel.device, torch.bfloat16 if kernel.device == "cpu" else torch.float16):
        ours, theirs = layer(inputs), layer.to_torch()(inputs)
    for actual, stock, precise in zip(*map(tree_leaves, (ours, theirs, layer(inputs.float()))), strict=True):
        assert actual.dtype == stock.dtype and actual.equal(precise.to(stock.dtype))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", [Online, OwnCell])
def test_an_update_in_place_is_noticed_by_autograd(kernel, kind, compiled):
    model = kind(kernel)
    saved = model.stats if kind is OwnCell else model.core.readout
    product = (saved * torch.ones_like(saved, requires_grad=True)).sum()
    (torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model)(draw(kernel))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", ["export", "trace"])
@pytest.mark.parametrize("online", [False, True])
def test_a_recorded_graph_holds_the_operator(kernel, online, how):
    layer, example, inputs = kernel.net(3, 8, 2) if online else make_rnn(kernel, 3, 8), draw(kernel), draw(kernel)
    with torch.no_grad():
        graph = torch.export.export(layer, (example,)).module() if how == "export" else torch.jit.trace(layer, example)
        assert_close(graph(inputs)[0], layer(inputs)[0], 1e-6)
