"""The training call of spiking.py, on our autograd layer and as a jitted JAX scan."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import cola_kernels as ck
from bench.peers.spiking import LEAK


def ours(x: Tensor, y: Tensor, H: int, K: int) -> Callable[[], None]:
    """The peers' leaks are fixed, so ours are too."""
    layer, readout, x = ck.Recurrent(x.shape[2], H, ck.cells.LIF(learn_constants=False)), nn.Linear(H, K), x.float()
    optimiser = torch.optim.SGD([*layer.parameters(), *readout.parameters()], 1e-3)

    def train() -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(readout(layer(x)[0].mean(0)), y).backward()
        optimiser.step()

    return train


def jax_scan(x: Tensor, y: Tensor, H: int, K: int) -> Callable[[], Any]:
    import jax
    import jax.numpy as jnp

    @jax.custom_jvp
    def spike(gap: jax.Array) -> jax.Array:
        return (gap > 0).astype(gap.dtype)

    spike.defjvps(lambda tangent, _, gap: tangent * jnp.maximum(0, 1 - jnp.abs(gap)))

    def loss(w: dict, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        def step(state: tuple, drive: jax.Array) -> tuple:
            s, v = state
            v = LEAK * (v - jax.lax.stop_gradient(s)) + (1 - LEAK) * (drive + s @ w["hh"])
            s = spike(v - 1)
            return (s, v), s

        zero = jnp.zeros((len(labels), H))
        _, spikes = jax.lax.scan(step, (zero, zero), inputs @ w["xh"] + w["b"])
        return -(jax.nn.log_softmax(spikes.mean(0) @ w["y"] + w["b_y"]) * jax.nn.one_hot(labels, K)).sum(1).mean()

    @jax.jit
    def update(w: dict, inputs: jax.Array, labels: jax.Array) -> dict:
        return jax.tree.map(lambda weight, g: weight - 1e-3 * g, w, jax.grad(loss)(w, inputs, labels))

    shapes = {"xh": (x.shape[2], H), "hh": (H, H), "b": (H,), "y": (H, K), "b_y": (K,)}
    weights = {name: jnp.array(torch.randn(shape).numpy()) / shape[0] ** 0.5 for name, shape in shapes.items()}
    inputs, labels = jnp.array(x.float().numpy()), jnp.array(y.numpy())

    def train() -> None:
        nonlocal weights
        weights = jax.block_until_ready(update(weights, inputs, labels))

    return train
