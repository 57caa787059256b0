"""ConvRNN keeps OnlineRNN's contract, in C++ and in torch."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.profiler import ProfilerActivity, profile

import cola_kernels as ck
from cola_learn.data.mnist import read_mnist
from tests.conv.support import IMAGE, data_for, every_kind, make
from tests.support import assert_close, assert_unchanged, data_folder, refused, snapshot


@pytest.mark.parametrize(("T", "B"), [(0, 3), (4, 0)])
def test_an_empty_call_changes_nothing(engine, T, B):
    net = make(engine)
    state, before = torch.rand_like(net.initial_state(B, IMAGE)), snapshot(net)
    result = net.learn(**data_for("frames", net, T, B), state=state)
    assert (result.outputs.shape, result.loss) == ((T, B, 4), 0)
    assert torch.equal(result.state, state)
    assert_unchanged(net, before)


@every_kind
def test_inference_is_learning_without_targets_and_changes_nothing(engine, kind):
    net = make(engine)
    data, before = data_for(kind, net, lengths=True, resets=True), snapshot(net)
    result = net.learn(**data | {"targets": np.full((7, 4), -100)})
    del data["targets"]
    torch.testing.assert_close(net(**data), (result.outputs, result.state))
    assert_unchanged(net, before)


@every_kind
def test_layout_type_autocast_and_grad_mode_change_no_result(engine, kind):
    net = make(engine)
    data, twin = data_for(kind, net, lengths=True, resets=True, weights=True), copy.deepcopy(net)
    data["inputs"] = data["inputs"] > 0
    expected = net.learn(**data | {"inputs": data["inputs"].astype(np.float32)})
    twin.batch_first = True
    turned = {name: value.swapaxes(0, 1) if value.ndim in (2, 3, 5) else value for name, value in data.items()}
    state = net.initial_state(4, IMAGE)
    with torch.autocast("cpu"), torch.inference_mode():
        result = twin.learn(**turned, state=state)
    torch.testing.assert_close(tuple(result), (expected.outputs.transpose(0, 1), *expected[1:]))
    torch.testing.assert_close(snapshot(twin), snapshot(net))
    assert not state.any()


def test_padding_may_hold_anything(engine):
    net = make(engine, loss="mse")
    twin, data = copy.deepcopy(net), data_for("frames", net) | {"lengths": [7, 2, 0, 5]}
    expected = twin.learn(**data)
    data["inputs"][2:, 1], data["inputs"][:, 2], data["targets"][5:, 3] = np.nan, np.inf, np.inf
    torch.testing.assert_close(tuple(net.learn(**data)), tuple(expected))
    torch.testing.assert_close(snapshot(net), snapshot(twin))


def test_a_sequence_may_be_cut_anywhere_and_the_net_saved_copied_or_converted_in_between(engine, tmp_path):
    def through_a_file(net):
        ck.save(net, tmp_path / "net")
        return ck.load(tmp_path / "net", **({"encoder": make(engine).encoder} if engine != "cpp" else {}))

    net = make(engine, lr=0.03, readout_decay=0.5, gain=0.7, dtype=torch.float64)
    whole, (x, y) = copy.deepcopy(net), data_for("frames", net, T=9, gaps=True).values()
    state, outputs = None, []
    for cut, convert in [(slice(1), through_a_file), (slice(1, 7), lambda n: pickle.loads(pickle.dumps(n)))]:
        result = net.learn(x[cut], y[cut], state)
        net, state, outputs = convert(net), result.state, [*outputs, result.outputs]
    outputs.append(net.learn(x[7:], y[7:], state).outputs)
    assert_close(torch.cat(outputs), whole.learn(x, y).outputs, 1e-12)
    torch.testing.assert_close(snapshot(net), snapshot(whole))
    assert net.config() == whole.config()
    assert net.half().learn(x, y).outputs.dtype == net.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("kind", "name", "position", "value"),
    [
        ("frames", "inputs", (0, 0, 0, 0, 0), -2e12),
        ("frames", "inputs", (6, 1, 2, 8, 3), np.inf),
        ("stills", "inputs", (3, 1, 4, 5), np.nan),
        ("stills", "targets", (4, 2), 4),
        ("frames", "targets", (6, 0), -1),
        ("frames", "step_weights", (3, 3), -1),
        ("frames", "lengths", (1,), 8),
        ("frames", "lengths", (1,), -1),
        ("frames", "lr", (4,), np.inf),
        ("stills", "state", (5, 1, 1, 2, 4), np.nan),
        ("frames", "state", (0, 2, 1, 3, 4), np.inf),
    ],
)
def test_a_bad_value_is_named_by_its_position_even_after_steps_were_taken(engine, kind, name, position, value):
    net = make(engine)
    data = data_for(kind, net, weights=True, lr=True) | {"lengths": np.full(4, 7), "state": net.initial_state(4, IMAGE)}
    data[name][position] = value
    refused(net, ValueError, f"{name}{list(position)} is", data)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("frames", {"state": ck.OnlineRNN(3, 5, 4).initial_state(4)}, "the same cell and sizes"),
        ("stills", {"inputs": np.zeros((4, 9, 6, 3))}, "expected images [B, 3, Y, X] or frames [T, B, 3, Y, X]"),
        ("stills", {"targets": np.zeros(3, int)}, "targets has shape [3], expected [7, 4] or [4]"),
        ("frames", {"state": torch.zeros(6, 3, 2, 2, 5)}, "this call's batch size of 4"),
    ],
)
def test_a_bad_shape_says_what_was_expected(engine, kind, change, message):
    net = make(engine)
    refused(net, ValueError, message, data_for(kind, net) | change)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mu_max": 1}, ValueError, "less than 1"),
        ({"cell": "tanh"}, TypeError, "unexpected argument 'cell'"),
        ({"steps": 10**9}, ValueError, "expected 1 to 100000"),
        ({"encoder": (10**6, 10**6)}, ValueError, "weights would take .* GiB, and the limit is"),
        ({"feature_channels": 2**30}, ValueError, "weights would take .* GiB, and the limit is"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        ck.ConvRNN(2, 30, 4, **options)


@every_kind
@pytest.mark.parametrize("lr", [1e6, 1e45])
def test_divergence_raises_and_leaves_the_weights(engine, kind, lr):
    net = make(engine, loss="mse", update="sgd", lr=lr)
    refused(net, FloatingPointError, "lower lr", data_for(kind, net))


@pytest.mark.parametrize("scale", [0, 1e4, 1e11])
def test_extreme_inputs_give_finite_results(engine, scale):
    net = make(engine)
    net.readout *= 1e4
    data = data_for("frames", net)
    result = net.learn(data["inputs"] * scale, data["targets"])
    assert all(tensor.isfinite().all() for tensor in (*result, *net.state_dict().values()))


def test_a_weight_is_updated_where_it_lives_or_refused(engine):
    net = make(engine)
    data, home = data_for("frames", net), torch.full((6, 4), 0.1)
    net.readout = torch.nn.Parameter(home.T, requires_grad=False)
    saved = (net.weight * torch.ones((), requires_grad=True)).sum()
    net.learn(**data)
    assert (home != 0.1).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()
    prune.identity(net, "weight")
    refused(net, ValueError, "no longer a Parameter", data)


@every_kind
@pytest.mark.parametrize("engine", ["own", "torch"], indirect=True)
def test_a_loop_in_python_takes_no_more_memory_for_a_longer_sequence(kind, engine):
    def peak(T):
        net = make(engine)
        x, y = (torch.as_tensor(value) for value in data_for(kind, net, T).values())
        net.steps = T
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
            net.learn(x, y, return_outputs=False)
        events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
        return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()

    assert 0 < peak(16) <= peak(6)


@pytest.mark.full
def test_compiled_code_may_call_it(engine):
    net = make(engine)
    twin, (x, y) = copy.deepcopy(net), data_for("frames", net).values()
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    loss, outputs = torch.compile(lambda: (net.learn(2 * x, y, lr=0.1).loss, net(x)[0] + 1), backend="eager")()
    torch.testing.assert_close((loss, outputs), (twin.learn(2 * x, y, lr=0.1).loss, twin(x)[0] + 1))


def test_two_threads_on_one_net_lose_no_update(engine):
    net = make(engine)
    twin, data = copy.deepcopy(net), data_for("frames", net)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(net.learn, **data) if i % 2 else pool.submit(net, data["inputs"]) for i in range(12)]
    for _ in range(6):
        twin.learn(**data)
    assert not any(call.exception() for call in calls)
    assert_unchanged(net, snapshot(twin))


FORKS = """
import os, signal, torch, cola_kernels as ck
torch.set_num_threads(2)
nets = ck.ConvRNN(2, 16, 3), ck.ConvRNN(2, 16, 3, encoder=torch.nn.Conv2d(2, 8, 3))
x, y = torch.randn(16, 2, 32, 32), torch.randint(3, (16,))
for net in nets:
    net.learn(x, y)
if not os.fork():
    signal.alarm(60)
    for net in nets:
        net.learn(x, y), net(x)
    os._exit(0)
assert os.wait()[1] == 0

signal.signal(signal.SIGALRM, signal.default_int_handler)
for net in nets:
    before = [tensor.clone() for tensor in net.state_dict().values()]
    net.steps = 100_000
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        net.learn(x, y)
        raise AssertionError("it ran to its end")
    except KeyboardInterrupt:
        assert all(map(torch.equal, before, net.state_dict().values()))
"""


def test_a_forked_child_learns_and_ctrl_c_leaves_the_weights():
    subprocess.run([sys.executable, "-c", FORKS], check=True, timeout=300)


def test_a_derivative_that_it_lacks_raises(engine):
    net = make(engine)
    x, y = (torch.as_tensor(value) for value in data_for("frames", net).values())
    x.requires_grad_()
    for result in (*net(x), net.learn(x, y).outputs):
        with pytest.raises(RuntimeError, match="have no derivative"):
            result.sum().backward()
    with torch.no_grad(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(net, (x,), (x,))
    net.learn(x, y, net(x)[1]).loss.backward()
    assert x.grad.any()


def test_a_setting_takes_effect_or_raises(engine):
    net = make(engine)
    data = data_for("stills", net, per_sequence=True)
    net.learn(**data)
    net.mu_max, net.steps, net.encoder_lr_ratio, net.readout_lr_ratio = 0, 3, 0, 0
    assert not net.mu.any()
    before = snapshot(net)
    parts = net.state_parts(net.learn(**data).state)
    assert torch.equal(parts["delta"], parts["s"]) and len(net(data["inputs"])[0]) == 3
    changed = {name for name, tensor in snapshot(net).items() if not torch.equal(tensor, before[name])}
    assert "weight" in changed and not any(name.startswith(("encoder", "readout")) for name in changed)
    for name in ("hidden_channels", "feature_channels", "gain", "loss", "update"):
        with pytest.raises(AttributeError):
            setattr(net, name, 2)
    for name in ("steps", "encoder_lr_ratio", "backend"):
        with pytest.raises(ValueError, match=name):
            setattr(net, name, -1)


def test_a_masked_target_is_no_target_and_a_masked_pixel_is_refused(engine):
    net = make(engine, loss="mse")
    twin, (x, y) = copy.deepcopy(net), data_for("frames", net, gaps=True).values()
    net.learn(x, np.ma.masked_equal(np.nan_to_num(y, nan=-9999), -9999))
    twin.learn(x, y)
    assert_unchanged(net, snapshot(twin))
    refused(net, ValueError, "is nan", {"inputs": np.ma.masked_greater(x, 2), "targets": y})


@pytest.mark.parametrize("shape", [(10**7, 3, 100, 100), (1, 3, 10**6, 10**6), (10**11, 1, 3, 4, 4)], ids=str)
def test_a_call_of_absurd_size_is_refused(engine, shape):
    with pytest.raises(ValueError, match=r"would take .* GiB, and the limit is"):
        make(engine)(torch.zeros(()).expand(shape))


def test_its_defaults_are_good_with_learning_off():
    images, labels = read_mnist(data_folder("mnist"))[:2]
    x, y, net = (
        torch.tensor(images[:16_000, None] / np.float32(255)),
        torch.tensor(labels[:16_000]),
        ck.ConvRNN(1, 32, 10),
    )
    for batch in zip(x[:15_000].split(32), y[:15_000].split(32), strict=True):
        net.learn(*batch)
    assert (net.predict(x[15_000:]).argmax(1) == y[15_000:]).float().mean() > 0.88


def test_an_own_encoder_that_the_first_release_saved_gives_its_old_outputs_and_goes_on_learning():
    saved = torch.load(Path(__file__).with_name("format-1.pt"), weights_only=False)
    unpickled, loaded = pickle.loads(saved["pickle"]), pickle.loads(saved["pickle"])
    for tensor in loaded.state_dict().values():
        tensor.zero_()
    loaded.load_state_dict(saved["state_dict"])
    for net in (unpickled, loaded):
        torch.testing.assert_close(net(saved["x"], saved["state"])[0], saved["outputs"])
        assert (net.lr, net.steps, net.gain) == (0.125, 3, 0.5)
        # The first updates are not averaged, so they are those of the first release.
        torch.testing.assert_close(net.learn(saved["x"], saved["y"], saved["state"]).outputs, saved["learning"])
        assert b"cola_kernels." not in pickle.dumps(net)
