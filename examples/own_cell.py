"""Gives a cell of your own the rule: a gated tanh cell learns, online, to recall its previous input."""

import torch
from torch import nn

import cola_kernels as ck

torch.manual_seed(0)
ROWS, UNITS = 32, 32
synapses, head = nn.Linear(UNITS + 1, UNITS), nn.Linear(UNITS, 1)
optimiser = torch.optim.Adam([*synapses.parameters(), *head.parameters()], lr=0.002)


def cell(x: torch.Tensor) -> torch.Tensor:
    """Any elementwise function will do. This one's slope stays below 1, which suits the default mu_max."""
    return x.tanh() * x.sigmoid()


inputs = torch.randn(600, ROWS, 1)
h, stats, prev = torch.zeros(ROWS, UNITS), torch.zeros(6, UNITS), None
for t in range(1, len(inputs)):
    x = synapses(torch.cat([h.detach(), inputs[t]], dim=1))
    h = cell(cut := x.detach().requires_grad_())
    (slope,) = torch.autograd.grad(h.sum(), cut, retain_graph=True)
    loss = (head(h) - inputs[t - 1]).square().mean()
    optimiser.zero_grad()
    loss.backward()  # the head's gradient, and s in cut.grad
    delta, prev = ck.ops.teaching_signal(cut.grad, slope, stats, prev)
    x.backward(delta)
    optimiser.step()
    if t % 100 == 99:
        print(f"step {t + 1}: loss {loss.item():.4f}")
