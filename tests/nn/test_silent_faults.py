"""Things that could go wrong without a sign: lost updates, missing derivatives, ignored settings and masks."""

import copy
import multiprocessing
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import torch

import cola_kernels as ck
from tests.support import assert_unchanged, make_data, refused, snapshot


@pytest.mark.parametrize(("name", "steps"), [("cpp", 200), ("cpp", 3000), ("reference", 20)])
@pytest.mark.parametrize("through_ensemble", [False, True])
def test_calls_from_several_threads_all_count(name, steps, through_ensemble):
    net = ck.OnlineRNN(8, 64, 3, backend=name)
    twin, data = copy.deepcopy(net), make_data(net, steps, 4)
    callers = [net, ck.Ensemble([net, copy.deepcopy(net)]) if through_ensemble else net] * 3
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda caller: (caller.learn(**data), caller(data["inputs"])), callers))
    for _ in callers:
        twin.learn(**data)
    assert net.norms[3] == twin.norms[3] == 6 * steps


def test_a_save_waits_for_another_threads_call(tmp_path):
    net = ck.OnlineRNN(8, 16, 3)
    with ThreadPoolExecutor(1) as pool:
        with ck.cpu.runtime.claim([net.norms], writes=True):
            saving = pool.submit(ck.save, net, tmp_path / "net")
            wait([saving], timeout=0.5)
            net.readout.fill_(1)
        saving.result()
    assert_unchanged(ck.load(tmp_path / "net"), snapshot(net))


def test_a_child_forked_while_another_thread_holds_the_net_can_use_it():
    net = ck.OnlineRNN(8, 16, 3)
    data = make_data(net, 5, 2)
    with ck.cpu.runtime.claim([net.norms], writes=True):
        child = multiprocessing.get_context("fork").Process(target=lambda: net.learn(**data), daemon=True)
        child.start()
    child.join(120)
    assert child.exitcode == 0


def exported(net, x):
    return torch.export.export(net, (x,)).module()


@pytest.mark.parametrize(
    "outputs_of",
    [
        lambda net, x: net(x)[0],
        lambda net, x: net.state_parts(net(x)[1])["h"],
        lambda net, x: net.record(x).hidden,
        lambda net, x: net.predict(x),
        lambda net, x: net.learn(x, [0, 1]).outputs,
        lambda net, x: ck.Ensemble([net])(x)[0],
        lambda net, x: net(x.detach(), net.initial_state(2) + x.sum())[0],
        lambda net, x: exported(net, x.detach())(x)[0],
        pytest.param(
            lambda net, x: torch.compile(net, backend="aot_eager", fullgraph=True)(x)[0], marks=pytest.mark.full
        ),
    ],
    ids=["outputs", "state", "record", "predict", "learn", "ensemble", "first-state", "exported", "compiled"],
)
def test_a_gradient_through_the_outputs_raises(outputs_of):
    outputs = outputs_of(ck.OnlineRNN(4, 8, 3), torch.randn(5, 2, 4, requires_grad=True))
    with pytest.raises(RuntimeError, match="no derivative"):
        outputs.sum().backward()


def test_a_loss_whose_targets_require_grad_raises_in_the_backward_pass():
    z = torch.randn(6, 2, 4, requires_grad=True)
    net = ck.OnlineRNN(4, 8, 4, loss="mse")
    net.learn(z[:-1], z[1:].detach()).loss.backward()
    with pytest.raises(RuntimeError, match="detach"):
        net.learn(z[:-1], z[1:]).loss.backward()


def test_a_carried_state_keeps_no_graph_and_does_not_stop_an_encoders_gradient():
    net, x = ck.OnlineRNN(4, 8, 3), torch.randn(5, 2, 4, requires_grad=True)
    first = net(x)[1]
    state = net(x, first)[1]
    assert first.grad_fn not in [node for node, _ in state.grad_fn.next_functions]
    net.learn(x, [0, 1], state).loss.backward()
    assert x.grad.any()


def test_a_forward_mode_derivative_raises():
    net, x = ck.OnlineRNN(4, 8, 3), torch.randn(5, 2, 4)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: net(x)[0], (x,), (x,))


def test_a_lowered_mu_max_holds_from_the_next_step_on(backend):
    net = backend.net(4, 8, 3)
    data = make_data(net, 6, 3)
    net.learn(**data)
    assert net.mu.any()
    net.mu_max = 0
    assert not net.mu.any()
    twin = copy.deepcopy(net)
    twin.stats[:, 5] = 0
    torch.testing.assert_close(net.learn(**data), twin.learn(**data), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["threshold", "tau", "surrogate", "lam", "gain", "cell", "rule", "window", "loss"])
def test_what_is_fixed_cannot_be_assigned(name):
    with pytest.raises(AttributeError):
        setattr(ck.OnlineRNN(4, 8, 3, cell="rlif"), name, 0.3)


def test_egrus_threshold_can_be_assigned():
    net, x = ck.EGRU(4, 8, 3), torch.randn(9, 2, 4)
    assert net.record(x).hidden.any()
    net.threshold = 1.0
    assert not net.record(x).hidden.any()


def test_a_members_changed_layout_is_refused():
    ensemble = ck.Ensemble(ck.OnlineRNN(4, 8, 3) for _ in range(2))
    ensemble[1].batch_first = True
    with pytest.raises(ValueError, match="member 1 has batch_first=True"):
        ensemble(torch.randn(2, 2, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell": "lstm", "mu_max": 0.5}, "setting of COLA"),
        ({"cell": "gru", "rule": "cola"}, "no teaching signal"),
        ({"window": 4}, "every step"),
        ({"update": "adam"}, "expected 'normalized' or 'sgd'"),
        ({"rule": "bptt", "update": "normalized"}, "expected 'adam' or 'sgd'"),
        ({"cell": ck.cells.LIF(learn_constants=True)}, "learns no constants"),
        ({"cell": "lru", "layer_lr_ratios": [1]}, "expected 0"),
        ({"cell": ["tanh", "rlif"], "num_layers": 3}, "numbers of layers differ"),
        ({"layer_lr_ratios": [1, 1]}, "one per layer"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ck.OnlineRNN(4, 8, 3, **options)


@pytest.mark.parametrize(
    ("cell", "row", "value", "name"),
    [("radlif", 0, 20, "lam"), ("radlif", 2, -1, "a"), ("rlif", 3, 0.5, "b"), ("egru", 0, np.nan, "threshold")],
)
def test_a_constant_out_of_range_is_named(backend, cell, row, value, name):
    net = backend.net(4, 20, 3, cell=cell)
    data = make_data(net, 2, 2)
    net.neurons[0, row, 17] = value
    for call in (lambda: net.learn(**data), lambda: net(data["inputs"])):
        with pytest.raises(ValueError, match=rf"neurons\[0, {row}, 17\], the constant {name},"):
            call()


@pytest.mark.parametrize("calls", [1, 300])
def test_cola_without_two_scored_steps_in_a_row_says_what_it_computes(calls):
    net = ck.OnlineRNN(4, 8, 3)
    x, y = make_data(net, 300 // calls, 2).values()
    y[1::2] = -100
    with pytest.warns(UserWarning, match="one-step BPTT"):
        for _ in range(calls):
            net.learn(x, y)


@pytest.mark.parametrize(("loss", "missing"), [("mse", np.nan), ("cross_entropy", -100)])
def test_a_masked_target_is_no_target(loss, missing):
    net = ck.OnlineRNN(4, 8, 3, loss=loss)
    twin, (x, y) = copy.deepcopy(net), make_data(net, 6, 2).values()
    y[2] = -9999
    masked = np.ma.masked_equal(y, -9999)
    net.learn(x, masked)
    net.learn(x, list(masked))
    for _ in range(2):
        twin.learn(x, masked.filled(missing))
    assert_unchanged(net, snapshot(twin))


def test_a_masked_input_is_refused_unless_it_is_padding():
    net = ck.OnlineRNN(4, 8, 3)
    x, y = make_data(net, 6, 2).values()
    x[5, 1] = -9999
    data = {"inputs": np.ma.masked_equal(x, -9999), "targets": y}
    refused(net, ValueError, "inputs[5, 1, 0] is nan", data)
    assert net.learn(**data, lengths=[6, 5]).loss > 0


def test_a_target_outside_0_to_1_is_refused_by_bce(backend):
    net = backend.net(4, 8, 3, loss="bce")
    data = make_data(net, 3, 2)
    data["targets"][1, 0, 2] = 2
    refused(net, ValueError, "targets[1, 0, 2] is 2.0, expected a value from 0 to 1", data)


def test_absurd_sizes_are_refused_with_the_limit():
    with pytest.raises(ValueError, match=r"the net would take .* GiB, and the limit is"):
        ck.OnlineRNN(8, 2**15, 3, num_layers=255)
    endless = torch.zeros(()).expand(2**30, 2**12, 8)
    with pytest.raises(ValueError, match="the results would take"):
        ck.OnlineRNN(8, 8, 3)(endless)
    with pytest.raises(ValueError, match="the traces and results would take"):
        ck.OnlineRNN(8, 1024, 3, cell="lstm", rule="eprop").learn(
            endless[:1].expand(32, -1, -1).reshape(1, -1, 8), [0] * 2**17
        )
