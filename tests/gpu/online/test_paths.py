"""Each path of the online layer against the reference. The shared suite only meets the ones that the table picks."""

import copy

import pytest
import torch

import cola_kernels as ck
from cola_kernels.cells import LIF, Tanh
from cola_kernels.gpu.common import runtime
from cola_kernels.spec.design import GAIN, NORMS
from tests.support import (
    TRITON,
    assert_close,
    assert_matches_reference,
    assert_same_learning,
    make_data,
    oracle_of,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("watch")

MASKS = {"lengths": True, "resets": True, "gaps": True, "weights": True, "lr": True}
F64 = {"dtype": torch.float64}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({"readout_decay": 0.6, "weight_decay": 0.5, "loss": "gaussian"}, MASKS),
        (F64 | {"cell": LIF(True, target_rate=0.2, rate_penalty=0.3), "tokens": True, "weight_decay": 3.0}, MASKS),
        (F64 | {"cell": "egru", "loss": "bce"}, {"resets": True}),
        full({}, {}),
        full({"tokens": True, "sequence_loss": "last"}, {"per_sequence": True, "lengths": True}),
        full({"update": "sgd", "loss": "mse"}, {"per_sequence": True, "lengths": True, "gaps": True}),
        full({"cell": Tanh(recurrent=False), "readout_lr_ratio": 0}, MASKS),
        full(F64 | {"cell": LIF(recurrent=False, reset="zero")}, {"resets": True}),
    ],
    ids=lambda value: ",".join(value),
)
def test_options_over_two_calls_and_then_inference(path, options, masks):
    net = TRITON.net(11, 20, 4, **options)
    state = assert_matches_reference(net, make_data(net, 3, 5, **masks)).state
    data = make_data(net, 2, 5, seed=1, **masks)
    state = assert_matches_reference(net, data, state).state
    data = {name: data[name] for name in ("inputs", "lengths", "resets") if name in data}
    recordings = net.record(**data, state=state), oracle_of(net).record(**data, state=state.cpu())
    for actual, expected in zip(*recordings, strict=True):
        if expected is not None:
            assert_close(actual, expected, 2e-4)


def test_an_old_net_over_several_windows(path, monkeypatch):
    monkeypatch.setattr(runtime, "window_steps", lambda *_: 2)
    net = TRITON.net(40, 18, 3, tokens=True, weight_decay=3.0)
    net.norms[NORMS.index("age")] = 130  # a snapshot at every third update
    assert_matches_reference(net, make_data(net, 5, 2, resets=True, lr=True))


def test_a_frozen_layer_keeps_every_bit_and_a_trained_one_clips_mu(path):
    nets = [TRITON.net(3, 17, 2, layer_lr_ratios=[ratio], mu_max=0.3) for ratio in (0, 0.5)]
    for net in nets:
        net.weight_l0_lead.normal_(0, 0.1)
        net.stats[0, GAIN.index("mu")] = 0.8
    before, data = snapshot(nets[0]), make_data(nets[0], 2, 2)
    for net in nets:
        assert_matches_reference(net, data)
    changed = {name for name, tensor in snapshot(nets[0]).items() if not tensor.equal(before[name])}
    assert changed == {"readout", "readout_lead", "norms"}


@pytest.mark.parametrize("cell", ["tanh", full("egru")])
def test_one_program_gives_the_gradient_of_the_inputs(force, cell):
    force("single")
    net = TRITON.net(6, 18, 3, cell=cell, **F64)
    data, gradients = make_data(net, 2, 3, weights=True), []
    for each in (oracle_of(net), net):
        inputs = torch.tensor(data["inputs"], device=each.stats.device, dtype=torch.float64, requires_grad=True)
        each.learn(**data | {"inputs": inputs}).loss.backward()
        gradients.append(inputs.grad)
    assert_close(gradients[1], gradients[0], 1e-10)


@pytest.mark.parametrize("shared", [False, full(True)])
def test_an_ensemble_learns_as_its_members_would(path, shared):
    ensemble = ck.Ensemble(TRITON.net(3, 17, 2, lr=lr, mu_max=lr * 10) for lr in (0.02, 0.08))
    oracles, before = [oracle_of(net) for net in ensemble], [snapshot(net) for net in ensemble]
    x, y = torch.randn(2, 3, 4, 3), torch.randint(2, (2, 3, 4))
    given = (x[0], y[0]) if shared else (x, y)
    result = ensemble.learn(*map(TRITON.tensor, given), shared=shared)
    for m, oracle in enumerate(oracles):
        for stacked, alone in zip(result, oracle.learn(x[m * (not shared)], y[m * (not shared)]), strict=True):
            assert_close(stacked[m], alone, 2e-4)
        assert_same_learning(ensemble[m], oracle, before[m], 2e-4)


def test_the_split_path_with_atomics_and_chunks(force):
    force("split", atomic=True, columns=256, chunks=2)
    net = TRITON.net(3, 20, 4)
    assert_matches_reference(net, make_data(net, 5, 3, resets=True))


@pytest.mark.parametrize(
    ("sizes", "B", "options"),
    [
        ((70, 17, 70), 2, {"tokens": True, "weight_decay": 3.0}),
        ((3, 5, 2), 70, {}),
        ((3, [6, 18, 5], 2), 2, F64 | {"cell": ["egru", "lru", "tanh"]}),
        full((140, 140, 70), 3, {"loss": "gaussian", "num_layers": 2}),
    ],
    ids=["many tokens and classes", "many rows", "unlike layers", "wide"],
)
def test_the_tiled_path_over_several_tiles(force, sizes, B, options):
    force("tiled", score_chunk=64)
    net = TRITON.net(*sizes, **options)
    assert_matches_reference(net, make_data(net, 3, B, gaps=True))


def test_inference_takes_any_number_of_rows_in_one_launch():
    net = TRITON.net(3, 9, 2)
    x = make_data(net, 3, 37)["inputs"]
    for actual, expected in zip(net(x), oracle_of(net)(x), strict=True):
        assert_close(actual, expected, 2e-4)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(None, 6e-3), full(torch.float16, 6e-3), full(torch.bfloat16, 3e-2)],
    ids=["tf32", "fp16", "bf16"],
)
def test_narrow_products_stay_close_even_with_tiny_errors(path, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    net = TRITON.net(11, 40, 4)
    oracle, exact, before = oracle_of(net), copy.deepcopy(net), net.weight_l0.cpu().clone()
    data = make_data(net, 3, 8) | {"step_weights": [1e-9] * 3, "lr": 1e7}
    oracle.weight_decay = net.weight_decay = exact.weight_decay = 0
    with torch.autocast(TRITON.device, dtype, enabled=dtype is not None):
        result = net.learn(**data)
    assert result.outputs.dtype == net.weight_l0.dtype == torch.float32
    assert_close(result.outputs, oracle.learn(**data).outputs, tolerance)
    assert_close(net.weight_l0.cpu() - before, oracle.weight_l0 - before, tolerance)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert not exact.learn(**data).outputs.equal(result.outputs)
