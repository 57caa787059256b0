"""The public function, which checks its arguments."""

import math

import torch
from torch import Tensor

from cola_kernels.ops.signal import operator
from cola_kernels.spec.design import GAIN
from cola_kernels.spec.scan import PREV, Signal
from cola_kernels.spec.settings import Settings
from cola_kernels.torch_private import is_eager

_DEFAULTS = Settings()


def teaching_signal(
    s: Tensor,
    slope: Tensor,
    stats: Tensor,
    prev: Tensor | None,
    scored: Tensor | None = None,
    *,
    mu_max: float = _DEFAULTS.mu_max,
    rho_alpha: float = _DEFAULTS.rho_alpha,
    rho_mu: float = _DEFAULTS.rho_mu,
    alpha_max: float = _DEFAULTS.alpha_max,
    backend: str = "auto",
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns delta = s / (1 - mu * slope) and the next step's `prev`, then refits alpha and mu in `stats`.

    s, slope: [rows, units]. The gradient of this step's loss by the pre-activations, and the slope of the cell.
    stats: [6, units], float32 or float64, changed in place: S, Q, alpha, SAC, SAA and mu. Start with zeros.
    prev: [4, rows, units], the last step's s, delta, slope and scored. None or zeros where a sequence starts.
    scored: [rows], true where the row has a loss at this step; all rows by default. The others get delta = 0.
    mu_max: must be below 1 / the largest slope.
    out: like `prev` but other memory, to hold both results. s and slope may be its rows 0 and 2, which saves copies.

    The results have the type of `stats` and no gradient. A unit keeps its statistics if they would not be finite.
    """
    if s.dim() != 2:
        raise ValueError(f"s has shape {list(s.shape)}, expected [rows, units]")
    rows, units = s.shape
    if stats.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"stats is {stats.dtype}, expected float32 or float64: the averages are too small for 16 bits")
    if stats.shape != (len(GAIN), units) or not stats.is_contiguous() or stats.requires_grad:
        raise ValueError(
            f"stats has shape {list(stats.shape)}, strides {stats.stride()} and requires_grad={stats.requires_grad}, "
            f"expected a tensor like torch.zeros({len(GAIN)}, {units}), which can be updated in place"
        )
    if not (0 <= rho_alpha < 1 and 0 <= rho_mu < 1 and 0 <= alpha_max < math.inf and 0 <= mu_max < math.inf):
        raise ValueError(
            f"got {rho_alpha=}, {rho_mu=}, {alpha_max=} and {mu_max=}, "
            "expected decays from 0 to less than 1, and finite limits of at least 0"
        )
    dtype, device = stats.dtype, stats.device
    s, slope = _read("s", s, (rows, units), dtype, device), _read("slope", slope, (rows, units), dtype, device)
    if prev is not None:
        prev = _read("prev", prev, (len(PREV), rows, units), dtype, device)
    if scored is not None:
        scored = _read("scored", scored, (rows,), torch.bool, device)
    if out is not None and _read("out", out, (len(PREV), rows, units), dtype, device) is not out:
        raise ValueError(f"out is {out.dtype} with strides {out.stride()}, expected contiguous {dtype} without grad")
    if not is_eager(s):
        delta, now = operator.operator(s, slope, stats, prev, scored, rho_alpha, rho_mu, alpha_max, mu_max, backend)
        return (delta, now) if out is None else (out.copy_(now)[1], out)
    delta, now = operator.allocate(s) if out is None else (out[1], out)
    settings = Settings(rho_alpha=rho_alpha, rho_mu=rho_mu, alpha_max=alpha_max, mu_max=mu_max)
    job = Signal(s=s, slope=slope, stats=stats, prev=prev, scored=scored, settings=settings, delta=delta, now=now)
    operator.execute(job, backend)
    return delta, now


def _read(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected {device} like stats; use {name}.to('{device}')")
    if tensor.requires_grad:
        tensor = tensor.detach()
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()
