"""Runs a check of values on every call on the CPU, and on a sample of calls where it would wait for a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

PERIOD = 16
_passed = WeakTensorKeyDictionary()


def check_sampled(owner: Tensor, check: Callable[..., None], *arguments: Any) -> None:
    """The sample is the first call with this `owner` and every PERIOD-th after it. One that raises does not count."""
    if owner.is_cpu:
        return check(*arguments)
    if owner.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    count = _passed.get(owner, 0)
    if count % PERIOD == 0:
        check(*arguments)
    _passed[owner] = count + 1
