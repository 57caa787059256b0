import copy

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_learn.training import Plan, Sequences, Stream, fit, train
from cola_learn.training.packing import Packing
from cola_learn.training.sequences import shuffled
from tests.support import assert_close


def make_net(*sizes, **options):
    return ck.OnlineRNN(*sizes, dtype=torch.float64, backend="reference", **options)


def labelled(lengths, features=3):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((length, features)) for length in lengths], rng.integers(4, size=len(lengths))


def assert_same_weights(net, other):
    for name, tensor in net.state_dict().items():
        assert_close(tensor, other.state_dict()[name], 1e-9, name)


@pytest.mark.parametrize("options", [{}, {"loss": "mse"}, {"cell": "rlif"}, {"sequence_loss": "last", "mu_max": 0}])
def test_a_packed_call_equals_one_call_for_each_batch(options):
    x, y = labelled([45] * 6)
    x, y = np.stack(x), np.eye(4)[y] if "loss" in options else y
    net = make_net(3, 8, 4, **options)
    plain = copy.deepcopy(net)
    fit(net, Sequences.of(x, y), Plan(1, 2, final_lr=1))
    for batch in next(shuffled(6, 6, 6, seed=0)).reshape(2, 3).T:
        plain.learn(x[batch].swapaxes(0, 1), y[batch])
    assert_same_weights(net, plain)


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_packing_keeps_every_ragged_sequence_whole_with_its_label_and_weights(rows):
    x, y = labelled([1, 7, 60, 2, 2, 9, 1, 13])
    data = Sequences.of(x, y)
    packing = Packing(data.lengths, rows)
    call = data.packed(packing, make_net(3, 8, 4), 0, packing.steps)
    live = np.arange(len(call["inputs"])) < (np.array([95]) if rows == 1 else call["lengths"])[:, None]
    inputs, targets, weights, resets = (
        np.asarray(call[name]).swapaxes(0, 1)[live] for name in ("inputs", "targets", "step_weights", "resets")
    )
    lengths = [len(each) for each in x]
    assert call["resets"][0].all() and len(live) <= rows
    np.testing.assert_array_equal(inputs, np.concatenate(x))
    np.testing.assert_array_equal(targets, y.repeat(lengths))
    np.testing.assert_array_equal(np.flatnonzero(resets), np.cumsum([0, *lengths[:-1]]))
    ramps = [2 * np.arange(1, L + 1) / (L + 1) * min(1, 40 / L) for L in lengths]
    np.testing.assert_allclose(weights, np.concatenate(ramps), rtol=1e-6)


def test_each_epoch_visits_each_sequence_once_even_when_calls_span_epochs():
    order = np.concatenate(list(shuffled(7, 24, 10, seed=1)))
    assert len(order) == 24
    assert (np.sort(order[:21].reshape(3, 7)) == np.arange(7)).all()
    assert (order[:7] != order[7:14]).any()


def test_predictions_of_ragged_sequences_equal_those_made_one_at_a_time():
    x, y = labelled([4, 1, 9, 4, 6])
    net = make_net(3, 8, 4)
    alone = torch.cat([net.pool(net(each[:, None])[0]) for each in x])
    assert_close(Sequences.of(x).predict(net), alone, 1e-12)
    assert Sequences.of(x, y).score(net) == (alone.argmax(1).numpy() == y).mean()


def test_a_stream_in_many_calls_equals_one_call_with_a_falling_rate():
    tokens = np.random.default_rng(0).integers(5, size=61)
    net = make_net(5, 8, 5, tokens=True)
    plain = copy.deepcopy(net)
    assert fit(net, Stream.next_step(tokens), Plan(1, 2, call_steps=7)).steps == 30
    plain.learn(tokens[:-1].reshape(2, 30).T, tokens[1:].reshape(2, 30).T, lr=plain.lr * (1 - np.arange(30) / 30))
    assert_same_weights(net, plain)


def test_a_streams_score_counts_each_step_once(monkeypatch):
    monkeypatch.setattr("cola_learn.training.stream.SHORTEST_STRETCH", 10)
    tokens = torch.randint(5, (48,))
    net = make_net(5, 8, 5, tokens=True, gain=0)  # has no memory, so cutting the stream changes nothing
    expected = torch.nn.functional.cross_entropy(net(tokens[:-1, None])[0][:, 0], tokens[1:])
    assert Stream.next_step(tokens.numpy()).score(net) == pytest.approx(expected.item())


@pytest.mark.parametrize("kind", ["sequences", "long sequences", "stream"])
def test_training_goes_on_from_any_progress_to_the_same_weights(kind):
    x, y = labelled([5, 3, 8, 2] * 3 if kind == "sequences" else [50, 41, 33])
    data = Sequences.of(x, y) if kind != "stream" else Stream(torch.randn(50, 3), torch.randint(4, (50,)))
    net, plan = make_net(3, 8, 4), Plan(2, 2, call_steps=10)
    whole = copy.deepcopy(net)
    expected, calls = fit(whole, data, plan), train(net, data, plan)
    next(calls)
    *_, last = train(net, data, plan, next(calls))
    assert (last.calls, last.steps, last.done) == (expected.calls, expected.steps, 1)
    assert_same_weights(net, whole)


def test_members_of_an_ensemble_train_and_score_as_they_would_alone():
    data, plan = Sequences.of(*labelled([5, 3, 8, 2] * 2)), Plan(1, 2)
    ensemble = ck.Ensemble(make_net(3, 8, 4, lr=lr) for lr in (0.01, 0.1))
    alone = copy.deepcopy(list(ensemble))
    fit(ensemble, data, plan)
    for member, net in zip(ensemble, alone, strict=True):
        fit(net, data, plan)
        assert_same_weights(member, net)
    assert data.score(ensemble) == [data.score(net) for net in alone]


def test_ranks_share_out_the_data_in_the_same_number_of_calls():
    data, net = Sequences.of(np.arange(22.0).reshape(22, 1, 1), np.zeros(22, int)), make_net(1, 2, 2)
    ranks = [list(data.calls(net, Plan(1, 1, call_steps=4, rank=rank, ranks=2), 0)) for rank in range(2)]
    assert [call.done for call in ranks[0]] == [call.done for call in ranks[1]]
    seen = torch.cat([call.arguments["inputs"].flatten() for calls in ranks for call in calls])
    assert sorted(seen.tolist()) == list(range(22))


@pytest.mark.parametrize("options", [{}, {"loss": "mse"}, {"cell": "gru", "rule": "eprop", "sequence_loss": "last"}])
def test_long_sequences_are_learnt_and_predicted_in_stretches_with_the_same_result(options, monkeypatch):
    x, y = labelled([90, 64, 7, 81])
    data, net = Sequences.of(x, np.eye(4)[y] if "loss" in options else y), make_net(3, 8, 4, **options)
    whole = copy.deepcopy(net)
    fit(whole, data, Plan(1, 4, final_lr=1))
    expected = data.predict(whole)
    monkeypatch.setattr("cola_learn.training.loop.MOST_ROW_STEPS", 40)
    assert max(call.steps for call in data.calls(net, Plan(1, 4), 0)) < 30
    fit(net, data, Plan(1, 4, final_lr=1))
    assert_same_weights(net, whole)
    assert_close(data.predict(net), expected, 1e-9)
