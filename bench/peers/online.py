"""What a user would otherwise run in place of OnlineRNN.learn.

Each builder takes inputs [T, B, D], class ids [T, B], H and K, and returns a function that trains on them once. The
COLA peers use the paper's plain update, which is the cheapest, and have no masks and no checks.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import cola_kernels as ck

LR = 0.01
RHO_ALPHA, RHO_MU, ALPHA_MAX, MU_MAX, EPS = 0.995, 0.98, 0.99, 0.9, 1e-30


def cola_step(xp: Any, softmax: Callable[[Any], Any], carry: tuple[Any, ...], u: Any, onehot: Any) -> tuple[Any, Any]:
    """One step of the rule, in the array library `xp`. Weights are [pre, post]."""
    W_hh, W_xh, b, W_hy, b_y, S, Q, SAC, SAA, mu, h_prev, s_prev, delta_prev, slope_prev = carry
    h = xp.tanh(h_prev @ W_hh + u @ W_xh + b)
    o = h @ W_hy + b_y
    e = softmax(o) - onehot
    slope = 1 - h * h
    s = slope * (e @ W_hy.T)
    delta = s / (1 - mu * slope)

    S = RHO_ALPHA * S + (1 - RHO_ALPHA) * (delta * delta_prev).mean(0)
    Q = RHO_ALPHA * Q + (1 - RHO_ALPHA) * (delta_prev * delta_prev).mean(0)
    alpha = xp.clip(S / (Q + EPS), -ALPHA_MAX, ALPHA_MAX)
    A, C = alpha * slope * s_prev - slope_prev * s, alpha * s_prev - s
    SAC = RHO_MU * SAC + (1 - RHO_MU) * (A * C).mean(0)
    SAA = RHO_MU * SAA + (1 - RHO_MU) * (A * A).mean(0)
    mu = xp.clip(SAC / (SAA + EPS), -MU_MAX, MU_MAX)

    d, e = LR / len(u) * delta, LR / len(u) * e
    if xp is torch and not torch.compiler.is_compiling():  # eager torch is fastest in place
        W_hh, W_xh, W_hy = (W.addmm_(z.T, g, alpha=-1) for W, z, g in [(W_hh, h_prev, d), (W_xh, u, d), (W_hy, h, e)])
    else:
        W_hh, W_xh, W_hy = W_hh - h_prev.T @ d, W_xh - u.T @ d, W_hy - h.T @ e
    return (W_hh, W_xh, b - d.sum(0), W_hy, b_y - e.sum(0), S, Q, SAC, SAA, mu, h, s, delta, slope), o


torch_step = partial(cola_step, torch, partial(torch.softmax, dim=-1))


def first_carry(net: ck.OnlineRNN, rows: int) -> tuple[Tensor, ...]:
    """The net's weights, then zeros for the statistics and the state."""
    hh, xh, bias = net.weights()
    weights = hh.T, xh.T, bias, net.readout[:, :-1].T, net.readout[:, -1]
    zeros = [bias.new_zeros(shape) for shape in [bias.shape] * 5 + [(rows, len(bias))] * 4]
    return *(weight.clone(memory_format=torch.contiguous_format) for weight in weights), *zeros


def _start(x: Tensor, y: Tensor, H: int, K: int) -> tuple[tuple[Tensor, ...], Tensor]:
    net = ck.OnlineRNN(x.shape[2], H, K, device=x.device)
    return first_carry(net, x.shape[1]), torch.nn.functional.one_hot(y, K).float()


def torch_loop(x: Tensor, y: Tensor, H: int, K: int, step: Callable[..., Any] = torch_step) -> Callable[[], Any]:
    carry, onehot = _start(x, y, H, K)
    steps = list(zip(x, onehot, strict=True))

    @torch.inference_mode(step is torch_step)
    def train() -> None:
        nonlocal carry
        for u, target in steps:
            carry, _ = step(carry, u, target)

    return train


def compiled_loop(x: Tensor, y: Tensor, H: int, K: int, **options: Any) -> Callable[[], Any]:
    torch.compiler.reset()
    return torch_loop(x, y, H, K, torch.compile(torch_step, fullgraph=True, dynamic=False, **options))


@cache
def jitted_scan(unroll: int) -> Callable[..., Any]:
    import jax

    def step(carry: Any, data: Any) -> Any:
        return cola_step(jax.numpy, jax.nn.softmax, carry, *data)

    return jax.jit(lambda carry, x, onehot: jax.lax.scan(step, carry, (x, onehot), unroll=unroll), donate_argnums=0)


def jax_scan(x: Tensor, y: Tensor, H: int, K: int, unroll: int = 1) -> Callable[[], Any]:
    import jax

    carry, onehot, inputs = jax.tree.map(lambda t: jax.numpy.array(t.cpu().numpy()), (*_start(x, y, H, K), x))

    def train() -> None:
        nonlocal carry
        carry, _ = jax.block_until_ready(jitted_scan(unroll)(carry, inputs, onehot))

    return train


def bptt(x: Tensor, y: Tensor, H: int, K: int) -> Callable[[], Any]:
    """nn.RNN and a linear head: forward, backward and one SGD step for the whole sequence."""
    rnn, head = torch.nn.RNN(x.shape[2], H).to(x), torch.nn.Linear(H, K).to(x)
    optimizer = torch.optim.SGD([*rnn.parameters(), *head.parameters()], lr=LR)

    def train() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(head(rnn(x)[0]).flatten(0, 1), y.flatten()).backward()
        optimizer.step()

    return train
