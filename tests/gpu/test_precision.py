"""Long runs at the default precision, where a bias in the products would compound."""

import pytest
import torch
import triton
import triton.language as tl

import cola_kernels as ck
from cola_kernels.gpu.common import tiles
from tests.support import TRITON, assert_close, make_data, oracle_of, relative_error


@pytest.fixture(autouse=True)
def _default_precision(_full_fp32, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


@triton.jit
def multiply(a, b, result, PRECISION: tl.constexpr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(result + at, tiles.product(tl.load(a + at), tl.load(b + at), PRECISION))


@pytest.mark.parametrize(("precision", "bits"), [("tf32", 10), ("fp16", 10), ("bf16", 7)])
def test_operands_are_rounded_to_the_nearest(precision, bits):
    a, result = TRITON.tensor(1 + torch.rand(16, 16)), TRITON.tensor(torch.empty(16, 16))
    a[0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # the NaN that a GPU makes
    multiply[(1,)](a, TRITON.tensor(torch.eye(16)), result, tiles.PRECISIONS.index(precision))
    torch.testing.assert_close(result, (a * 2**bits).round() / 2**bits, rtol=0, atol=0, equal_nan=True)


def errors_of_an_orthogonal_layer(T):
    """Of the last output and of the first state's gradient, against nn.RNN in float64."""
    exact = torch.nn.RNN(1, 32, bias=False, dtype=torch.float64)
    torch.nn.init.orthogonal_(exact.weight_hh_l0)
    layer = ck.RNN(1, 32, bias=False, rule="bptt", backend="triton", device=TRITON.device)
    layer.load_state_dict(exact.state_dict(), strict=False)
    x, h_0, g = torch.randn(T, 16, 1) / 1000, torch.randn(1, 16, 32) / 100, torch.randn(1, 16, 32)
    results = []
    for each in layer, exact:
        like = each.weight_hh_l0
        first = h_0.to(like, copy=True).requires_grad_()
        h_n = each(x.to(like), first)[1]
        h_n.backward(g.to(like))
        results.append((h_n, first.grad))
    return [relative_error(*pair) for pair in zip(*results, strict=True)]


@pytest.mark.parametrize("T", [100, pytest.param(784, marks=pytest.mark.full)])
def test_an_orthogonal_layer_keeps_its_state_and_gradient(T):
    """Cutting both operands short loses about 7e-4 a step."""
    assert max(errors_of_an_orthogonal_layer(T)) < 1e-4 * T


@pytest.mark.skipif(not TRITON.interpreted, reason="replaces a function in Triton's interpreter")
def test_products_that_cut_their_operands_short_are_noticed(monkeypatch):
    monkeypatch.setattr(tiles, "round_to_tf32", lambda x: x)
    assert min(errors_of_an_orthogonal_layer(20)) > 4e-4 * 20


@pytest.mark.full
def test_a_long_run_learns_as_the_reference_does(path):
    net = TRITON.net(8, 20, 4)
    data, oracle = make_data(net, 60 if TRITON.interpreted else 1000, 8), oracle_of(net)
    assert_close(net.learn(**data).outputs, oracle.learn(**data).outputs, 1e-2)
