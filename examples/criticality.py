"""Puts a net at the edge of chaos for its own inputs, trains it, and checks COLA's assumptions."""

import torch

import cola_kernels as ck

torch.manual_seed(0)
inputs = torch.randn(2000, 16, 1)
targets = inputs.roll(3, dims=0)  # recall the input of three steps ago
net = ck.OnlineRNN(1, 64, 1, loss="mse", gain=0.2)

print(f"exponent at gain 0.2: {ck.lyapunov_exponent(net, inputs):.3f}")
gain = ck.init_critical_(net, inputs)
print(f"exponent at gain {gain:.2f}: {ck.lyapunov_exponent(net, inputs):.3f}")

loss = net.learn(inputs, targets).loss
print(f"mean loss while learning: {loss:.3f}; without memory it would be 0.5")
print(ck.diagnose(net, inputs, targets))
