"""Spiking and event-based cells learn online to tell ten patterns of firing apart."""

import torch

import cola_kernels as ck

torch.manual_seed(0)
# [40 steps, 10 classes, 32 inputs]: each class fires at its own rates, which change every ten steps.
RATES = 0.3 * torch.rand(4, 10, 32).repeat_interleave(10, dim=0) ** 2


def spike_trains(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(10, (count,))
    return torch.rand(40, count, 32) < RATES[:, labels], labels


nets = {
    "RLIF": ck.OnlineRNN(32, 64, 10, cell="rlif"),
    "RadLIF": ck.OnlineRNN(32, 64, 10, cell="radlif"),
    "EGRU": ck.EGRU(32, 64, 10),
}
spikes, labels = spike_trains(500)
accuracy = {}
for name, net in nets.items():
    for _ in range(80):
        net.learn(*spike_trains(32), return_outputs=False)
    outputs, _ = net(spikes)
    accuracy[name] = (net.pool(outputs).argmax(1) == labels).float().mean()
    print(f"{name}: accuracy {accuracy[name]:.1%}")

recording = nets["RLIF"].record(spikes)
print(
    f"RLIF fires at {recording.rates.mean():.1%} of its steps; its mean potential is {recording.potentials.mean():.2f}"
)
