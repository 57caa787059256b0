"""Checks COLA's two assumptions against the true signal of backpropagation through time."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cola_kernels.criticality.exponent import measure
from cola_kernels.criticality.probes import OnlineProbe, checked, slopes_of, spread_rows
from cola_kernels.criticality.tangent import advance, tangent_parts
from cola_kernels.nn.arguments import Data
from cola_kernels.nn.online_rnn import OnlineRNN
from cola_kernels.reference import losses
from cola_kernels.spec.online import Batch

# The true signal needs the whole history, so it is taken on a sample.
MOST_ROWS, MOST_STEPS, MOST_CELLS = 128, 4096, 16384
TINY_LR = 1e-8


class Diagnosis(NamedTuple):
    """What `diagnose` returns. A figure that the data leaves undefined is NaN."""

    lyapunov: float  # the largest exponent, in nats per step
    ar1_r2: float  # 1 if each unit's true signal follows from its last value
    evr1: float  # 1 if the units' true signals are proportional to each other
    effective_rank: float  # likewise; at most H
    cosine: float  # between the update that `learn` makes and steepest descent, over all [W_hh W_xh b]
    cosine_mu0: float  # the same with mu = 0, which is one-step truncated BPTT
    mu_at_cap: float  # the share of units with |mu| = mu_max


@torch.inference_mode(False)
def diagnose(
    net: OnlineRNN, inputs: Data, targets: Data, *, lengths: Data | None = None, step_weights: Data | None = None
) -> Diagnosis:
    """How well COLA's assumptions hold for this net on this data. Takes `learn`'s arguments, and changes nothing.

    It reads the first 4,096 steps of up to 128 sequences. A net that has never learnt has its mu fitted to them.
    """
    if not isinstance(net, OnlineRNN):
        raise TypeError(
            f"net is a {type(net).__name__}, expected an OnlineRNN, since the signal depends on the readout; "
            "OnlineRNN.from_torch(rnn, readout) makes one"
        )
    if targets is None:
        raise TypeError("targets is None, expected what `learn` takes; ck.lyapunov_exponent needs none")
    OnlineProbe(net)  # refuses a net that cannot be linearised
    batch = net.read_batch(inputs, None, lengths=lengths, targets=targets, step_weights=step_weights)
    inputs, targets, w, lengths = _sample(net, checked(batch, net.design, net.batch_first))
    net = copy.deepcopy(net).to("cpu", torch.float64)
    net.batch_first, net.backend = False, "auto" if net.backend == "triton" else net.backend
    data = {"inputs": inputs, "targets": targets, "lengths": lengths, "step_weights": w, "return_outputs": False}
    if not net.stats.any():
        net.learn(**data, lr=0)  # type: ignore[arg-type]

    recording = net.record(inputs, lengths=lengths)
    g = (w[..., None] * _error(net, recording.outputs, targets)) @ net.readout[:, :-1].detach()
    true = true_signal(net, slopes_of(net, recording), g)
    gradient = _gradient(net, inputs, recording.hidden, true)
    cosine, cosine_mu0 = (_cosine(gradient, _descent(net, data, mu_max)) for mu_max in (net.mu_max, 0))
    return Diagnosis(
        measure(OnlineProbe(net), inputs, lengths),
        *signal_figures(true, lengths),
        cosine=cosine,
        cosine_mu0=cosine_mu0,
        mu_at_cap=float((net.mu.abs() > net.mu_max * (1 - 1e-6)).double().mean()),
    )


def _cosine(a: Tensor, b: Tensor) -> float:
    return float(a @ b / (a.norm() * b.norm()))


def _descent(net: OnlineRNN, data: dict[str, Any], mu_max: float) -> Tensor:
    """What `learn` takes off the layers' weights, as one vector, at a rate so low that they hardly move meanwhile."""
    net = copy.deepcopy(net)
    net.settings = net.settings._replace(mu_max=mu_max, weight_decay=0.0)
    tensors, names = net.model().tensors, [f"weight_l{layer}" for layer in range(net.num_layers)]
    for name in (*names, "readout") if net.design.averaged else ():
        tensors[f"{name}_lead"].zero_()
    before = [tensors[name].detach().clone() for name in names]
    net.learn(**data, lr=TINY_LR)
    after = [tensors[name].detach() + tensors.get(f"{name}_lead", 0) for name in names]
    return torch.cat([(old - new).flatten() for old, new in zip(before, after, strict=True)])


def _sample(net: OnlineRNN, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Inputs, a target and a weight for every step, and lengths, on the CPU. The padding is made harmless."""
    assert batch.lengths is not None and batch.targets is not None
    T = min(int(batch.lengths.max()), MOST_STEPS)
    rows = spread_rows(batch.lengths, min(MOST_ROWS, MOST_CELLS // T))
    lengths = batch.lengths[rows]
    targets = batch.targets.detach()
    targets = targets[rows].expand(T, len(rows), *net.form.target) if batch.per_sequence else targets[:T, rows]
    if batch.step_weights is None:
        w = net.sequence_weights(T, lengths) if batch.per_sequence else lengths.new_ones(T, len(rows)).double()
    else:
        w = batch.step_weights[:T, rows].detach().double()

    def cleared(values: Tensor) -> Tensor:
        live = torch.arange(T, device=lengths.device)[:, None] < lengths
        return values.masked_fill(~live if values.dim() == 2 else ~live[..., None], 0).cpu()

    return cleared(batch.inputs[:T, rows]), cleared(targets), cleared(w), lengths.clamp(max=T).cpu()


def _error(net: OnlineRNN, outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss's gradient by the outputs; 0 where there is no target."""
    _, error, has_target = losses.compare(net.design.loss, outputs.flatten(0, 1).numpy(), targets.flatten(0, 1).numpy())
    return torch.as_tensor(error * has_target[:, None]).view(outputs.shape)


@torch.enable_grad()
def true_signal(net: OnlineRNN, slopes: Tensor, g: Tensor) -> Tensor:
    """[L, T, B, H]: the loss's gradient by each summed input, given its gradient g by the readout's trace.

    It is the gradient of the linearised net, so spikes enter through their surrogate.
    """
    kicks = torch.zeros_like(slopes, requires_grad=True)
    dh, constants = None, OnlineProbe(net).neurons
    for layer, (layer_kicks, layer_slopes) in enumerate(zip(kicks, slopes, strict=True)):
        hh, xh, _ = (weight.detach() for weight in net.weights(layer))
        neurons = None if constants is None else constants[layer]
        tangent, steps = (torch.zeros_like(g[0]),) * tangent_parts(neurons), []
        for kick, slope in zip(layer_kicks if dh is None else layer_kicks + dh @ xh.T, layer_slopes, strict=True):
            tangent = advance(tangent, torch.addmm(kick, tangent[0], hh.T), slope, neurons)
            steps.append(tangent[0])
        dh = torch.stack(steps)

    kappa = net.readout_decay
    by_h = (1 - kappa) * g
    for t in reversed(range(len(g) - 1) if kappa else ()):
        by_h[t] += kappa * by_h[t + 1]
    return torch.autograd.grad(dh, kicks, by_h)[0]  # type: ignore[arg-type]


def _gradient(net: OnlineRNN, inputs: Tensor, hidden: Tensor, signal: Tensor) -> Tensor:
    """All layers' [W_hh W_xh b] gradients as one vector."""
    parts = []
    for layer, d in enumerate(signal):
        hh = hidden[layer, :-1].flatten(0, 1).T @ d[1:].flatten(0, 1)
        u, d = (hidden[layer - 1] if layer else inputs).flatten(0, 1), d.flatten(0, 1)
        if net.tokens and not layer:
            xh = d.new_zeros(net.input_size, net.hidden_size).index_add_(0, u.long(), d)
        else:
            xh = u.double().T @ d
        parts += [hh if net.design.layers[layer].cell.self_connections else hh.fill_diagonal_(0), xh, d.sum(0)]
    return torch.cat([part.flatten() for part in parts])


def signal_figures(signal: Tensor, lengths: Tensor) -> tuple[float, float, float]:
    """AR(1) R^2, EVR_1 and effective rank of each [T, H] matrix in [L, T, B, H], averaged over layers and rows."""
    t = torch.arange(signal.shape[1])[:, None]
    delta = signal * (t < lengths)[..., None]
    # Three pairs are the fewest that a line does not always fit.
    paired = ((t[1:] < lengths) & (lengths > 3))[..., None]
    x, y = (
        (part - (part * paired).sum(1, keepdim=True) / paired.sum(0).clamp(min=1)) * paired
        for part in (delta[:, :-1], delta[:, 1:])
    )
    explained = ((x * y).sum(1).square() / x.square().sum(1)).nan_to_num(0, 0)
    r2 = explained.sum(-1) / y.square().sum((1, 3))

    power = torch.linalg.svdvals(delta.transpose(1, 2)).square()
    share = power / power.sum(-1, keepdim=True)
    return float(r2.nanmean()), float(share[..., 0].nanmean()), float((1 / share.square().sum(-1)).nanmean())
