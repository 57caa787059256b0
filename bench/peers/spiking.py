"""A recurrent LIF layer and a readout, trained by other libraries. Each builder returns one training call.

The input and readout products are taken once for all steps where the library allows it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

LEAK = 0.9


def _trainer(x: Tensor, y: Tensor, H: int, K: int, layer: nn.Module, spikes_of: Callable) -> Callable[[], None]:
    inputs, readout, x = nn.Linear(x.shape[2], H), nn.Linear(H, K), x.float()
    optimiser = torch.optim.SGD([*inputs.parameters(), *layer.parameters(), *readout.parameters()], 1e-3)

    def train() -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(readout(spikes_of(inputs(x)).mean(0)), y).backward()
        optimiser.step()

    return train


def snntorch_bptt(x: Tensor, y: Tensor, H: int, K: int) -> Callable[[], None]:
    import snntorch

    layer = snntorch.RLeaky(LEAK, linear_features=H, spike_grad=snntorch.surrogate.fast_sigmoid())

    def spikes_of(currents: Tensor) -> Tensor:
        spikes, potential = [torch.zeros_like(currents[0])], torch.zeros_like(currents[0])
        for current in currents.unbind():
            now, potential = layer(current, spikes[-1], potential)
            spikes.append(now)
        return torch.stack(spikes[1:])

    return _trainer(x, y, H, K, layer, spikes_of)


def spikingjelly_bptt(x: Tensor, y: Tensor, H: int, K: int) -> Callable[[], None]:
    from spikingjelly.activation_based import functional, neuron, surrogate

    lif = neuron.LIFNode(1 / (1 - LEAK), v_reset=None, surrogate_function=surrogate.ATan(), detach_reset=True)
    recurrent = nn.Linear(H, H, bias=False)

    def spikes_of(currents: Tensor) -> Tensor:
        functional.reset_net(lif)
        spikes = [torch.zeros_like(currents[0])]
        for current in currents.unbind():
            spikes.append(lif(torch.addmm(current, spikes[-1], recurrent.weight)))
        return torch.stack(spikes[1:])

    return _trainer(x, y, H, K, recurrent, spikes_of)


def pp_prop(x: Tensor, y: Tensor, H: int, K: int) -> Callable[[], Any]:
    """Eligibility traces, compiled by JAX; one update per sequence."""
    import brainstate
    import braintools
    import braintrace
    import jax
    import jax.numpy as jnp

    _, B, D = x.shape

    class Network(brainstate.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.synapses, self.readout = braintrace.nn.Linear(D + H, H), braintrace.nn.Linear(H, K)
            self.spike = braintools.surrogate.ReluGrad()

        def init_state(self, batch_size: int = B, **_: Any) -> None:
            self.v = brainstate.HiddenState(jnp.zeros((batch_size, H)))
            self.o = brainstate.HiddenState(jnp.zeros((batch_size, K)))

        def update(self, u: jax.Array) -> jax.Array:
            s = self.spike(self.v.value - 1)
            self.v.value = LEAK * (self.v.value - s) + self.synapses(jnp.concatenate([u, s], axis=-1))
            self.o.value = LEAK * self.o.value + self.readout(self.spike(self.v.value - 1))
            return self.o.value

    net, inputs, labels = Network(), jnp.asarray(x.float().numpy()), jnp.asarray(y.numpy())
    learner = braintrace.compile(net, braintrace.pp_prop, inputs[0], batch_size=B, decay_or_rank=LEAK)

    @brainstate.transform.jit
    def train(inputs: jax.Array, labels: jax.Array) -> jax.Array:
        def loss(u: jax.Array) -> jax.Array:
            return braintools.metric.softmax_cross_entropy_with_integer_labels(learner(u), labels).mean()

        net.v.value, net.o.value = jnp.zeros((B, H)), jnp.zeros((B, K))
        learner.reset_state(batch_size=B)
        grads, losses = learner.etrace_grad(inputs, step_fn=loss, return_value=True)
        for name, weight in learner.param_states.items():
            weight.value = jax.tree.map(lambda w, g: w - 1e-3 * g, weight.value, grads[name])
        return losses

    return lambda: train(inputs, labels).block_until_ready()
