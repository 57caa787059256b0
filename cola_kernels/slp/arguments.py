"""Checks of what a `Network` is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cola_kernels.slp.matrices import as_real, to_numpy
from cola_kernels.spec.checks import check_memory


def read_inputs(inputs: Any, sizes: Sequence[int]) -> np.ndarray:
    inputs, width = to_numpy(inputs), sizes[0]
    if inputs.ndim != 2 or inputs.shape[1] != width:
        raise ValueError(f"inputs has shape {list(inputs.shape)}, expected [N, {width}]")
    check_memory("the scores", 4 * len(inputs) * sizes[-1], "pass fewer samples")
    inputs = inputs if inputs.dtype in (bool, np.uint8) else as_real("inputs", inputs)
    # As unsigned integers, NaN and negative numbers are above 1 too, so one pass clears nearly all inputs.
    bits = f"u{inputs.itemsize}"
    if inputs.view(bits).max(initial=0) <= np.ones((), inputs.dtype).view(bits):
        return inputs
    for sample, feature in np.argwhere(~((inputs >= 0) & (inputs <= 1)))[:1]:
        raise ValueError(
            f"inputs[{sample}, {feature}] is {inputs[sample, feature]}, expected a spike probability from 0 to 1; "
            "scale the inputs (pixels by 1 / 255)"
        )
    return inputs


def read_labels(labels: Any, count: int, classes: int) -> np.ndarray:
    labels = read_ids("labels", labels, classes)
    if len(labels) != count:
        raise ValueError(f"labels has {len(labels)} entries, expected {count}, one for each sample")
    return labels


def read_ids(name: str, values: Any, count: int) -> np.ndarray:
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values, expected one for each sample; leave those samples out")
    values = to_numpy(values)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iub"):
        raise ValueError(f"{name} is {values.dtype} of shape {list(values.shape)}, expected integers [N]")
    for place in np.flatnonzero((values < 0) | (values >= count))[:1]:
        raise ValueError(f"{name}[{place}] is {values[place]}, expected 0 to {count - 1}")
    return values.astype(np.int64)


def check_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if not (tensor.shape == shape and tensor.dtype == dtype and not tensor.is_meta and tensor.is_contiguous()):
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}, "
            f"expected contiguous {dtype} {list(shape)}; set it with .copy_()"
        )
