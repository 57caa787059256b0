"""The largest Lyapunov exponent, and the search for the gain that gives a wanted one."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from cola_kernels.criticality.probes import Probe, probe, spread_rows
from cola_kernels.criticality.tangent import advance, tangent_parts
from cola_kernels.nn.arguments import Data
from cola_kernels.nn.base import master_dtype
from cola_kernels.nn.online_rnn import OnlineRNN

CHUNK_ROWS = 128
# The least growth of one step. Without it, a step at which every slope is 0 would end the measurement at -inf.
LEAST_GROWTH = 1e-15

SEARCH_ROWS, SEARCH_STEPS = 128, 1024
LEAST_GAIN, MOST_GAIN = 1e-3, 1e3
TOLERANCE = 1e-3  # of the exponent, and of the gain's logarithm


def lyapunov_exponent(net: torch.nn.Module, inputs: Data | PackedSequence, *, lengths: Data | None = None) -> float:
    """The mean growth per step, in nats, of a small change to the state while `inputs` drive the net.

    Below 0 the net forgets, and above 0 it is chaotic. `net` is an OnlineRNN, a ck.RNN or an nn.RNN, and is not
    changed. Memory does not depend on the number of sequences nor, unless the net is bidirectional, on their length.
    """
    view = probe(net)
    return measure(view, *view.read(inputs, lengths))


def init_critical_(
    net: torch.nn.Module, inputs: Data | PackedSequence, target: float = -0.05, *, lengths: Data | None = None
) -> float:
    """Rescales W_hh alone so that the exponent on `inputs` is `target`, and returns the gain, |W_hh|_F / sqrt(H).

    All layers get the same factor. The search reads the first 1,024 steps of up to 128 sequences.
    """
    if not math.isfinite(target):
        raise ValueError(f"target is {target}, expected a finite exponent such as -0.05")
    live = probe(net)
    inputs, lengths = live.read(inputs, lengths)
    rows = spread_rows(lengths, SEARCH_ROWS)
    sample = inputs[:SEARCH_STEPS, rows], lengths[rows].clamp(max=SEARCH_STEPS)
    if not isinstance(net, OnlineRNN) and not all(isinstance(w, torch.nn.Parameter) for w in live.recurrent):
        raise ValueError("W_hh is computed from other tensors, so it cannot be rescaled; remove the parametrisation")

    with torch.no_grad():
        start = float(torch.stack(live.recurrent).double().square().sum(-1).mean().sqrt())
        if not 0 < start < math.inf:
            raise ValueError(f"W_hh has gain {start}, which no factor can change; draw it at random first")
        trial = probe(copy.deepcopy(net))

        def excess(log_gain: float) -> float:
            for scaled, weight in zip(trial.recurrent, live.recurrent, strict=True):
                scaled.copy_(weight * (math.exp(log_gain) / start))
            return measure(trial, *sample) - target

        gain = math.exp(_crossing(excess, target))
        for weight in live.recurrent:
            weight.mul_(gain / start)
    if isinstance(net, OnlineRNN):
        net._gain = gain
    return gain


def _crossing(excess: Callable[[float], float], target: float) -> float:
    """The log gain at which `excess` rises through 0: doubles or halves the gain to bracket it, then bisects."""
    near, value = 0.0, excess(0.0)
    below = value < 0
    step = math.log(2) if below else -math.log(2)
    while ((value := excess(near + step)) < 0) == below:
        near += step
        if not LEAST_GAIN < math.exp(near) < MOST_GAIN:
            advice = "scale the inputs to about 1, or lower the target" if below else "raise the target"
            raise ValueError(
                f"no gain from {LEAST_GAIN:g} to {MOST_GAIN:g} gives the exponent {target:g}: it is "
                f"{value + target:.3g} at gain {math.exp(near):.3g}; {advice}. Nothing was changed"
            )
    low, high = sorted((near, near + step))
    while abs(value := excess(middle := (low + high) / 2)) > TOLERANCE and high - low > TOLERANCE:
        low, high = (middle, high) if value < 0 else (low, middle)
    return middle


@torch.no_grad()
def measure(view: Probe, inputs: Tensor, lengths: Tensor) -> float:
    """A stack's Jacobian is block triangular, so its exponent is the largest of the layers' own."""
    weights = torch.stack(view.recurrent).to(master_dtype(view.recurrent[0].dtype)).mT.contiguous()
    total = torch.zeros(len(weights), dtype=torch.float64)
    with torch.autocast(weights.device.type, enabled=False):
        for rows, steps in zip(inputs.split(CHUNK_ROWS, dim=1), lengths.split(CHUNK_ROWS), strict=True):
            total += _log_growth(view, weights, rows[: int(steps.max())], steps)
    return float(total.nan_to_num(math.inf, math.inf).max()) / int(lengths.sum())


def _log_growth(view: Probe, weights: Tensor, inputs: Tensor, lengths: Tensor) -> Tensor:
    """[N]: the sum over all live steps of these rows."""
    N, H, _ = weights.shape
    shape = (N, len(lengths), tangent_parts(view.neurons) * H)
    vector = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32).to(weights)
    vector /= vector.norm(dim=-1, keepdim=True)
    seed, tangent = vector * LEAST_GROWTH, vector.split(H, dim=-1)

    def push(slopes: Tensor) -> Tensor:
        """Moves `vector` through these steps, and returns each step's growth: [steps, N, B]."""
        growth = weights.new_empty(slopes.shape[1], *shape[:2], 1)
        for slope, norm in zip(slopes.unbind(1), growth, strict=True):
            moved = advance(tangent, torch.bmm(tangent[0], weights), slope, view.neurons)
            torch.add(moved[0] if len(moved) == 1 else torch.cat(moved, dim=-1), seed, out=vector)
            vector.div_(torch.linalg.vector_norm(vector, dim=-1, keepdim=True, out=norm))
        return growth[..., 0]

    total, start = torch.zeros(N, dtype=torch.float64), 0
    for slopes in view.slopes(inputs, lengths) if len(inputs) else ():
        t = torch.arange(start, start + slopes.shape[1], device=lengths.device)[:, None]
        live = t < lengths
        slopes = slopes.where(live[..., None], 1)
        if not start:
            push(slopes)  # uncounted: turns the random vector towards the direction that grows fastest
        total += push(slopes).log().where(live[:, None], 0).sum((0, 2)).cpu()
        start += len(t)
    return total
