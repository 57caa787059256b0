"""Each rival against autograd, in a case where it is exact."""

import numpy as np
import pytest
import torch

import cola_kernels as ck
from bench.rivals.backward import BPTT
from bench.rivals.forward import FPTT, UORO, OneStep, SnAp1
from bench.rivals.learner import Batch, batches
from cola_learn.training import Plan, Sequences, Stream
from tests.support import assert_close

T, B, D, H, K = 4, 2, 5, 3, 2


@pytest.fixture(params=["cross_entropy", "mse"])
def case(request):
    targets = torch.randn(T, B, K).double() if request.param == "mse" else torch.randint(K, (T, B))
    batch = Batch(torch.randn(T, B, D).double(), targets, torch.rand(T).double())
    return ck.OnlineRNN(D, H, K, loss=request.param, gain=1.2, dtype=torch.float64), batch


def unrolled(net, batch, window=T):
    """The weights as leaves, and each step's loss, with the graph cut after every `window` steps."""
    W, V = (weight.detach().clone().requires_grad_() for weight in (net.weight_l0, net.readout))
    h = torch.zeros(B, H).double()
    losses = []
    for t, (u, y, w) in enumerate(zip(*batch[:3], strict=True)):
        h = torch.tanh((h if t % window else h.detach()) @ W[:H] + u @ W[H:-1] + W[-1])
        o = h @ V[:, :-1].T + V[:, -1]
        losses.append(w * ((o - y).square().sum() / 2 / B if net.loss == "mse" else torch.nn.CrossEntropyLoss()(o, y)))
    return (W, V), losses


def assert_sums_to_autograds_gradient(learner, batch, window=T, copies=1):
    weights, losses = unrolled(learner.net, batch, window)
    learner.start(B * copies)
    steps = [
        learner.gradients(torch.cat([u] * copies), torch.cat([y] * copies), w.item())
        for u, y, w in zip(*batch[:3], strict=True)
    ]
    for each, expected in zip(zip(*steps, strict=True), torch.autograd.grad(sum(losses), weights), strict=True):
        assert_close(sum(each), expected, 1e-10)


def test_one_step_bptt_is_exact_when_the_graph_is_cut_at_every_step(case):
    assert_sums_to_autograds_gradient(OneStep(case[0]), case[1], window=1)


def test_snap1_is_exact_when_units_feed_back_only_to_themselves(case):
    case[0].weights().hh.mul_(torch.eye(H))
    assert_sums_to_autograds_gradient(SnAp1(case[0]), case[1])


def test_uoro_is_exact_in_the_mean_over_all_its_random_signs(case, monkeypatch):
    every = torch.cartesian_prod(*[torch.tensor([0.0, 1.0]).double()] * (T * H))
    draws = iter(every.repeat_interleave(B, 0).split(H, 1))
    monkeypatch.setattr(torch, "randint_like", lambda *_: next(draws))
    assert_sums_to_autograds_gradient(UORO(case[0]), case[1], copies=len(every))


def test_fptt_descends_its_regularised_loss_and_moves_its_averages(case):
    net, batch = case
    learner, step = FPTT(net, alpha=0.3), Batch(*(tensor[:1] for tensor in batch[:3]))
    learner.learn(batch)
    weights, (loss,) = unrolled(net, step)
    before = [(mean.clone(), dual.clone()) for _, mean, dual in learner.tied]
    for weight, (mean, dual) in zip(weights, before, strict=True):
        loss = loss + 0.15 * (weight - mean - dual / 0.3).square().sum()
    learner.learn(step)
    for now, expected, (mean, dual) in zip(learner.tied, torch.autograd.grad(loss, weights), before, strict=True):
        assert_close(now[0].grad, expected, 1e-10)
        assert_close(now[2], dual - 0.3 * (now[0] - mean), 1e-10)
        assert_close(now[1], (mean + now[0]) / 2 - now[2] / 0.6, 1e-10)


@pytest.mark.parametrize(("window", "sequence_loss"), [(4, "last"), (2, "all")])
def test_pytorchs_bptt_and_the_kernels_learn_the_same_net(window, sequence_loss):
    x = np.random.default_rng(0).standard_normal((6, 4, 3))
    options = {"rule": "bptt", "window": window, "sequence_loss": sequence_loss, "dtype": torch.float64}
    data, net = Sequences.of(x, np.arange(6) % 2), ck.OnlineRNN(3, 5, 2, cell="lstm", **options)
    learner = BPTT(net)
    learner.rnn.bias_hh_l0.requires_grad_(False)  # the fused layer has one bias
    for _, batch in batches(net, data, Plan(2, 3)):
        learner.learn(batch)
        net.learn(batch.inputs, batch.targets[0])
    assert_close(learner.trained().weight_l0, net.weight_l0 + net.weight_l0_lead, 1e-5)


@pytest.mark.parametrize("rival", [BPTT, OneStep, SnAp1, UORO, FPTT])
def test_each_rival_learns_sequences_and_a_stream(rival):
    x = np.random.default_rng(0).standard_normal((200, 2, 1), np.float32)
    sequences, stream = Sequences.of(x, (x.sum((1, 2)) > 0).astype(int)), Stream.next_step(np.arange(400) % 3)
    nets = ck.OnlineRNN(1, 8, 2, rule="bptt", lr=0.05), ck.OnlineRNN(3, 8, 3, rule="bptt", tokens=True, lr=0.1)
    learners = [rival(net) for net in nets]
    learners[0].fit(sequences, Plan(4, 20))
    learners[1].fit(stream, Plan(2, 4))
    assert sequences.score(learners[0].trained()) > 0.85
    assert stream.score(learners[1].trained()) < 0.3
