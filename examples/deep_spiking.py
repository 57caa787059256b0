"""Three spiking layers with dropout, trained by BPTT on a loss of their own: spike counts, with a cost per spike."""

import torch

import cola_kernels as ck

torch.manual_seed(0)
# [40 steps, 10 classes, 32 inputs]: each class fires at its own rates, which change every ten steps.
RATES = 0.3 * torch.rand(4, 10, 32).repeat_interleave(10, dim=0) ** 2


def spike_trains(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(10, (count,))
    return torch.rand(40, count, 32) < RATES[:, labels], labels


cell = ck.cells.LIF(tau=(2, 10), surrogate="fast_sigmoid")
layers = ck.Recurrent(32, 80, cell, num_layers=3, dropout=0.1)


def votes(spikes: torch.Tensor) -> torch.Tensor:
    """Each class has eight of the top layer's units, and gets the mean of their spike counts."""
    return spikes.sum(0).unflatten(1, (10, 8)).mean(2)


optimiser = torch.optim.Adam(layers.parameters(), lr=0.01)
for _ in range(200):
    inputs, labels = spike_trains(32)
    spikes, _ = layers(inputs)
    loss = torch.nn.functional.multi_margin_loss(votes(spikes), labels, margin=3) + 0.5 * spikes.mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

inputs, labels = spike_trains(500)
with torch.no_grad():
    spikes, _ = layers.eval()(inputs)
accuracy = (votes(spikes).argmax(1) == labels).float().mean()
print(f"accuracy {accuracy:.1%}; the top layer fires at {spikes.mean():.1%} of its steps")
