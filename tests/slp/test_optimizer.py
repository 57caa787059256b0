import copy

import pytest
import torch
from torch import nn

from cola_kernels.reference import slp as reference
from cola_kernels.slp import attach, radii
from tests.support import assert_close

STRENGTHS = (0.5, 0.3, 0.0, 0.25)
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
    "adamw": lambda params: torch.optim.AdamW(params, 0.01, fused=True),
    "lbfgs": lambda params: torch.optim.LBFGS(params, max_iter=3),
}


def twins(dtype=torch.float64):
    model = nn.Sequential(nn.Linear(30, 20), nn.Tanh(), nn.Linear(20, 5)).to(dtype)
    return model, copy.deepcopy(model)


def take_step(model, optimizer):
    """Returns how each parameter moved."""
    before = [p.detach().clone() for p in model.parameters()]
    inputs = torch.randn(8, 30, generator=torch.Generator().manual_seed(0)).to(before[0])

    def closure():
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)
    return [p.detach() - start for p, start in zip(model.parameters(), before, strict=True)]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("form", ["share", "gain"])
def test_the_step_on_each_weight_goes_through_slp_as_post_by_pre(name, form):
    model, plain = twins()
    optimizer = OPTIMIZERS[name](model.parameters())
    attach(optimizer, STRENGTHS, fraction=0.4, form=form)
    induced = take_step(plain, OPTIMIZERS[name](plain.parameters()))
    for actual, step in zip(take_step(model, optimizer), induced, strict=True):
        if step.ndim == 2:
            dW = step.numpy().T
            U = (
                reference.gain(dW, STRENGTHS)
                if form == "gain"
                else reference.spread(dW, STRENGTHS, radii(dW.shape, 0.4))
            )
            step = U.T
        assert_close(actual, step, 1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_chosen_weights_get_it_and_only_until_it_is_removed(dtype):
    model, plain = twins(dtype)
    optimizer, plain_optimizer = (torch.optim.SGD(each.parameters(), 1.0) for each in (model, plain))

    def which_differ():
        plain.load_state_dict(model.state_dict())
        return [
            not torch.equal(*pair)
            for pair in zip(take_step(model, optimizer), take_step(plain, plain_optimizer), strict=True)
        ]

    with attach(optimizer, STRENGTHS, params=model[2].parameters()):
        assert which_differ() == [False, False, True, False]
    assert not any(which_differ())


def test_frozen_weights_stay_and_a_later_group_gets_it():
    model, plain = twins()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    attach(optimizer)
    optimizer.add_param_group({"params": model[2].parameters()})
    moved, induced = take_step(model, optimizer), take_step(plain, torch.optim.SGD(plain.parameters(), 0.1))
    assert not moved[0].any() and not torch.allclose(moved[2], induced[2])


def test_weights_that_it_cannot_act_on_are_refused():
    model, other = twins()
    with pytest.raises(ValueError, match="2 weights that the optimiser does not train"):
        attach(torch.optim.SGD(model.parameters(), 0.1), params=other.parameters())
    with pytest.raises(ValueError, match="no 2-D parameter"):
        attach(torch.optim.SGD(nn.Conv2d(1, 1, 3).parameters(), 0.1))


def test_an_snntorch_model_learns_with_it():
    snntorch = pytest.importorskip("snntorch", reason="needs snntorch")
    first, neurons, second = nn.Linear(10, 40), snntorch.Leaky(beta=0.8), nn.Linear(40, 2)
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], 0.02)
    attach(optimizer)
    inputs = torch.randn(64, 10)
    labels = (inputs[:, 0] > 0).long()
    for _ in range(30):
        neurons.reset_mem()
        logits = second(sum(neurons(first(inputs))[0] for _ in range(4)) / 4)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    assert (logits.argmax(1) == labels).float().mean() > 0.95
