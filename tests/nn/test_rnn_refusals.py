"""What the autograd layers refuse or warn of, so that nothing goes wrong in silence."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence

import cola_kernels as ck
from cola_kernels.ops import sampling
from tests.rnn_support import both_passes, make_rnn
from tests.support import assert_close, assert_unchanged, snapshot

LAYERS = {
    "rnn": lambda: ck.RNN(3, 8),
    "lstm": lambda: ck.LSTM(3, 8),
    "lif": lambda: ck.Recurrent(3, 8, ck.cells.LIF(True, 0.2)),
}
layers = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)

LAST_STEP = {
    "output": lambda output, h_n: output[-1],
    "h_n": lambda output, h_n: h_n[-1],
    "lower h_n": lambda output, h_n: h_n[0],
    "padded": lambda output, h_n: output[[1, 3, 2, 0], range(4)],
}


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("pick", LAST_STEP.values(), ids=LAST_STEP)
def test_a_loss_on_the_last_step_alone_is_refused(backend, pick, bidirectional):
    layer, inputs = make_rnn(backend, 3, 8, 2, bidirectional=bidirectional), backend.tensor(torch.randn(5, 4, 3))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'loss at every step.*pooling over steps.*rule="bptt"'):
            pick(*layer(inputs)).sum().backward()
    assert layer.weight_hh_l0.grad is None and not layer.stats.any()
    layer.rule = "bptt"
    pick(*layer(inputs)).sum().backward()


def test_a_loss_on_the_last_steps_of_packed_sequences_is_refused():
    packed = pack_padded_sequence(torch.randn(5, 3, 2), [2, 5, 1], enforce_sorted=False)
    with pytest.raises(RuntimeError, match="only one step"):
        ck.RNN(2, 8)(packed)[1].sum().backward()


def test_a_loss_on_the_last_step_is_still_named_after_good_passes():
    layer, inputs = ck.RNN(3, 8), torch.randn(5, 4, 3)
    with warnings.catch_warnings(action="error"):
        (layer(inputs)[0] * 0).sum().backward()
        layer(inputs)[0].amax(0).sum().backward()
        layer(inputs)[0][:3].sum().backward()
    with pytest.warns(UserWarning, match="only one step"):
        layer(inputs)[1].sum().backward()


def test_cola_says_what_it_computes_where_it_cannot_fit_mu():
    layer, inputs = ck.RNN(3, 8), torch.randn(5, 4, 3)
    with pytest.warns(UserWarning, match="never reaches two steps in a row"):
        layer(inputs)[0][::2].sum().backward()
    with pytest.warns(UserWarning, match="a call of one step.*traces="):
        layer(inputs[1:2], layer(inputs[:1])[1])[0].sum().backward()
    assert not layer.mu.any()


def test_off_the_cpu_a_sample_of_calls_is_checked():
    owner, seen = torch.empty(1, device="meta"), []
    with pytest.raises(ZeroDivisionError):
        sampling.check_sampled(owner, lambda: 1 / 0)
    for call in range(2 * sampling.PERIOD):
        sampling.check_sampled(owner, seen.append, call)
    assert seen == [0, sampling.PERIOD]


def test_cola_refuses_a_gradient_through_the_private_state():
    layer, inputs = ck.Recurrent(3, 8, "radlif", rule="cola"), torch.randn(5, 4, 3)
    outputs, state = layer(inputs)
    with pytest.raises(ValueError, match="no gradient by the first v and w; detach the state"):
        layer(inputs, state)
    with pytest.raises(RuntimeError, match="no gradient through the final v and w"):
        (outputs.sum() + state[1].sum()).backward()


def test_each_threads_backward_pass_moves_the_statistics():
    layer, inputs = ck.RNN(3, 16, rho_alpha=0.9999), torch.randn(40, 2, 3)
    alone = copy.deepcopy(layer)

    def train(each):
        torch.autograd.grad(each(inputs)[0].sum(), each.weight_hh_l0)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, [layer] * 16))
    for _ in range(16):
        train(alone)
    assert layer.stats.equal(alone.stats)


@layers
def test_inference_writes_nothing_to_the_layer(make):
    layer = make()
    before, attributes = snapshot(layer), dict(vars(layer))
    with torch.no_grad():
        layer(torch.randn(5, 4, 3))
    assert_unchanged(layer, before)
    assert vars(layer).keys() == attributes.keys() and all(vars(layer)[key] is attributes[key] for key in attributes)


@layers
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_forward_mode_is_refused(make, grad_mode):
    layer, inputs = make(), torch.randn(5, 4, 3)
    with grad_mode(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: layer(x)[0], (inputs,), (inputs,))
    with grad_mode(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(inputs, inputs))


def test_torch_funcs_gradient_and_vmap_are_refused():
    layer, inputs = ck.GRU(3, 8), torch.randn(2, 5, 4, 3)
    for transform, given in (torch.func.grad, inputs[0]), (torch.vmap, inputs):
        with pytest.raises(RuntimeError):
            transform(lambda x: layer(x)[0].sum())(given)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("make", [LAYERS["lstm"], pytest.param(LAYERS["rnn"], marks=pytest.mark.full)])
@pytest.mark.parametrize("how", ["export", "trace"])
def test_a_graph_recorded_without_grad_has_the_layers_derivative(make, how):
    layer, inputs = make().eval(), torch.randn(5, 4, 3, requires_grad=True)
    with torch.no_grad():
        example = torch.randn(5, 4, 3)
        graph = torch.export.export(layer, (example,)).module() if how == "export" else torch.jit.trace(layer, example)
    actual, expected = (
        torch.autograd.grad(each(inputs)[0].square().sum(), [inputs, each.weight_hh_l0]) for each in (graph, layer)
    )
    torch.testing.assert_close(actual, expected)
    with torch.no_grad(), pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: graph(x)[0], (example,), (example,))


def test_a_lower_mu_max_takes_effect_at_once_and_on_what_is_loaded(backend):
    layer, other = make_rnn(backend, 3, 8).eval(), make_rnn(backend, 3, 8, mu_max=0.2).eval()
    layer.mu.fill_(0.9)
    other.load_state_dict(layer.state_dict())
    layer.mu_max = 0.2
    assert_unchanged(layer, snapshot(other))
    assert (layer.mu == 0.2).all()
    other.mu.fill_(20)
    assert_close(*(both_passes(each, 3, 2)["inputs.grad"] for each in (other, layer)), 1e-6)


def test_a_new_nonlinearity_takes_effect():
    layer = ck.RNN(3, 8)
    layer.nonlinearity = "relu"
    assert copy.deepcopy(layer)(torch.randn(5, 4, 3))[0].min() == 0


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        ("rnn", "nonlinearity", "gelu"),
        ("rnn", "bidirectional", True),
        ("rnn", "lr", 0.1),
        ("rnn", "backend", "cuda"),
        ("lstm", "proj_size", 4),
        ("lstm", "mu_max", 0.5),
        ("lstm", "rule", "eprop"),
        ("lif", "threshold", 0.3),
        ("lif", "lam", 0.5),
        ("lif", "cell", "rlif"),
        ("lif", "num_layers", 2),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(layer, name, value):
    with pytest.raises((AttributeError, ValueError), match=name):
        setattr(LAYERS[layer](), name, value)


def test_mu_max_keeps_the_denominator_positive_for_a_steep_cell():
    assert ck.Recurrent(3, 8, "egru").mu_max * ck.cells.EGRU.max_slope < 1
    with pytest.raises(ValueError, match=r"mu_max is 0\.9"):
        ck.Recurrent(3, 8, "egru", mu_max=0.9)


def test_absurd_sizes_are_refused_at_once():
    for kind in ck.RNN, ck.LSTM, ck.Recurrent:
        with pytest.raises(ValueError, match=r"hidden_size = 10000000 would take .* GiB, and the limit is"):
            kind(3, 10**7)
    with pytest.raises(ValueError, match=r"inputs \[1000000, 1000000, 3\] would take .* the limit is"):
        ck.GRU(3, 8)(torch.zeros(()).expand(10**6, 10**6, 3))
    with pytest.raises(ValueError, match=r"traces of 10000000 rows would take .* the limit is"):
        ck.LSTM(100, 100).initial_traces(10**7)
