"""The criticality tools, beside one epoch of training on data of Row-MNIST's shape."""

from functools import cache, partial

import pytest
import torch

import cola_kernels as ck
from bench.harness import Table
from cola_learn import training

TOOLS = Table("Microseconds per call, on 60,000 sequences of 28 x 28 with H = 128")


@cache
def data():
    return torch.randn(60_000, 28, 28), torch.randint(10, (60_000,))


@pytest.mark.parametrize(
    "case", ["init_critical_", "init_critical_, nn.RNN", "lyapunov_exponent", "diagnose", "one epoch"]
)
def test_tools(measure, case):
    (x, y), net = data(), ck.OnlineRNN(28, 128, 10)
    inputs = x.transpose(0, 1)
    calls = {
        "init_critical_": partial(ck.init_critical_, net, inputs),
        "init_critical_, nn.RNN": partial(ck.init_critical_, torch.nn.RNN(28, 128), inputs),
        "lyapunov_exponent": partial(ck.lyapunov_exponent, net, inputs),
        "diagnose": partial(ck.diagnose, net, inputs, y),
        "one epoch": partial(training.fit, net, training.Sequences.of(x.numpy(), y), training.Plan(1, 64)),
    }
    measure(TOOLS, case, "time", calls[case])
