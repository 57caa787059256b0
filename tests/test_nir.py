"""ck.to_nir, through a file and snnTorch's importer."""

import pytest
import torch
from torch import nn

import cola_kernels as ck
from cola_kernels.cells import LIF
from tests.support import assert_close

nir = pytest.importorskip("nir")
snntorch = pytest.importorskip("snntorch")
import_nir = pytest.importorskip("snntorch.import_nir")

ZERO = LIF(reset="zero")


def run_in_snntorch(graph, inputs, path):
    """The outputs, and each spiking layer's spikes."""
    nir.write(path, graph)
    module, state, outputs = import_nir.import_from_nir(nir.read(path)), None, []
    layers = {name: each for name, each in module.named_modules() if isinstance(each, snntorch.Leaky)}
    spikes = {name: [] for name in layers}
    for name, layer in layers.items():
        layer.register_forward_hook(lambda _, __, fired, name=name: spikes[name].append(fired))
    with torch.no_grad():
        for u in inputs:
            output, state = module(u.float(), state)
            outputs.append(output)
    return torch.stack(outputs), [torch.stack(steps) for steps in spikes.values()]


def assert_same_spikes(actual, expected):
    assert expected.mean() > 0.01, "with so few spikes, silence would pass"
    assert (actual == expected).float().mean() >= 0.999


@pytest.mark.parametrize(
    "options",
    [
        {"cell": ZERO},
        {"cell": [LIF(threshold=0.6, reset="zero", recurrent=False), ZERO], "rule": "eprop", "readout_decay": 0},
    ],
    ids=["default readout", "stack"],
)
def test_a_trained_online_net_gives_the_same_spikes_and_outputs(options, tmp_path):
    net, inputs = ck.OnlineRNN(30, 40, 5, **options), torch.rand(60, 8, 30) < 0.2
    net.learn(inputs, torch.randint(5, (8,)))
    recording = net.record(inputs)
    outputs, spikes = run_in_snntorch(ck.to_nir(net), inputs, tmp_path / "net.nir")
    for actual, expected in zip(spikes, recording.hidden, strict=True):
        assert_same_spikes(actual, expected)
    assert_close(outputs, recording.outputs, 1e-4)


def test_a_list_of_layers_gives_the_same_spikes_and_outputs(tmp_path):
    first, second = (
        ck.Recurrent(30, 40, ZERO, num_layers=2, bias=False),
        ck.Recurrent(40, 20, LIF(False, 0.3, reset="zero")),
    )
    head, inputs = nn.Linear(20, 3), torch.rand(60, 8, 30) < 0.2
    outputs, spikes = run_in_snntorch(ck.to_nir([first, nn.Dropout(), second, head]), inputs, tmp_path / "net.nir")
    expected = second(first(inputs)[0])[0]
    assert_same_spikes(spikes[-1], expected)
    assert_close(outputs, head(expected), 1e-4)


def test_time_constants_follow_dt_and_the_readout_can_be_an_integrator():
    net = ck.OnlineRNN(3, 4, 2, cell=LIF(reset="zero", recurrent=False), readout_decay=0.75)
    nodes = {type(node): node for node in ck.to_nir(net, dt=0.002, integrator=True).nodes.values()}
    assert_close(1 - 0.002 / nodes[nir.LIF].tau, net.neurons[0, 0], 1e-6)
    assert_close(nodes[nir.LI].tau, [0.008, 0.008], 1e-6)
    assert_close(nodes[nir.LI].r * 0.002 / nodes[nir.LI].tau, [1, 1], 1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ck.OnlineRNN(3, 4, 2, cell="rlif"), r'reset by subtraction.*reset="zero"'),
        (lambda: ck.OnlineRNN(3, 4, 2, cell=[ZERO, "radlif"]), r"layer 1 has adaptation.*adaptive=False"),
        (lambda: ck.Recurrent(3, 4, "gru"), r"the cell GRU.*ck\.cells\.LIF"),
        (lambda: ck.Recurrent(3, 4, ZERO, bidirectional=True), "bidirectional=False"),
        (lambda: ck.LSTM(3, 4), "cannot export a LSTM"),
    ],
)
def test_what_nir_cannot_express_is_refused_with_the_options_that_export(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ck.to_nir(make())
