"""The C++ kernel and the two loops in Python equal the reference."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from cola_kernels import cpu
from cola_kernels.ops import on_device
from cola_kernels.ops.conv import torch_cell
from cola_kernels.ops.conv.loop import Loop
from cola_kernels.spec.design import NORMS
from tests.conv.support import data_for, every_kind, make
from tests.support import TOLERANCE, TRITON, assert_close, assert_unchanged, snapshot


def learn(net, data, state):
    """All results, and the gradient by the inputs."""
    inputs = torch.tensor(data["inputs"], dtype=net.norms.dtype, device=net.norms.device, requires_grad=True)
    result = net.learn(**data | {"inputs": inputs}, state=state)
    result.loss.backward()
    return result._asdict() | {"gradient": inputs.grad}


def assert_matches_reference(net, data, state=None):
    oracle, before, tolerance = copy.deepcopy(net).to("cpu", torch.float64), snapshot(net), TOLERANCE[net.norms.dtype]
    oracle.backend = "reference"
    if len(oracle.encoder) % 2:
        del oracle.encoder[-1]
    actual, expected = learn(net, data, state), learn(oracle, data, None if state is None else state.cpu())
    for name in actual:
        assert_close(actual[name], expected[name], tolerance, name)
    after, resolution = snapshot(net), torch.finfo(net.norms.dtype).eps
    learnt = snapshot(oracle)
    for name, value in learnt.items():
        weight = learnt.get(name.removesuffix("_lead"), learnt["encoder.0.weight" if net.encoder else "weight"])
        allowed = tolerance * (value - before[name]).norm() + 8 * resolution * weight.norm()
        assert (after[name] - value).norm() <= allowed, name
    return actual["state"]


@every_kind
@pytest.mark.parametrize(
    ("options", "data_options"),
    [
        ({}, {"per_sequence": True}),
        ({"loss": "mse", "readout_decay": 0.6}, {"gaps": True, "lengths": True, "resets": True, "weights": True}),
        ({"weight_decay": 0.1}, {"gaps": True, "lengths": True, "lr": True}),
        ({"update": "sgd", "loss": "mse", "lr": 0.1}, {"per_sequence": True, "lengths": True, "weights": True}),
        ({"loss": "bce", "readout_lr_ratio": 0}, {"gaps": True}),
        ({"loss": "gaussian", "encoder_lr_ratio": 0}, {"gaps": True}),
    ],
    ids=["labels", "every-mask", "schedule", "sgd", "bce", "gaussian"],
)
def test_three_calls_equal_the_reference(engine, kind, options, data_options):
    net, state = make(engine, dtype=torch.float64, **options), None
    net.norms[NORMS.index("age")] = 100  # so that the average lags, and skips some updates
    for seed in range(3):
        with cpu.forced(threads=seed + 1):
            state = assert_matches_reference(net, data_for(kind, net, seed=seed, **data_options), state)
    assert net.mu.any()
    assert net.update == "sgd" or net.weight_lead.any()


@pytest.mark.parametrize("instruction_set", cpu.instruction_sets())
@settings(max_examples=40)
@given(
    kind=st.sampled_from(["frames", "stills"]),
    C=st.sampled_from([1, 2, 7]),
    H=st.sampled_from([1, 8, 17, 32, 70]),
    encoder=st.sampled_from([(), (6,), (19,), (8, 16), (3, 1, 33)]),
    image=st.tuples(st.integers(1, 24), st.sampled_from([1, 5, 16, 19, 32])),
    B=st.integers(1, 7),
    threads=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64]),
)
def test_every_size_equals_the_reference(instruction_set, kind, C, H, encoder, image, B, threads, dtype):
    """In float32, all but the smallest maps take Winograd's method."""
    assume(dtype == torch.float64 or B > 2)  # mu is ill-conditioned when it is fitted to a row or two
    torch.manual_seed(0)
    net = make("cpp", C, H, encoder=encoder, dtype=dtype, loss="mse", update="sgd", lr=0.05)
    net.steps = 2
    with cpu.forced(instruction_set, threads):
        assert_matches_reference(net, data_for(kind, net, 2, B, image))


@every_kind
def test_each_fp32_step_equals_the_reference_from_the_same_state(engine, kind):
    net, state = make(engine, H=17, encoder=(8,)), None
    net.steps = 1
    for seed in range(5):
        state = assert_matches_reference(net, data_for(kind, net, T=1, image=(15, 20), seed=seed), state)


def test_a_frozen_layer_passes_the_gradient_on_and_stays(engine):
    net = make(engine, dtype=torch.float64)
    net.encoder[2].requires_grad_(False)
    before = snapshot(net)
    assert_matches_reference(net, data_for("frames", net))
    assert torch.equal(net.encoder[2].weight, before["encoder.2.weight"])


def test_the_built_in_encoder_runs_in_cpp_in_any_memory_format():
    net = make("cpp", dtype=torch.float64).to(memory_format=torch.channels_last)
    with mock.patch.object(Loop, "run", side_effect=AssertionError):
        assert_matches_reference(net, data_for("frames", net))


@every_kind
def test_with_an_own_encoder_the_cell_runs_in_cpp(kind):
    net = make("own", dtype=torch.float64)
    with mock.patch.object(torch_cell.Cell, "forward", side_effect=AssertionError):
        assert_matches_reference(net, data_for(kind, net))


@every_kind
def test_every_engine_infers_alike(engine, kind):
    net = make(engine, dtype=torch.float64)
    oracle, data = copy.deepcopy(net), data_for(kind, net, lengths=True, resets=True)
    oracle.backend, state = "reference", net.learn(**data | {"lr": 0}).state
    del oracle.encoder[4:], data["targets"]
    for lengths in (data["lengths"], [2, 0, 1, 2], [0] * 4):
        arguments = data | {"state": state, "lengths": lengths}
        torch.testing.assert_close(net(**arguments), oracle(**arguments))


@pytest.mark.parametrize("backend", [TRITON], ids=["triton"])
def test_the_loop_in_torch_takes_tritons_teaching_signal(backend):
    pytest.importorskip("triton")
    net = make("cpp", backend="triton", device=backend.device)
    assert_matches_reference(net, data_for("frames", net, T=2, B=2))


class NeverWaits(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold: reading a value, and results whose shape depends on values."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        assert not waits, function
        return function(*arguments, **options or {})


def captured(call, **data):
    """Runs the call as it would run while a graph is captured."""
    data = {name: torch.as_tensor(value) for name, value in data.items()}
    no_lists = mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError)
    with mock.patch.object(on_device, "is_capturing", return_value=True), no_lists, NeverWaits():
        return call(**data)


@every_kind
def test_a_captured_call_never_waits_and_gives_what_an_eager_one_does(kind, torch_loop):
    net = make("torch", dtype=torch.float64)
    twin, data = copy.deepcopy(net), data_for(kind, net, gaps=True, lengths=True, resets=True, weights=True, lr=True)
    result = captured(net.learn, **data)
    result.check()
    torch.testing.assert_close(tuple(result), tuple(twin.learn(**data)))
    torch.testing.assert_close(snapshot(net), snapshot(twin))
    arguments = {name: data[name] for name in ("inputs", "lengths", "resets")}
    torch.testing.assert_close(captured(net, **arguments), twin(**arguments))


@pytest.mark.parametrize(("label", "lr", "error"), [(9, 0.1, ValueError), (0, 1e30, FloatingPointError)])
def test_a_captured_call_undoes_a_fault_and_raises_it_when_asked(label, lr, error, torch_loop):
    net = make("torch", lr=lr)
    data, before = data_for("frames", net), snapshot(net)
    data["targets"][3, 1] = label
    result = captured(net.learn, **data)
    assert_unchanged(net, before)
    with pytest.raises(error):
        result.check()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_graph_replays_learning():
    net = make("cpp", device="cuda")
    x, y = (torch.as_tensor(value, device="cuda") for value in data_for("frames", net).values())
    net.learn(x, y)  # compiles the kernels
    twin, graph = copy.deepcopy(net), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = net.learn(x, y)
    for _ in range(2):
        graph.replay()
        expected = twin.learn(x, y)
    result.check()
    assert_close(result.outputs, expected.outputs, TOLERANCE[torch.float32])
