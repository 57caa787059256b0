"""An ordinary encoder in front of an OnlineRNN. The layer learns by itself, and hands the encoder its gradient.

Each token stands for a hidden number, and the target is the sum of the last two.
"""

import torch
from torch import nn

import cola_kernels as ck

torch.manual_seed(0)
meanings = torch.randn(50, 1)
encoder, net = nn.Embedding(50, 2), ck.OnlineRNN(2, 32, 1, loss="mse", lr=0.01)
optimiser = torch.optim.Adam(encoder.parameters(), lr=0.05)

for batch in range(200):
    tokens = torch.randint(50, (20, 16))
    targets = meanings[tokens]
    targets[1:] += meanings[tokens[:-1]]
    result = net.learn(encoder(tokens), targets)
    optimiser.zero_grad()
    result.loss.backward()
    optimiser.step()
    if batch % 40 == 39:
        print(f"batch {batch + 1}: loss {result.loss.item():.4f}")
