"""The drop-ins' results and gradients, against torch's layers and the reference."""

import pytest
import torch

import cola_kernels as ck
from tests.rnn_support import as_state, assert_all_close, both_passes, make_rnn, parts_of, twin
from tests.support import TOLERANCE, assert_close

LENGTHS = [3, 6, 1, 6, 4]
# The layer's options, and the call's.
CASES = {
    "plain": ({}, {"h_0": False}),
    "relu": ({"nonlinearity": "relu"}, {}),
    "no bias": ({"bias": False, "bidirectional": True}, {}),
    "batch first": ({"batch_first": True}, {"gaps": True}),
    "stack": ({"num_layers": 3, "bidirectional": True}, {"gaps": True}),
    "packed": ({"num_layers": 2, "bidirectional": True}, {"lengths": LENGTHS, "gaps": True}),
    "packed from zeros": ({"batch_first": True, "nonlinearity": "relu"}, {"lengths": LENGTHS, "h_0": False}),
    "float64": ({"dtype": torch.float64, "bidirectional": True}, {"lengths": LENGTHS}),
}
cases = pytest.mark.parametrize(("options", "call"), CASES.values(), ids=CASES)
sizes = pytest.mark.parametrize(
    ("T", "B", "D", "H"), [(1, 1, 1, 1), (1, 9, 3, 8), (7, 1, 1, 17), (3, 19, 70, 100), (5, 3, 2, 129)]
)


def assert_equals_torch(layer, T, B, **call):
    expected = both_passes(twin(layer).to_torch(), T, B, **call)
    assert_all_close(both_passes(layer, T, B, **call), expected, TOLERANCE[layer.weight_ih_l0.dtype])


def assert_equals_reference(layer, T, B, **call):
    oracle, tolerance = twin(layer), TOLERANCE[layer.stats.dtype]
    for seed in range(2):
        actual, expected = (both_passes(each, T, B, seed=seed, **call) for each in (layer, oracle))
        assert_all_close(actual, expected, tolerance)
    for row in range(6):
        assert_close(layer.stats[:, row], oracle.stats[:, row], tolerance, f"statistic {row}")


@cases
def test_bptt_equals_torch(backend, options, call):
    layer = make_rnn(backend, 4, 19, rule="bptt", **options)
    assert_equals_torch(layer, 6, 5, **call)
    assert not layer.stats.any()


gated = pytest.mark.parametrize("kind", [ck.GRU, ck.LSTM])


@gated
@pytest.mark.parametrize(
    "case",
    [
        "packed",
        "no bias",
        *(pytest.param(case, marks=pytest.mark.full) for case in ("plain", "batch first", "stack", "float64")),
    ],
)
def test_a_gated_layer_equals_torch(backend, kind, case):
    options, call = CASES[case]
    assert_equals_torch(make_rnn(backend, 4, 19, kind=kind, **options), 6, 5, **call)


@gated
@pytest.mark.parametrize(("T", "B", "D", "H"), [(1, 1, 1, 1), pytest.param(2, 19, 70, 129, marks=pytest.mark.full)])
def test_a_gated_layer_of_any_size_is_right(kernel, kind, T, B, D, H):
    assert_equals_torch(make_rnn(kernel, D, H, kind=kind), T, B, h_0=False)


@gated
def test_a_gated_layer_stays_finite_on_huge_inputs(kernel, kind):
    layer = make_rnn(kernel, 3, 8, kind=kind)
    output, _ = layer(kernel.tensor([0, 100, -1e4, 1e4])[:, None, None] * kernel.tensor(torch.randn(4, 2, 3)))
    output.sum().backward()
    assert output.isfinite().all() and layer.weight_hh_l0.grad.isfinite().all()


@cases
def test_cola_equals_the_reference(kernel, options, call):
    assert_equals_reference(make_rnn(kernel, 4, 19, **options), 6, 5, **call)


@sizes
def test_any_size_is_right(kernel, T, B, D, H):
    assert_equals_torch(make_rnn(kernel, D, H, rule="bptt"), T, B)
    assert_equals_reference(make_rnn(kernel, D, H), T, B)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
@pytest.mark.interpreted_sample("tanh")
def test_bptt_passes_gradcheck(backend, nonlinearity):
    layer = make_rnn(backend, 2, 3, 2, nonlinearity, bidirectional=True, rule="bptt", dtype=torch.float64)
    names, weights = zip(*layer.named_parameters(), strict=True)
    inputs, h_0 = (backend.tensor(torch.randn(shape)).double().requires_grad_() for shape in ((3, 2, 2), (4, 2, 3)))

    def call(inputs, h_0, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights, strict=True)), (inputs, h_0))

    assert torch.autograd.gradcheck(call, (inputs, h_0, *weights), fast_mode=True)


def test_cola_without_a_loop_gain_is_bptt_cut_after_each_step(backend):
    layer = make_rnn(backend, 3, 8, mu_max=0, dtype=torch.float64)
    stock = layer.to_torch()
    inputs, g = (backend.tensor(torch.randn(6, 4, size)).double() for size in (3, 8))
    layer(inputs)[0].backward(g)
    h = None
    for t in range(6):
        output, h = stock(inputs[t : t + 1], h)
        output.backward(g[t : t + 1])
        h = h.detach()
    for ours, theirs in zip(layer.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad, 1e-10)


def test_cola_fits_the_same_loop_gain_as_the_online_layer(backend):
    online = ck.OnlineRNN(3, 8, 2, loss="mse", lr=0, backend="reference", dtype=torch.float64)
    stock, head = (module.to(backend.device) for module in online.to_torch())
    layer = ck.convert(stock, backend=backend.name)
    inputs, targets = torch.randn(9, 4, 3).double().requires_grad_(), torch.randn(9, 4, 2).double()
    targets[torch.rand(9, 4) < 0.3] = torch.nan
    online.learn(inputs, targets).loss.backward()

    ours = backend.tensor(inputs.detach()).requires_grad_()
    error = (head(layer(ours)[0]) - backend.tensor(targets)).nan_to_num()
    (error.square().sum() / 2).backward()
    assert_close(layer.stats[0], online.stats[0, :6], 1e-10)
    assert_close(ours.grad / targets[..., 0].isfinite().sum(), inputs.grad, 1e-10)


def test_the_reverse_direction_is_the_forward_one_on_a_flipped_sequence(backend):
    both, one = (make_rnn(backend, 3, 8, bidirectional=two) for two in (True, False))
    one.load_state_dict({name: getattr(both, f"{name}_reverse") for name, _ in one.named_parameters()})
    inputs, g = (backend.tensor(torch.randn(6, 4, size)) for size in (3, 16))
    both(inputs)[0].backward(g)
    one(inputs.flip(0))[0].backward(g.flip(0)[..., 8:])
    assert_close(both.stats[1], one.stats[0], 1e-5)
    assert_close(both.weight_hh_l0_reverse.grad, one.weight_hh_l0.grad, 1e-5)


def test_dropout_draws_what_torch_draws():
    layer = ck.RNN(3, 8, 3, dropout=0.4, rule="bptt")
    stock, results = layer.to_torch(), []
    for each in (layer, stock):
        torch.manual_seed(1)
        results.append(both_passes(each, 5, 4))
    assert_all_close(*results, 1e-5)
    assert_equals_torch(layer.eval(), 5, 4)


@pytest.mark.parametrize("kind", [ck.RNN, ck.LSTM])
def test_an_unbatched_sequence_equals_torch(backend, kind):
    layer = make_rnn(backend, 3, 8, 2, kind=kind, batch_first=True)
    inputs, start = backend.tensor(torch.randn(5, 3)), backend.tensor(torch.randn(1 + (kind is ck.LSTM), 2, 8))
    with torch.no_grad():
        output, state = layer(inputs, as_state(start))
    expected, expected_state = twin(layer).to_torch()(inputs.cpu().double(), as_state(start.cpu().double()))
    for ours, theirs in zip([output, *parts_of(state)], [expected, *parts_of(expected_state)], strict=True):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize("rule", ["cola", "bptt"])
def test_any_strides_give_the_same_results(backend, rule):
    layer = make_rnn(backend, 3, 8, bidirectional=True, rule=rule).eval()
    views = [
        backend.tensor(torch.randn(6, 4, 10)).permute(2, 1, 0)[::2, :, ::2],
        backend.tensor(torch.randn(2, 1, 16))[..., ::2].expand(2, 4, 8),
        backend.tensor(torch.randn(5, 4, 1)).expand(5, 4, 16),
        backend.tensor(torch.randn(8, 4, 2)).permute(2, 1, 0),
    ]
    copies, results = [view.contiguous() for view in views], []
    for inputs, h_0, *grads in (views, copies):
        leaves = inputs.detach().requires_grad_(), h_0.detach().requires_grad_()
        outputs = layer(*leaves)
        results.append([*outputs, *torch.autograd.grad(outputs, [*leaves, *layer.parameters()], grads)])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(views, copies, rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["cola", "bptt"])
def test_huge_and_zero_inputs_give_finite_results(backend, rule):
    layer = make_rnn(backend, 3, 8, rule=rule)
    scales = backend.tensor([0, 100, -1e4, 0, 1e4])[:, None, None]
    output, _ = layer(scales * backend.tensor(torch.randn(5, 4, 3)))
    output.sum().backward()
    assert all(tensor.isfinite().all() for tensor in (output, layer.stats, layer.weight_hh_l0.grad))


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_a_nan_input_spoils_its_own_row_alone(backend, nonlinearity):
    inputs = backend.tensor(torch.randn(4, 3, 2))
    inputs[2, 1, 0] = torch.nan
    layer = make_rnn(backend, 2, 8, nonlinearity=nonlinearity)
    assert layer(inputs)[0].isnan().equal(layer.to_torch()(inputs)[0].isnan())


@pytest.mark.parametrize(("T", "B"), [(0, 3), (3, 0)])
def test_an_empty_call_changes_nothing(backend, T, B):
    layer = make_rnn(backend, 2, 8)
    h_0 = backend.tensor(torch.randn(1, B, 8)).requires_grad_()
    output, h_n = layer(backend.tensor(torch.zeros(T, B, 2)), h_0)
    h_n.sum().backward()
    assert output.shape == (T, B, 8) and h_n.equal(h_0) and (h_0.grad == 1).all()
    assert not layer.weight_hh_l0.grad.any() and not layer.stats.any()
