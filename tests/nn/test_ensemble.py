import copy
import re

import numpy as np
import pytest

import cola_kernels as ck
from tests.support import assert_close, assert_same_learning, assert_unchanged, make_data, snapshot


@pytest.mark.parametrize("shared", [True, False])
def test_members_learn_as_they_would_alone(backend, shared):
    nets = [backend.net(4, 9, 3, gain=gain, mu_max=mu_max) for gain, mu_max in [(0.5, 0.9), (0.8, 0), (1.1, 0.5)]]
    alone, before, scales = copy.deepcopy(nets), [snapshot(net) for net in nets], [1, 0.5, 2]
    masks = {"lengths": True, "resets": True, "weights": True, "lr": True}
    own = [make_data(nets[0], 5, 2, seed=0 if shared else m, **masks) for m in range(3)]
    data = own[0] if shared else {name: np.stack([each[name] for each in own]) for name in own[0]}
    ensemble = ck.Ensemble(nets)
    _, state = ensemble(data["inputs"], shared=shared)
    result = ensemble.learn(**data, state=state, shared=shared, lr_scale=scales)

    for m, net in enumerate(alone):
        expected = net.learn(**own[m] | {"lr": own[m]["lr"] * scales[m]}, state=net(own[m]["inputs"])[1])
        for stacked, single in zip(result, expected, strict=True):
            assert_close(stacked[m], single, 1e-5)
        assert ensemble[m] is nets[m]
        assert_same_learning(nets[m], net, before[m], 1e-4)


def test_shared_inputs_get_the_sum_of_the_members_gradients(backend):
    nets = [backend.net(4, 9, 3) for _ in range(2)]
    x, y = make_data(nets[0], 4, 2).values()
    together, apart = (backend.tensor(x).requires_grad_() for _ in range(2))
    first, second = (copy.deepcopy(net).learn(apart, y).loss for net in nets)
    (first + 3 * second).backward()
    (ck.Ensemble(nets).learn(together, y).loss @ backend.tensor([1.0, 3.0])).backward()
    assert_close(together.grad, apart.grad, 1e-5)


def test_a_fault_in_one_member_changes_none(backend):
    ensemble = ck.Ensemble(backend.net(4, 9, 3, loss="mse", update="sgd", lr=lr) for lr in (0.01, 1e6, 0.01))
    (x, y), before = make_data(ensemble[0], 10, 2).values(), snapshot(ensemble)
    with pytest.raises(FloatingPointError, match=re.escape("members [1]")):
        ensemble.learn(x, y)
    x, y = np.stack([x] * 3), np.stack([y] * 3)
    x[2, 7, 1, 0] = np.inf
    with pytest.raises(ValueError, match=re.escape("inputs[2, 7, 1, 0] is inf")):
        ensemble.learn(x, y, shared=False, lr=0.01)
    assert_unchanged(ensemble, before)


def test_members_must_be_distinct_and_alike():
    net = ck.OnlineRNN(4, 9, 3)
    for nets, message in [([], "at least one"), ([net, net], "twice"), ([net, ck.OnlineRNN(4, 8, 3)], "hidden_size=8")]:
        with pytest.raises(ValueError, match=message):
            ck.Ensemble(nets)
