"""`cola_kernels::teaching_signal`, and the work that an eager call shares with it."""

from typing import Any

import torch
from torch import Tensor

from cola_kernels.cpu.runtime import claim
from cola_kernels.ops.backends import pick_passes
from cola_kernels.ops.sampling import check_sampled
from cola_kernels.spec.scan import PREV, Signal
from cola_kernels.spec.settings import Settings


def allocate(s: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """delta, and the next step's `prev`."""
    return s.new_empty(*s.shape), s.new_empty(len(PREV), *s.shape)


def execute(job: Signal, backend: str) -> None:
    passes = pick_passes(backend, job.s.device)
    if job.s.numel():
        check_sampled(job.stats, _check_slope, job)
        with claim([job.stats], True):
            passes.signal(job)
        torch.autograd.graph.increment_version((job.stats, job.now))


def _check_slope(job: Signal) -> None:
    """A slope that is not finite passes, as an overflow under a GradScaler must."""
    least, most = job.slope.aminmax()
    if least.item() * job.settings.mu_max > -1 and most.item() * job.settings.mu_max < 1:
        return
    slopes = job.slope if job.scored is None else job.slope * job.scored[:, None]
    steepest = slopes.nan_to_num(0, 0, 0).abs().max().item()
    if steepest * job.settings.mu_max >= 1:
        raise ValueError(
            f"a slope is {steepest:g} in size and mu_max is {job.settings.mu_max:g}, so 1 - mu * slope could reach 0; "
            f"pass mu_max below {1 / steepest:g}. Nothing was changed"
        )


def _operator(
    s: Tensor,
    slope: Tensor,
    stats: Tensor,
    prev: Tensor | None,
    scored: Tensor | None,
    rho_alpha: float,
    rho_mu: float,
    alpha_max: float,
    mu_max: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    delta, now = allocate(s)
    settings = Settings(rho_alpha=rho_alpha, rho_mu=rho_mu, alpha_max=alpha_max, mu_max=mu_max)
    job = Signal(s=s, slope=slope, stats=stats, prev=prev, scored=scored, settings=settings, delta=delta, now=now)
    execute(job, backend)
    return delta, now


operator = torch.library.custom_op(
    "cola_kernels::teaching_signal", _operator, mutates_args=("stats",), tags=(torch.Tag.needs_contiguous_strides,)
)
operator.register_fake(allocate)
