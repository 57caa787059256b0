import copy
import math

import numpy as np
import pytest
import torch
from torch import nn

import cola_kernels as ck
from tests.support import assert_unchanged, make_data, snapshot


def with_recurrent(weight, **options):
    net = ck.OnlineRNN(1, len(weight), 1, **options)
    net.weights().hh.copy_(weight)
    return net


def by_two_trajectories(rnn, inputs, apart=1e-7):
    """Benettin's method, on the stock module: no Jacobian of ours takes part."""
    h = torch.zeros(rnn.num_layers, inputs.shape[1], rnn.hidden_size, dtype=torch.float64)
    gap, growth = torch.randn_like(h), []
    with torch.no_grad():
        for u in inputs.split(1):
            near = rnn(u, h + apart * gap / gap.norm(dim=(0, 2), keepdim=True))[1]
            h = rnn(u, h)[1]
            gap = near - h
            growth.append((gap.norm(dim=(0, 2)) / apart).log())
    return float(torch.stack(growth).mean())


@pytest.mark.parametrize("gain", [0.5, 1.0, 1.7])
def test_an_orthogonal_net_at_rest_grows_by_its_gain(gain):
    net = with_recurrent(nn.init.orthogonal_(torch.empty(17, 17), gain))
    assert ck.lyapunov_exponent(net, torch.zeros(5, 3, 1)) == pytest.approx(math.log(gain), abs=1e-5)


def test_a_net_at_rest_grows_by_its_spectral_radius_and_not_its_norm():
    weight = torch.tensor([[0.9, 5.0, 0.0], [0.0, 0.3, 5.0], [0.0, 0.0, -0.2]])
    assert ck.lyapunov_exponent(with_recurrent(weight), torch.zeros(28, 2, 1)) == pytest.approx(math.log(0.9), abs=1e-5)


def test_one_driven_unit_has_the_mean_log_slope_across_chunks():
    net, inputs = with_recurrent(torch.tensor([[1.3]]), dtype=torch.float64), torch.randn(140, 130, 1)
    expected = (1.3 * (1 - net.record(inputs).hidden ** 2)).log().mean()
    assert ck.lyapunov_exponent(net, inputs) == pytest.approx(float(expected), abs=1e-6)


@pytest.mark.parametrize(("nonlinearity", "layers", "gain"), [("tanh", 1, 3.0), ("tanh", 2, 0.9), ("relu", 1, 1.0)])
def test_agrees_with_the_parting_of_two_nearby_trajectories(nonlinearity, layers, gain):
    rnn = nn.RNN(3, 32, layers, nonlinearity, dtype=torch.float64)
    nn.init.normal_(rnn.weight_hh_l0, std=gain / math.sqrt(32))
    inputs = torch.randn(400, 4, 3, dtype=torch.float64)
    assert ck.lyapunov_exponent(rnn, inputs) == pytest.approx(by_two_trajectories(rnn, inputs), abs=0.015)


def test_every_form_of_one_net_and_its_inputs_gives_one_exponent():
    net, inputs = ck.OnlineRNN(3, 16, 2, num_layers=2, gain=1.2), torch.randn(140, 4, 3)
    lengths = torch.tensor([140, 0, 7, 133])
    inputs[7:, 2] = torch.nan
    expected = pytest.approx(ck.lyapunov_exponent(net, inputs, lengths=lengths), abs=1e-4)
    assert ck.lyapunov_exponent(net.to_torch()[0], inputs.numpy(), lengths=lengths) == expected
    net.batch_first = True
    for form in (net, net.to_torch()[0]):
        with torch.autocast("cpu"):
            assert ck.lyapunov_exponent(form, inputs.transpose(0, 1), lengths=lengths) == expected


def test_takes_packed_and_unbatched_inputs_like_the_stock_module():
    rnn, inputs = nn.RNN(2, 8), torch.randn(9, 2, 2)
    packed = nn.utils.rnn.pack_padded_sequence(inputs, [9, 4])
    assert ck.lyapunov_exponent(rnn, packed) == ck.lyapunov_exponent(rnn, inputs, lengths=[9, 4])
    assert ck.lyapunov_exponent(rnn, inputs[:, 0]) == ck.lyapunov_exponent(rnn, inputs[:, :1])


def test_the_reverse_direction_of_an_upper_layer_reads_each_row_from_its_own_end():
    rnn, inputs, lengths = nn.RNN(2, 1, 2, bidirectional=True), torch.randn(12, 2, 2), [12, 5]
    with torch.no_grad():
        for name, weight in rnn.named_parameters():
            if "weight_hh" in name:
                weight.fill_(0.9 if name.endswith("l1_reverse") else 0.05)
        h = rnn(nn.utils.rnn.pack_padded_sequence(inputs, lengths))[0].data[:, 1]
    expected = float((0.9 * (1 - h**2)).log().mean())
    assert ck.lyapunov_exponent(rnn, inputs, lengths=lengths) == pytest.approx(expected, abs=1e-5)


def test_tokens_equal_one_hot_inputs():
    net, ids = ck.OnlineRNN(5, 8, 2, tokens=True), torch.randint(5, (20, 3))
    expected = ck.lyapunov_exponent(net.to_torch()[0], nn.functional.one_hot(ids, 5))
    assert ck.lyapunov_exponent(net, ids) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("cell", ["rlif", "radlif"])
def test_a_silent_spiking_unit_decays_by_its_leaks(cell):
    net = ck.OnlineRNN(1, 1, 1, cell=cell)
    lam, beta, a, _ = net.neurons.flatten().tolist()
    step = np.array([[lam - (1 - lam) * a, -(1 - lam) * beta], [a, beta]])
    expected = math.log(np.abs(np.linalg.eigvals(step)).max())
    assert ck.lyapunov_exponent(net, torch.zeros(1000, 1, 1)) == pytest.approx(expected, abs=2e-3)


def test_saturated_units_give_a_finite_exponent():
    assert -40 < ck.lyapunov_exponent(ck.OnlineRNN(2, 4, 1), torch.full((5, 1, 2), 1e4)) < -10


@pytest.mark.parametrize(
    ("make", "target"),
    [
        (lambda: ck.OnlineRNN(3, 64, 2), -0.05),
        (lambda: ck.OnlineRNN(3, 32, 2, num_layers=2, gain=5), -0.7),
        (lambda: ck.RNN(3, 32, bidirectional=True), 0.0),
        (lambda: nn.RNN(3, 32, nonlinearity="relu"), -0.05),
    ],
)
def test_the_search_reaches_its_target_by_rescaling_w_hh_alone(make, target):
    net, inputs = make(), torch.randn(40, 64, 3)
    expected = copy.deepcopy(net)
    gain = ck.init_critical_(net, inputs, target)
    assert ck.lyapunov_exponent(net, inputs) == pytest.approx(target, abs=5e-3)

    if isinstance(net, ck.OnlineRNN):
        recurrent = [expected.weights(layer).hh for layer in range(net.num_layers)]
        assert net.gain == gain
    else:
        recurrent = [weight.data for name, weight in expected.named_parameters() if "weight_hh" in name]
    before = torch.stack(recurrent).square().mean().sqrt() * math.sqrt(net.hidden_size)
    for weight in recurrent:
        weight *= gain / before
    torch.testing.assert_close(snapshot(net), snapshot(expected))


def test_the_critical_gain_of_an_orthogonal_net_at_rest_is_known():
    net = with_recurrent(nn.init.orthogonal_(torch.empty(8, 8), 3))
    assert ck.init_critical_(net, torch.zeros(10, 1, 1)) == pytest.approx(math.exp(-0.05), rel=2e-3)


def test_a_target_below_the_leak_is_refused_and_nothing_changes():
    net = ck.OnlineRNN(8, 16, 2, cell="rlif")
    before = snapshot(net)
    with pytest.raises(ValueError, match="raise the target"):
        ck.init_critical_(net, make_data(net, 20, 2)["inputs"], -1)
    assert_unchanged(net, before)


@pytest.mark.parametrize("tool", [ck.lyapunov_exponent, ck.init_critical_])
@pytest.mark.parametrize("make", [lambda: ck.OnlineRNN(2, 4, 1), lambda: nn.RNN(2, 4)])
def test_bad_input_is_named(tool, make):
    net, inputs = make(), torch.zeros(200, 300, 2)
    inputs[150, 299, 1] = torch.nan
    with pytest.raises(ValueError, match=r"inputs\[150, 299, 1\] is nan"):
        tool(net, inputs)
    with pytest.raises(ValueError, match="no steps"):
        tool(net, inputs[:0])
    with pytest.raises(ValueError, match="1 features, expected 2"):
        tool(net, inputs[..., :1])
    with pytest.raises(TypeError, match="LSTM"):
        tool(nn.LSTM(2, 4), inputs)


def test_the_tools_leave_the_random_generator_alone():
    net, inputs = ck.OnlineRNN(2, 8, 1), torch.randn(5, 2, 2)
    before = torch.get_rng_state()
    ck.init_critical_(net, inputs)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("make", [lambda: ck.OnlineRNN(2, 4, 1), lambda: nn.RNN(2, 4)])
def test_no_tensor_grows_with_the_inputs(make):
    def largest_tensor(T, B):
        net, inputs, sizes = make(), torch.zeros(1, 1, 2).expand(T, B, 2), []

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                result = function(*args, **kwargs or {})
                if isinstance(result, torch.Tensor):
                    sizes.append(result.untyped_storage().nbytes())
                return result

        with Watch():
            ck.lyapunov_exponent(net, inputs)
        return max(sizes)

    assert largest_tensor(300, 300) == largest_tensor(128, 128)
