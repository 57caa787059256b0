"""The device, the precision and the launch options that a call runs with."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cola_kernels.gpu.common import tiles
from cola_kernels.gpu.common.tiles import BF16, EXACT, FP16, TF32

INTERPRETED: bool = tiles.INTERPRETED.value
# The interpreter has no bf16 arithmetic, unless the tests add it.
HAS_BF16 = not INTERPRETED
# The interpreter has no limit. It is given an H100's, so that it takes the same paths.
INTERPRETER_PROCESSORS = 132
# Data and results pass through windows of about this size, so memory does not grow with T.
WINDOW_BYTES = 64 * 2**20
OPERAND_TYPES = {BF16.value: torch.bfloat16, FP16.value: torch.float16}


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, in its current stream."""
    if INTERPRETED and device.type == "cpu":
        return np.errstate(all="ignore")  # masked lanes divide by 0
    if device.type != "cuda":
        raise ValueError(
            f'the Triton back end runs on CUDA, but the tensors are on {device}; use .to("cuda") or backend="auto"'
        )
    return nullcontext() if device.index == torch.cuda.current_device() else torch.cuda.device(device)


@cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return INTERPRETER_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def cudnn_precision(like: Tensor) -> int:
    """What nn.RNN's products would have."""
    setting = torch.backends.cudnn.rnn.fp32_precision  # type: ignore[attr-defined]
    return (TF32 if setting == "tf32" and like.dtype == torch.float32 else EXACT).value


def coarsest_precision(like: Tensor) -> int:
    """Of a call that has torch's products as well as ours."""
    is_narrow = torch.backends.cuda.matmul.fp32_precision == "tf32" and like.dtype == torch.float32
    return TF32.value if is_narrow else cudnn_precision(like)


def precision(like: Tensor) -> tuple[int, int]:
    """For the forward products, and for those that carry an error."""
    if like.dtype == torch.float32 and torch.is_autocast_enabled(like.device.type):
        if torch.get_autocast_dtype(like.device.type) == torch.float16:
            return FP16.value, TF32.value
        if HAS_BF16:
            return BF16.value, BF16.value
    return (cudnn_precision(like),) * 2


class Launch(NamedTuple):
    kernel: Any  # as compiled and loaded
    programs: int
    arguments: tuple[Any, ...]


_recordings: ContextVar[tuple[list[Launch], ...]] = ContextVar("recordings", default=())


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Lists this thread's launches, which run as usual."""
    launches: list[Launch] = []
    token = _recordings.set((*_recordings.get(), launches))
    try:
        yield launches
    finally:
        _recordings.reset(token)


def launch(kernel: Any, programs: int, *arguments: Any, warps: int = 4, stages: int = 1, **options: Any) -> None:
    """Grids have one axis, since the others end at 65,535."""
    compiled = kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True, **options)
    for launches in _recordings.get():
        launches.append(Launch(compiled, programs, arguments))


def constant(rows: list[tuple[float, ...]], like: Tensor) -> Tensor:
    """A small table on the device. A CUDA graph cannot hold a copy from ordinary host memory, so there it is filled."""
    if not capturing(like.device):
        return torch.tensor(rows, dtype=like.dtype, device=like.device)
    table = like.new_empty(len(rows), len(rows[0]))
    for column, values in enumerate(zip(*rows, strict=True)):
        table[:, column].fill_(values[0])
        for row, value in enumerate(values):
            if value != values[0]:
                table[row, column].fill_(value)
    return table


def window_steps(most: int, step_bytes: int) -> int:
    return max(1, min(most, WINDOW_BYTES // step_bytes))


def count(size: int, tile: int) -> int:
    """The tiles that cover a size."""
    return -(-size // tile)


def padded(size: int, most: int | None = None) -> int:
    """The side of a tile for a size: a power of two, and at least the 16 that a product needs."""
    side = max(16, 1 << (size - 1).bit_length())
    return side if most is None else min(side, most)


def chunk(size: int, side: int, precision: int) -> int:
    """How much of a product's inner axis a tiled kernel takes at a time, for a result of 16 by `side`."""
    return padded(size, 32 if precision == EXACT else 128 if side <= 32 else 64)
