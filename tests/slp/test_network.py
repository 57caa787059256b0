import copy
import multiprocessing
import os
import pickle
import signal
import threading
import time
import warnings

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_kernels import cpu
from cola_kernels.reference import slp as operators
from cola_kernels.reference import slp_network as reference
from cola_kernels.slp import Network, preset, radii
from tests.support import assert_close, assert_unchanged, snapshot

ENGINES = ["spiking", "rate", "gradient"]


def make_data(count, features=30, classes=4, seed=0):
    """Noisy copies of one pattern per class, with the zeros and ones that images have."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=count)
    patterns = np.random.default_rng(99).uniform(-1, 1.5, (classes, features))
    return np.clip(patterns[labels] + 0.3 * rng.standard_normal((count, features)), 0, 1).astype(np.float32), labels


def make_net(engine, sizes=(30, 37, 4), **options):
    """With biases that make it active from the first batch."""
    net = Network(sizes, engine=engine, **{"seed": 1, "batch_size": 8} | options)
    for bias in net.biases:
        bias.copy_(torch.linspace(0.013, 0.31, len(bias)))
    return net


def reference_pass(net, inputs, labels):
    """The weights, biases and free-phase outputs that one pass should give."""
    o = net.options
    weights, biases = ([p.double().numpy().copy() for p in group] for group in (net.weights, net.biases))
    masks = [np.ones(W.shape) if mask is None else mask.numpy() for W, mask in zip(weights, net.masks, strict=True)]
    outputs = []
    for first in range(0, len(inputs), o.batch_size):
        x, y = inputs[first : first + o.batch_size], np.eye(o.sizes[-1])[labels[first : first + o.batch_size]]
        spikes = reference.input_spikes(x, o.steps, net._stream() + 1 + first + np.arange(len(x)))
        if o.engine == "gradient":
            output, dW, db = reference.gradient_updates(
                weights, biases, spikes, y + o.label_smoothing * (y.mean() - y), o.leak
            )
        elif o.engine == "spiking":
            neuron = reference.Neuron(o.leak, o.synapse, o.conductance, o.refractory, o.reset)
            free, taught = reference.spiking_phases(weights, biases, spikes, y, neuron)
            output, (dW, db) = free[1], reference.plastic_updates(spikes.mean(0), free, taught, o.stdp)
        else:
            free, taught = reference.rate_phases(weights, biases, x, y, o.steps)
            output, (dW, db) = free[0] @ weights[1] + biases[1], reference.plastic_updates(x, free, taught, o.stdp)
        outputs.append(output)
        dW = [update * mask for update, mask in zip(dW, masks, strict=True)]
        for k, (update, lr) in enumerate(zip(dW, o.lr, strict=True)):
            if o.form == "gain" and k in o.layers:
                following = dW[k + 1] if o.engine == "gradient" and k + 1 < len(dW) else None
                update = operators.gain(update, o.strengths, o.sigma, following, o.next_strength)
            elif o.form and k in o.layers:
                update = operators.spread(update, o.strengths, radii(update.shape, o.fraction), masks[k], o.form)
            step = lr / o.batch_size / (reference.NUDGE if o.engine == "rate" else 1)
            weights[k] = (1 - lr * o.weight_decay) * weights[k] + step * update
            biases[k] += step * db[k]
        if o.engine != "gradient":
            weights[1] = reference.project(weights[1])
    return weights, biases, np.concatenate(outputs)


def assert_follows_reference(net, count=29, tolerance=1e-10):
    inputs, labels = make_data(count, net.options.sizes[0], net.options.sizes[-1])
    before = [p.double().clone() for p in net.parameters()]
    weights, biases, outputs = reference_pass(net, inputs, labels)
    scores = net.learn(inputs, labels)
    if net.options.engine == "spiking":
        scores = (scores.double() * net.options.steps).round() / net.options.steps
    assert_close(scores, outputs, tolerance, "scores")
    for (name, actual), start, expected in zip(net.named_parameters(), before, weights + biases, strict=True):
        assert_close(actual - start, torch.tensor(expected) - start, tolerance, name)
    assert not torch.equal(net.weights[-1].double(), before[len(weights) - 1])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_engine_follows_the_reference(instruction_set, engine, dtype):
    net = make_net(engine, (50, 300, 4) if dtype == torch.float64 else (30, 150, 4), dtype=dtype)
    assert_follows_reference(net, 19, 1e-10 if dtype == torch.float64 else 1e-4)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "options",
    [
        {"form": None},
        {"form": None, "weight_decay": 0.1, "density": 0.5},
        {"form": "gain", "strengths": (0.5, 0.4, 0.3, 0.2)},
        {"form": "gain", "sigma": "sum", "density": (0.6, 1), "weight_decay": 0.1},
        {"form": "copy", "strengths": preset("all", 0.02), "layers": [1]},
        {"form": "share", "strengths": preset("pre", 0.3), "fraction": 2},
        {"form": "share", "density": 0.5, "weight_decay": 0.1, "steps": 7},
    ],
    ids=str,
)
def test_each_form_of_slp_follows_the_reference(engine, options):
    assert_follows_reference(make_net(engine, dtype=torch.float64, **options))


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("rate", {"stdp": "pre"}),
        ("rate", {"stdp": "symmetric"}),
        ("spiking", {"stdp": "pre"}),
        ("spiking", {"stdp": "symmetric", "weight_decay": 0.1}),
        ("spiking", {"synapse": 0.6}),
        ("spiking", {"conductance": 1.5}),
        ("spiking", {"refractory": 2}),
        ("spiking", {"reset": "zero", "leak": 0.9, "synapse": 0.3, "conductance": 0.5, "refractory": 1}),
        ("gradient", {"sizes": (30, 37, 21, 4), "form": "gain", "leak": 0.9}),
        ("gradient", {"sizes": (30, 37, 21, 18, 4), "lr": (0.5, 0.4, 0.3, 0.2)}),
    ],
    ids=str,
)
def test_each_option_follows_the_reference(engine, options):
    assert_follows_reference(make_net(engine, dtype=torch.float64, **options))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sizes", [(1, 8, 2), (30, 1, 3), (9, 17, 40), (70, 100, 17), (5, 129, 2)], ids=str)
def test_odd_sizes_follow_the_reference(engine, sizes):
    net = make_net(engine, sizes, dtype=torch.float64, batch_size=1, lr=0.02)
    net.biases[0].add_(0.3)
    assert_follows_reference(net, 5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("form", "fraction"), [("share", 0.2), ("share", 0.8), ("gain", 0)])
def test_the_number_of_threads_does_not_change_a_bit(instruction_set, engine, form, fraction):
    inputs, labels = make_data(26, 150)
    results = []
    for threads in (1, 3):
        with cpu.forced(instruction_set, threads):
            net = make_net(engine, (150, 100, 4), form=form, density=0.8, fraction=fraction)
            results.append([net.learn(inputs, labels), net(inputs), *net.parameters()])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_input_spikes_are_independent_draws_at_the_inputs_rate():
    rates = np.tile(np.float32([0, 0.1, 0.5, 0.5, 0.9, 1]), (2000, 1))
    spikes = reference.input_spikes(rates, 20, np.arange(2000))
    np.testing.assert_allclose(spikes.mean((0, 1)), rates[0], atol=0.008)
    even = spikes[..., 2:4] - 0.5
    for axis in range(3):
        assert abs((even * np.roll(even, 1, axis)).mean()) < 0.005


@pytest.mark.parametrize("engine", ENGINES)
def test_it_learns_and_keeps_its_structure(engine):
    net, accuracies = Network((30, 60, 4), engine=engine, density=0.7), []
    net.fit(*make_data(1000), epochs=3, after_epoch=lambda *report: accuracies.append(report))
    inputs, labels = make_data(200, seed=1)
    assert (net(inputs).argmax(1).numpy() == labels).mean() > 0.97
    assert [epoch for epoch, _ in accuracies] == [1, 2, 3] and accuracies[-1][1].mean() > 0.95 and net.seen == 3000
    for weight, mask in zip(net.weights, net.masks, strict=True):
        assert not weight[~mask].any()
    if engine != "gradient":
        assert net.weights[1][::2].min() >= 0 >= net.weights[1][1::2].max()


@pytest.mark.parametrize("engine", ENGINES)
def test_prediction_changes_nothing_and_ignores_the_other_samples(engine):
    net, (inputs, _) = make_net(engine), make_data(230)
    before, scores = snapshot(net), net(inputs)
    torch.testing.assert_close(net(inputs[::-1]).flip(0), scores)
    torch.testing.assert_close(net(inputs[5:6]), scores[5:6])
    assert not torch.equal(net(inputs, steps=3), scores)
    assert_unchanged(net, before)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_default_rates_also_learn_from_many_bright_inputs(engine):
    inputs, labels = make_data(2200, 800)
    inputs = 0.6 + 0.4 * inputs
    net = Network((800, 100, 4), engine=engine).fit(inputs[200:], labels[200:])
    assert (net(inputs[:200]).argmax(1).numpy() == labels[:200]).mean() > 0.95 and net.lr_factor < 0.2
    assert Network((800, 9, 4), engine=engine, lr=0.1).fit(inputs[:9], labels[:9]).lr_factor == 1


def test_rates_are_the_spike_counts_of_the_free_phase():
    net, (inputs, _) = make_net("spiking", dtype=torch.float64), make_data(6)
    weights, biases = ([p.numpy() for p in group] for group in (net.weights, net.biases))
    spikes = reference.input_spikes(inputs, 20, np.full(6, net._stream()))
    free, _ = reference.spiking_phases(weights, biases, spikes, np.zeros((6, 4)), reference.Neuron())
    torch.testing.assert_close(net.rates(inputs), [torch.tensor(rates) for rates in free])
    assert [rates.shape for rates in make_net("gradient", (30, 9, 8, 4)).rates(inputs)] == [(6, 9), (6, 8)]


@pytest.mark.parametrize("engine", ENGINES)
def test_learning_goes_on_unchanged_after_a_save_a_pickle_or_a_copy(engine, tmp_path):
    inputs, labels = make_data(40)
    whole, net = (make_net(engine, density=0.8, form="gain", lr=np.float32(0.1)) for _ in range(2))
    whole.learn(inputs, labels)
    net.learn(inputs[:16], labels[:16])
    ck.save(net, tmp_path / "net.safetensors")
    for resumed in (ck.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        resumed.learn(inputs[16:], labels[16:])
        assert resumed.options == whole.options
        assert_unchanged(resumed, snapshot(whole))


def test_a_file_cut_short_is_named(tmp_path):
    path = tmp_path / "net.safetensors"
    ck.save(make_net("spiking"), path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"net\.safetensors.*cut short"):
        ck.load(path)


@pytest.mark.parametrize("engine", ENGINES)
def test_any_layout_or_type_of_input_gives_the_same_result(engine):
    inputs, labels = make_data(20)
    inputs = inputs.round()
    inputs.flags.writeable = False
    expected = make_net(engine).learn(inputs, labels)
    tensor = torch.tensor(inputs)
    for same in (np.asfortranarray(inputs), inputs.repeat(2, 1)[:, ::2], inputs > 0, inputs.astype(int), tensor.half()):
        with torch.autocast("cpu"), torch.inference_mode():
            actual = make_net(engine).learn(same, torch.tensor(labels, dtype=torch.uint8))
        assert torch.equal(actual, expected)
    assert torch.equal(make_net(engine).learn(inputs[::-1], labels[::-1], order=np.arange(20)[::-1]), expected)


@pytest.mark.parametrize("engine", ENGINES)
def test_no_samples_or_no_learning_rate_changes_no_weight(engine):
    net, (inputs, labels) = make_net(engine), make_data(16)
    before = snapshot(net)
    assert net.learn(inputs[:0], labels[:0]).shape == net.fit(inputs[:0], [])(inputs[:0]).shape == (0, 4)
    assert_unchanged(net, before)
    net.learn(inputs, labels, lr_scale=[0, 0])
    assert_unchanged(net, before | {"seen": torch.tensor(16)})


@pytest.mark.parametrize("engine", ENGINES)
def test_a_huge_learning_rate_leaves_finite_weights(engine):
    net = make_net(engine, lr=1e6, form=None, weight_decay=0)
    net.learn(*make_data(200), lr_scale=1e6)
    assert all(p.isfinite().all() for p in net.parameters())


@pytest.mark.parametrize("engine", ENGINES)
def test_autograd_notices_an_update(engine):
    net = make_net(engine)
    loss = (torch.ones(30, requires_grad=True) @ net.weights[0]).sum()
    net.learn(*make_data(8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": np.zeros((8, 29))}, r"expected \[N, 30\]"),
        ({"inputs": np.eye(8, 30, 3) * 255}, r"inputs\[0, 3\] is 255.*1 / 255"),
        ({"inputs": np.where(np.eye(8, 30, -2), np.nan, 0)}, r"inputs\[2, 0\] is nan"),
        ({"labels": [0, 1, 2, 3, 4, 0, 0, 0]}, r"labels\[4\] is 4, expected 0 to 3"),
        ({"labels": np.zeros(8)}, "expected integers"),
        ({"labels": [0]}, "labels has 1 entries, expected 8"),
        ({"order": [0, -1]}, r"order\[1\] is -1"),
        ({"lr_scale": [1, 1]}, r"expected a number or \[1\]"),
        ({"lr_scale": np.nan}, "lr_scale is nan"),
        ({"lr_scale": -1}, "lr_scale is -1"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(change, message):
    net = make_net("spiking")
    before = snapshot(net)
    with pytest.raises(ValueError, match=message):
        net.learn(**dict(zip(("inputs", "labels"), make_data(8), strict=True)) | change)
    assert_unchanged(net, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "lif"}, "engine is 'lif'"),
        ({"sizes": (30, 9, 9, 4)}, "only the gradient engine"),
        ({"sizes": (30, 0, 4)}, "size is 0"),
        ({"strength": 0.1}, "an option is 'strength'"),
        ({"strengths": (-1, 0, 0, 0)}, "none negative"),
        ({"lr": (1, 2, 3)}, "lr has 3 values"),
        ({"steps": 0}, "steps is 0"),
        ({"layers": [2]}, "expected 0 to 1"),
        ({"engine": "rate", "refractory": 1}, "the rate engine has no refractory"),
    ],
)
def test_a_bad_option_says_what_was_expected(options, message):
    with pytest.raises(ValueError, match=message):
        Network(**{"sizes": (30, 9, 4)} | options)


def test_a_replaced_weight_is_updated_where_it_lives_or_refused():
    net, data = make_net("spiking"), make_data(16)
    storage = torch.zeros(2, 30, 37)
    net.weights[0] = torch.nn.Parameter(storage[1], requires_grad=False)
    net.learn(*data)
    assert storage[1].any() and not storage[0].any()
    net.weights[0] = torch.nn.Parameter(torch.zeros(37, 30).T, requires_grad=False)
    with pytest.raises(ValueError, match="expected contiguous"):
        net.learn(*data)


def test_half_precision_leaves_the_weights_in_fp32():
    assert_unchanged(make_net("spiking").half(), snapshot(make_net("spiking")))


@pytest.mark.parametrize("engine", ["spiking", "rate"])
def test_ctrl_c_from_another_thread_stops_after_a_whole_batch(engine):
    """The other thread runs only because the GIL is released."""
    net, (inputs, labels) = make_net(engine, steps=2000), make_data(64)
    order = np.arange(2_000_000) % 64

    def interrupt():
        while net.seen == 0:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt), cpu.forced(threads=2):
        net.learn(inputs, labels, order=order)
    signal.signal(signal.SIGINT, handler)
    assert 0 < net.seen < len(order)
    same = make_net(engine, steps=2000)
    same.learn(inputs, labels, order=order[: net.seen])
    assert_unchanged(net, snapshot(same))


def test_a_forked_child_learns_after_its_parent_used_threads():
    net, data = make_net("spiking"), make_data(16)
    with cpu.forced(threads=2), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        net.learn(*data)
        child = multiprocessing.get_context("fork").Process(target=net.learn, args=data, daemon=True)
        child.start()
    child.join(60)
    assert child.exitcode == 0
