"""Each target has a mean and a log variance. One past the clip gets only a gradient that brings it back."""

import triton
import triton.language as tl

from cola_kernels.gpu.common.tiles import clip, exp
from cola_kernels.spec import losses

MOST_LOG_VARIANCE = tl.constexpr(losses.MOST_LOG_VARIANCE)


@triton.jit
def compare(o: tl.tensor, y: tl.tensor) -> tl.tuple:
    pairs, is_mean = tl.reshape(o, (o.shape[0] // 2, 2, o.shape[1])), tl.arange(0, 2)[None, :, None] == 0
    miss = tl.sum(tl.where(is_mean, pairs - tl.reshape(y, pairs.shape), 0.0), 1)[:, None, :]
    log_variance = clip(pairs, MOST_LOG_VARIANCE)
    by_mean = miss * exp(-tl.sum(tl.where(is_mean, 0.0, log_variance), 1))[:, None, :]
    by_log_variance = (1 - miss * by_mean) * 0.5
    outwards = (pairs - log_variance) * by_log_variance < 0
    gradient = tl.where(is_mean, by_mean, tl.where(outwards, 0.0, by_log_variance))
    return tl.reshape(tl.where(is_mean, miss * by_mean, log_variance) * 0.5, o.shape), tl.reshape(gradient, o.shape)
