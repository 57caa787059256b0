"""RLIF, RadLIF and EGRU trained by BPTT in a compiled JAX scan, from the weights of one of our nets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor

import cola_kernels as ck

SURROGATES = {"triangle": lambda gap: jnp.maximum(0, 1 - jnp.abs(gap)), "boxcar": lambda gap: jnp.abs(gap) < 0.5}


def _spike(gap: jax.Array, slope: jax.Array) -> jax.Array:
    return (gap > 0) + jax.lax.stop_gradient(slope) * (gap - jax.lax.stop_gradient(gap))


def _lif(constants: jax.Array, surrogate: str, V: jax.Array, state: tuple, drive: jax.Array) -> tuple:
    (lam, beta, a, b), (s, v, w) = constants, state
    w = beta * w + a * v + b * s
    v = lam * (v - s) + (1 - lam) * (drive + s @ V - w)
    return _spike(v - 1, SURROGATES[surrogate](v - 1)), v, w


def _egru(threshold: jax.Array, surrogate: str, V: jax.Array, state: tuple, drive: jax.Array) -> tuple:
    (y, c, unused), (Wz, Wf, Wn) = state, jnp.split(drive, 3, axis=1)
    Vz, Vf, m = jnp.split(y @ V, 3, axis=1)
    z, n = jax.nn.sigmoid(Wz + Vz), jnp.tanh(Wn + jax.nn.sigmoid(Wf + Vf) * m)
    v = z * c + (1 - z) * n
    k = _spike(v - threshold, 0.7 * SURROGATES[surrogate](v - threshold))
    return k * v, v - k * threshold, unused


def parameters(net: ck.OnlineRNN | ck.EGRU) -> tuple[dict[str, jax.Array], jax.Array]:
    """The weights, and the constants that are not trained."""
    egru, H = isinstance(net, ck.EGRU), net.hidden_size
    weight, constants = (net.weight, net.threshold) if egru else (net.weight_l0, net.neurons[0])
    parts = {"V": weight[:H], "W": weight[H:-1], "b": weight[-1], "readout": net.readout}
    return {name: jnp.array(part.numpy()) for name, part in parts.items()}, jnp.array(constants.numpy())


@partial(jax.jit, static_argnames="surrogate")
def outputs(weights: dict, constants: jax.Array, x: jax.Array, kappa: float, surrogate: str = "triangle") -> jax.Array:
    H, egru = len(weights["V"]), constants.ndim == 1
    cell = partial(_egru if egru else _lif, constants, surrogate, weights["V"] * (1 if egru else 1 - jnp.eye(H)))

    def step(carry: tuple, drive: jax.Array) -> tuple:
        state = cell(carry[0], drive)
        r = kappa * carry[1] + (1 - kappa) * state[0]
        return (state, r), r

    zero = jnp.zeros((x.shape[1], H))
    _, r = jax.lax.scan(step, ((zero,) * 3, zero), x.astype(jnp.float32) @ weights["W"] + weights["b"])
    return r @ weights["readout"][:, :-1].T + weights["readout"][:, -1]


def _gradient(weights: dict, constants: jax.Array, x: Any, y: Any, live: Any, kappa: float, surrogate: str) -> dict:
    def loss(weights: dict) -> jax.Array:
        log_p = jax.nn.log_softmax(outputs(weights, constants, x, kappa, surrogate))
        return -((log_p * jax.nn.one_hot(y, log_p.shape[2])).sum(2) * live).sum() / live.sum()

    return jax.grad(loss)(weights)


def bptt(net: ck.OnlineRNN | ck.EGRU, x: Tensor, y: Tensor) -> Callable[[], None]:
    """One training call with plain SGD, the cheapest optimiser."""
    (weights, constants), inputs, labels = parameters(net), jnp.array(x.float().numpy()), jnp.array(y.numpy())

    @jax.jit
    def step(weights: dict, inputs: jax.Array, labels: jax.Array) -> dict:
        grads = _gradient(weights, constants, inputs, labels, jnp.ones(x.shape[:2]), net.readout_decay, "triangle")
        return jax.tree.map(lambda w, g: w - 1e-3 * g, weights, grads)

    def train() -> None:
        nonlocal weights
        weights = jax.block_until_ready(step(weights, inputs, labels))

    return train
