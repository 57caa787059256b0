"""EGRU and ConvRNN under autograd, with copies of one of our nets' weights, and their training by BPTT."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, cross_entropy, linear

import cola_kernels as ck


def _trained(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach().clone())


def spike(gap: Tensor, height: float = 1.0) -> Tensor:
    return _Spike.apply(gap, height)


class _Spike(torch.autograd.Function):
    """A step whose slope is taken to be a triangle."""

    @staticmethod
    def forward(ctx, gap: Tensor, height: float) -> Tensor:
        ctx.save_for_backward(gap)
        ctx.height = height
        return (gap > 0).to(gap.dtype)

    @staticmethod
    def backward(ctx, grad: Tensor) -> tuple[Tensor, None]:
        return grad * (1 - ctx.saved_tensors[0].abs()).relu_().mul_(ctx.height), None


class EGRU(nn.Module):
    def __init__(self, net: ck.EGRU, compiled: bool = False) -> None:
        super().__init__()
        self.V, self.W, self.b = map(_trained, net.weight.split([net.hidden_size, net.input_size, 1]))
        self.readout, self.threshold, self.kappa = _trained(net.readout), net.threshold, net.readout_decay
        self.run_step = self.step
        if compiled:
            torch.compiler.reset()  # or a later shape would pass the limit on recompilations and run eagerly
            self.run_step = torch.compile(self.step, dynamic=False)

    def step(self, drive: Tensor, y: Tensor, r: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sizes = [2 * y.shape[1], y.shape[1]]
        (gates, candidate), (recurrent_gates, m) = drive.split(sizes, 1), (y @ self.V).split(sizes, 1)
        z, f = torch.sigmoid(gates + recurrent_gates).chunk(2, 1)
        v = torch.lerp(torch.tanh(torch.addcmul(candidate, f, m)), c, z)
        k = spike(v - self.threshold, 0.7)
        y = k * v
        return y, torch.lerp(y, r, self.kappa), torch.addcmul(v, k, self.threshold, value=-1)

    def forward(self, x: Tensor, state: tuple[Tensor, ...] | None = None) -> Tensor:
        """`state` is y, r and c."""
        # Zeros that are like any later state, so that one compiled graph serves all steps.
        state, traces = state or [x.new_zeros(x.shape[1], len(self.V)).requires_grad_() for _ in range(3)], []
        for drive in linear(x, self.W.T, self.b[0]).unbind():
            state = self.run_step(drive, *state)
            traces.append(state[1])
        return linear(torch.stack(traces), self.readout[:, :-1], self.readout[:, -1])


class ConvRNN(nn.Module):
    """The encoder and the input convolution run once for all steps. `tuned` adds ck.ConvRNN's layout and tanh."""

    def __init__(self, net: ck.ConvRNN, tuned: bool = True) -> None:
        super().__init__()
        kernels = (weight.permute(0, 3, 1, 2) for weight in (net.weight, net.input_weight))
        self.K_hh, self.K_xh, self.b, self.readout = map(_trained, (*kernels, net.bias, net.readout))
        self.encoder, self.steps = copy.deepcopy(net.encoder), net.steps
        self.layout = torch.channels_last if tuned else torch.contiguous_format
        self.tanh = (lambda x: 2 * torch.sigmoid(2 * x) - 1) if tuned else torch.tanh
        self.to(memory_format=self.layout)

    def forward(self, images: Tensor, h: Tensor | None = None) -> Tensor:
        features = self.encoder(images.flatten(0, -4).contiguous(memory_format=self.layout))
        drive, means = conv2d(features, self.K_xh, self.b, padding=1), []
        for now in [drive] * self.steps if images.dim() == 4 else drive.split(images.shape[1]):
            x = now if h is None else now + conv2d(h, self.K_hh, padding=1)
            h = self.tanh(x)
            means.append(h.permute(0, 2, 3, 1).mean((1, 2)))
        return linear(torch.stack(means), self.readout[:, :-1], self.readout[:, -1])


def loss_at_every_step(outputs: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(outputs.flatten(0, 1), y.repeat(len(outputs)))


def bptt(net: ck.EGRU | ck.ConvRNN, x: Tensor, y: Tensor, adam: bool = False, **options: bool) -> Callable[[], None]:
    """One training call with plain SGD, the cheapest optimiser, or with Adam and clipping, as for accuracy."""
    model, x = (EGRU if isinstance(net, ck.EGRU) else ConvRNN)(net, **options), x.float()
    optimiser = (torch.optim.Adam if adam else torch.optim.SGD)(model.parameters(), 1e-3)

    def train() -> None:
        optimiser.zero_grad()
        loss_at_every_step(model(x), y).backward()
        if adam:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()

    return train
