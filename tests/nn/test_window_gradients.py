"""The rules "bptt" and "eprop" of OnlineRNN on every back end, against autograd and torch's optimisers."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import cola_kernels as ck
from cola_kernels.cells import LIF, LRU
from tests.support import assert_close, make_data
from tests.torch_cells import CELLS, unrolled

pytestmark = pytest.mark.interpreted_sample("feed-forward", "lru-5")


def learning(net, name):
    """The weight that learns, which under Adam is ahead of the average."""
    return (getattr(net, name) + getattr(net, f"{name}_lead", 0)).cpu()


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_windows_equal_autograd_through_the_stock_layer_with_torchs_adam(backend, kind):
    T, B, D, H, K, window = 11, 3, 4, 6, 5, 4
    stock, head = kind(D, H, 2, dtype=torch.float64), nn.Linear(H, K, dtype=torch.float64)
    head.weight.data *= 60  # so that the gradient is clipped
    options = {"window": window, "weight_decay": 0.3 * (kind is nn.LSTM), "backend": backend.name}
    learnt = torch.arange(stock.bias_hh_l0.numel()) >= (2 * H if kind is nn.GRU else 4 * H)  # b_hn alone
    for bias in stock.bias_hh_l0, stock.bias_hh_l1:
        bias.data *= learnt
        bias.register_hook(lambda grad: grad * learnt)
    net = ck.OnlineRNN.from_torch(stock, head, **options).to(backend.device)
    inputs, targets, rates = torch.randn(T, B, D).double(), torch.randint(K, (T, B)), torch.rand(T).double() / 20
    result = net.learn(backend.tensor(inputs), backend.tensor(targets), lr=backend.tensor(rates))

    parameters, state, outputs, norms = [*stock.parameters(), *head.parameters()], None, [], []
    optimiser = torch.optim.AdamW(parameters, betas=(0.9, 0.99), weight_decay=options["weight_decay"])
    for u, y, lr in zip(inputs.split(window), targets.split(window), rates.split(window), strict=True):
        hidden, state = stock(u, state)
        state = state.detach() if kind is nn.GRU else tuple(part.detach() for part in state)
        outputs.append(head(hidden))
        optimiser.zero_grad()
        nn.functional.cross_entropy(outputs[-1].flatten(0, 1), y.flatten()).backward()
        norms.append(nn.utils.clip_grad_norm_(parameters, 1))
        optimiser.param_groups[0]["lr"] = float(lr[-1])
        optimiser.step()

    assert max(norms) > 1
    assert_close(result.outputs, torch.cat(outputs), 1e-9)
    expected = ck.OnlineRNN.from_torch(stock, head)
    for name, weight in expected.named_parameters():
        assert_close(learning(net, name), weight, 1e-9, name)
    if kind is nn.GRU:
        assert_close(net.neurons, expected.neurons, 1e-9)


def autograd_step(net, inputs, targets, resets, lengths, step_weights):
    """The gradients of one window over the whole call: of the weights by name, the constants, and the inputs."""
    leaves = {name: tensor.detach().cpu().clone().requires_grad_() for name, tensor in net.state_dict().items()}
    u = inputs = inputs.clone().requires_grad_()
    live, loss = torch.arange(len(inputs))[:, None] < lengths, 0
    for index, layer in enumerate(net.design.layers):
        cell, W, split = layer.cell, leaves[f"weight_l{index}"], layer.recurrent_rows
        w_hh = W[:split].T if cell.self_connections or not split else W[:split].T * (1 - torch.eye(split))
        p = leaves["neurons"][index, : len(cell.constants), : layer.units] if cell.constants else None
        u, _ = unrolled(cell, u, W[split:-1].T, w_hh, W[-1], p, resets=resets)
        strength, target = cell.rate_target
        loss = loss + strength / 2 * (u[live].mean(0) - target).square().sum()
    r, kappa, traces = 0, net.readout_decay, []
    for h, reset in zip(u, resets, strict=True):
        traces.append(r := kappa * r * ~reset[:, None] + (1 - kappa) * h)
    outputs = torch.stack(traces) @ leaves["readout"][:, :-1].T + leaves["readout"][:, -1]
    w = step_weights.double() * live * (targets >= 0)
    losses = nn.functional.cross_entropy(outputs.movedim(2, 1), targets, reduction="none")
    (loss + (w * losses).sum() / w.sum()).backward()
    return {name: leaf.grad for name, leaf in leaves.items()}, inputs.grad


STACKS = {
    "gated": ["gru", "lstm", CELLS["egru"]],
    "spiking": [replace(CELLS["radlif"], rate_penalty=0.5, target_rate=0.1), CELLS["zero reset"], CELLS["rlif"]],
    "feed-forward": [CELLS["lru"], CELLS["dense"], CELLS["feed-forward"], "tanh"],
}


@pytest.mark.parametrize("cells", STACKS.values(), ids=STACKS)
def test_a_plain_update_follows_autograds_gradient_under_all_masks(backend, cells):
    lr, widths = 0.01, [8, 5, 7, 4][: len(cells)]
    options = {"rule": "bptt", "window": 9, "update": "sgd", "lr": lr, "readout_decay": 0.6, "dtype": torch.float64}
    net = backend.net(4, widths, 3, cell=cells, **options)
    data = make_data(net, 9, 5, lengths=True, resets=True, gaps=True, weights=True)
    data = {name: torch.as_tensor(value) for name, value in data.items()} | {
        "inputs": 2 * torch.randn(9, 5, 4).double()
    }
    before, (gradients, by_inputs) = copy.deepcopy(net).cpu(), autograd_step(net, **data)
    inputs = backend.tensor(data["inputs"]).requires_grad_()
    net.learn(**data | {"inputs": inputs}).loss.backward()

    assert by_inputs.any()
    assert_close(inputs.grad, by_inputs, 1e-9)
    for name, weight in before.named_parameters():
        assert_close((weight - learning(net, name)) / lr, gradients[name], 1e-9, name)
    for index, layer in enumerate(net.design.layers):
        for row, constant in enumerate(layer.cell.constants):
            old, gradient = (each[index, row, : layer.units] for each in (before.neurons, gradients["neurons"]))
            step = lr * constant.lr_ratio * gradient
            new = (old.logit() - step * old * (1 - old)).sigmoid() if constant.logit else old - step
            expected = new.clamp(constant.low, constant.high) - old
            assert_close(net.neurons[index, row, : layer.units].cpu() - old, expected, 1e-7, constant.name)


EXACT = {"lru": LRU(12), "lif": LIF(True, 0.3, recurrent=False), "gru": "gru", "lstm": "lstm", "egru": "egru"}


@pytest.mark.parametrize("window", [1, 5])
@pytest.mark.parametrize("cell", EXACT.values(), ids=EXACT)
def test_traces_equal_whole_bptt_without_recurrent_weights(backend, cell, window):
    options = {"cell": cell, "update": "sgd", "sequence_loss": "last", "readout_decay": 0, "dtype": torch.float64}
    whole = ck.OnlineRNN(3, 6, 2, rule="bptt", window=12, backend="reference", **options)
    whole.weights().hh.zero_()
    traced, start = backend.net(3, 6, 2, rule="eprop", window=window, **options), copy.deepcopy(whole.state_dict())
    traced.load_state_dict(start)
    inputs, targets = 2 * torch.randn(12, 4, 3).double(), torch.randint(2, (4,))
    whole.learn(inputs, targets)
    traced.learn(backend.tensor(inputs), backend.tensor(targets))
    for name in {"weight_l0", "readout", "neurons"} & start.keys():
        assert_close(traced.state_dict()[name].cpu() - start[name], whole.state_dict()[name] - start[name], 1e-8, name)
    assert not whole.weight_l0.equal(start["weight_l0"])
