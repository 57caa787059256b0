"""A GRU or an LSTM with a readout, trained a window at a time by other libraries, from the weights of one of our nets.

Each builder returns one training call over all steps, which returns the last window's loss.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import cola_kernels as ck
from cola_kernels.spec.adam import BETAS, CLIP_EPS, EPS, MOST_NORM


def _parts(net: ck.OnlineRNN) -> dict[str, Tensor]:
    H, weight = net.hidden_size, net.weight_l0
    parts = {"w_hh": weight[:H], "w_xh": weight[H:-1], "b": weight[-1]}
    parts |= {"w_y": net.readout[:, :-1], "b_y": net.readout[:, -1]}
    return parts | ({"b_hn": net.neurons[0, 0]} if _is_gru(net) else {})


def _is_gru(net: ck.OnlineRNN) -> bool:
    return net.design.layers[0].cell.kernel == "gru"


class Stock(nn.Module):
    """nn.GRU or nn.LSTM, with fused Adam."""

    def __init__(self, net: ck.OnlineRNN) -> None:
        super().__init__()
        parts, H = _parts(net), net.hidden_size
        self.layer = (nn.GRU if _is_gru(net) else nn.LSTM)(net.input_size, H)
        self.readout = nn.Linear(H, net.output_size)
        b_hh = torch.cat([torch.zeros(2 * H), parts["b_hn"]]) if _is_gru(net) else torch.zeros(4 * H)
        values = parts["w_xh"].T, parts["w_hh"].T, parts["b"], b_hh, parts["w_y"], parts["b_y"]
        self.load_state_dict(dict(zip(self.state_dict(), values, strict=True)))
        self.weights = list(self.parameters())
        self.optimiser = torch.optim.AdamW(self.weights, net.lr, BETAS, EPS, net.weight_decay, fused=True)

    def step(self, loss: Tensor) -> None:
        self.optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, MOST_NORM, foreach=True)
        self.optimiser.step()

    def learn_window(self, x: Tensor, y: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The loss and the detached state."""
        h, state = self.layer(x, state)
        loss = nn.functional.cross_entropy(self.readout(h).flatten(0, 1), y.flatten())
        self.step(loss)
        return loss.detach(), state.detach() if isinstance(state, Tensor) else tuple(part.detach() for part in state)


def stock(net: ck.OnlineRNN, x: Tensor, y: Tensor) -> Callable[[], Tensor]:
    model, windows = Stock(net), list(zip(x.split(net.window), y.split(net.window), strict=True))

    def train() -> Tensor:
        state = None
        for inputs, targets in windows:
            loss, state = model.learn_window(inputs, targets, state)
        return loss

    return train


def _jax_adam(weights: Any, moments: tuple, grads: Any, lr: float) -> tuple[Any, tuple]:
    import jax
    import jax.numpy as jnp

    (m, v, count), (beta_m, beta_v) = moments, BETAS
    norm = jnp.sqrt(sum(jnp.vdot(g, g) for g in jax.tree.leaves(grads)))
    clip, count = jnp.minimum(1, MOST_NORM / (norm + CLIP_EPS)), count + 1
    m = jax.tree.map(lambda m, g: beta_m * m + (1 - beta_m) * clip * g, m, grads)
    v = jax.tree.map(lambda v, g: beta_v * v + (1 - beta_v) * (clip * g) ** 2, v, grads)
    rate, unbias = lr / (1 - beta_m**count), 1 / (1 - beta_v**count)
    return jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(unbias * v) + EPS), weights, m, v), (m, v, count)


def _no_moments(weights: Any) -> tuple:
    import jax
    import jax.numpy as jnp

    return jax.tree.map(jnp.zeros_like, weights), jax.tree.map(jnp.zeros_like, weights), jnp.zeros(())


def _jax_loss(logits: Any, labels: Any) -> Any:
    import jax

    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)


def jax_scan(net: ck.OnlineRNN, x: Tensor, y: Tensor, unroll: int = 1) -> Callable[[], Any]:
    """One compiled call: a scan over the windows, around a scan over the steps of each."""
    import jax
    import jax.numpy as jnp
    from jax.nn import sigmoid

    def gru(w: dict, state: tuple, drive: Any) -> tuple:
        (h,) = state
        (r, z, n), (h_r, h_z, h_n) = jnp.split(drive, 3, 1), jnp.split(h @ w["w_hh"], 3, 1)
        n = jnp.tanh(n + sigmoid(r + h_r) * (h_n + w["b_hn"]))
        h = n + sigmoid(z + h_z) * (h - n)
        return (h,), h

    def lstm(w: dict, state: tuple, drive: Any) -> tuple:
        h, c = state
        i, f, g, o = jnp.split(drive + h @ w["w_hh"], 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
        h = sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    def loss_of(w: dict, state: tuple, inputs: Any, labels: Any) -> tuple:
        cell = partial(gru if _is_gru(net) else lstm, w)
        state, h = jax.lax.scan(cell, state, inputs @ w["w_xh"] + w["b"], unroll=unroll)
        return _jax_loss(h @ w["w_y"].T + w["b_y"], labels).mean(), state

    def window(carry: tuple, data: tuple) -> tuple:
        weights, moments, state = carry
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(weights, state, *data)
        return (*_jax_adam(weights, moments, grads, net.lr), state), loss

    run = jax.jit(partial(jax.lax.scan, window), donate_argnums=0)
    weights = {name: jnp.array(part.numpy()) for name, part in _parts(net).items()}
    state = tuple(jnp.zeros((x.shape[1], net.hidden_size)) for _ in range(1 if _is_gru(net) else 2))
    carry = weights, _no_moments(weights), state
    data = tuple(jnp.array(part.unflatten(0, (-1, net.window)).numpy()) for part in (x, y))

    def train() -> Any:
        nonlocal carry
        carry, losses = jax.block_until_ready(run(carry, data))
        return losses[-1]

    return train


def d_rtrl(net: ck.OnlineRNN, x: Tensor, y: Tensor, chunked: bool) -> Callable[[], Any]:
    """braintrace's own cell of the same kind and size, with an update after each window.

    If `chunked`, it backpropagates through the window as we do; otherwise it goes a step at a time.
    """
    import brainstate
    import braintrace
    import jax
    import jax.numpy as jnp

    (_, B, D), H, k = x.shape, net.hidden_size, net.window
    cell = (braintrace.nn.GRUCell if _is_gru(net) else braintrace.nn.LSTMCell)(D, H)
    model = brainstate.nn.Sequential(cell, braintrace.nn.Linear(H, net.output_size))
    inputs, labels = (jnp.array(part.unflatten(0, (-1, k)).numpy()) for part in (x, y))
    method = "multi-step" if chunked else "single-step"
    learner = braintrace.compile(model, braintrace.D_RTRL, inputs[0, 0], batch_size=B, vjp_method=method)
    states = learner.param_states
    moments = brainstate.State(_no_moments({name: state.value for name, state in states.items()}))

    def loss_of(u: Any, label: Any) -> Any:
        return _jax_loss(learner(braintrace.MultiStepData(u) if chunked else u), label).mean(-1)

    def window(u: Any, label: Any) -> Any:
        grads, losses = learner.etrace_grad(
            u, label, step_fn=loss_of, chunk_size=k if chunked else None, return_value=True
        )
        weights = {name: state.value for name, state in states.items()}
        weights, moments.value = _jax_adam(weights, moments.value, dict(grads), net.lr)
        for name, state in states.items():
            state.value = weights[name]
        return losses.mean()

    run = brainstate.transform.jit(partial(brainstate.transform.for_loop, window))
    return lambda: jax.block_until_ready(run(inputs, labels))[-1]
