"""The cells' forward equations in plain torch, so that autograd gives derivatives which we did not write."""

import math

import torch

from cola_kernels.cells import EGRU, GRU, LIF, LRU, LSTM, ReLU, Tanh

CELLS = {
    "tanh": Tanh(),
    "dense": Tanh(recurrent=False),
    "rlif": LIF(threshold=0.4),
    "radlif": LIF(True, 0.3, surrogate="fast_sigmoid"),
    "zero reset": LIF(True, 0.3, reset="zero", surrogate="arctan", surrogate_width=2),
    "feed-forward": LIF(threshold=0.3, recurrent=False, surrogate="boxcar"),
    "egru": EGRU(),
    "gru": GRU(),
    "lstm": LSTM(),
    "lru": LRU(12),
}


def spike(distance, smooth):
    """A step at 0, with the derivative of `smooth`."""
    soft = smooth(distance)
    return (distance > 0).to(distance) + (soft - soft.detach())


def triangle_integral(d):
    d = d.clamp(-1, 1)
    return d - d * d.abs() / 2


INTEGRALS = {
    "triangle": triangle_integral,
    "boxcar": lambda d: d.clamp(-0.5, 0.5),
    "fast_sigmoid": lambda d: d / (1 + 2 * d.abs()),
    "arctan": lambda d: torch.atan(math.pi * d) / math.pi,
}


def lif(cell, x, before, p):
    lam, beta, a, b = p
    fired, v = before[0].detach(), before[1]
    w = beta * before[2] + a * v + b * fired if cell.adaptive else 0
    v = lam * (v * (1 - fired) if cell.reset == "zero" else v - cell.threshold * fired) + (1 - lam) * (x - w)
    width = cell.surrogate_width
    fires = spike(v - cell.threshold, lambda d: width * INTEGRALS[cell.surrogate](d / width))
    return [fires, v, w][: len(before)]


def step(cell, x, recurrent, before, p):
    """The planes after one step. `x` and `recurrent` hold W_xh u + b and W_hh h for each gate."""
    total = x + recurrent
    match cell:
        case Tanh():
            return [total[0].tanh()]
        case ReLU():
            return [total[0].relu()]
        case LIF():
            return lif(cell, total[0], before, p)
        case EGRU():
            z, f = total[:2].sigmoid()
            v, threshold = z * before[1] + (1 - z) * torch.tanh(x[2] + f * recurrent[2]), p[0].detach()
            speaks = spike(v - threshold, lambda d: 0.7 * triangle_integral(d))
            return [speaks * v, v - speaks.detach() * threshold]
        case GRU():
            r, z = total[:2].sigmoid()
            return [z * before[0] + (1 - z) * torch.tanh(x[2] + r * (recurrent[2] + p[0]))]
        case LSTM():
            c = total[1].sigmoid() * before[1] + total[0].sigmoid() * total[2].tanh()
            return [total[3].sigmoid() * c.tanh(), c]
        case LRU():
            lam = torch.exp(torch.complex(-p[0].exp(), p[1]))
            c = lam * torch.complex(*before) + torch.sqrt(1 - lam.abs() ** 2) * total[0]
            return [c.real, c.imag]


def unrolled(cell, inputs, w_xh, w_hh, bias, p, state=None, resets=None):
    """One direction of one layer: the outputs [T, B, H], and the last state as h and the private planes."""
    B, units = inputs.shape[1], len(w_xh) // cell.gates
    h, *private = state or [inputs.new_zeros(B, n * units) for n in [cell.outputs] + [1] * len(cell.state)]
    outputs = []
    for t, u in enumerate(inputs):
        if resets is not None:
            h, *private = (part * ~resets[t, :, None] for part in (h, *private))
        x = u @ w_xh.T + bias
        recurrent = h @ w_hh.T if cell.has_recurrence else torch.zeros_like(x)
        sums = (torch.stack(part.chunk(cell.gates, 1)) for part in (x, recurrent))
        planes = step(cell, *sums, [*h.chunk(cell.outputs, 1), *private], p)
        h, private = torch.cat(planes[: cell.outputs], 1), planes[cell.outputs :]
        outputs.append(h)
    return torch.stack(outputs), [h, *private]
