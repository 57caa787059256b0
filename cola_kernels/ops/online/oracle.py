"""The NumPy reference as a back end."""

import numpy as np
import torch
from torch import Tensor

from cola_kernels import reference
from cola_kernels.ops.online.faults import check_constants, check_values
from cola_kernels.reference import window
from cola_kernels.spec.design import Design
from cola_kernels.spec.losses import LIMIT
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, OK, Batch, Faults, Model, Results


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64 if tensor.is_floating_point() else np.int64)


def _diverged(net: reference.Network, loss: float, dtype: torch.dtype) -> bool:
    largest = torch.finfo(dtype).max
    for spec in net.design.tensors:
        values = net.arrays[spec.name] + (net.arrays.get(f"{spec.name}_lead", 0) if spec.is_weight else 0)
        if not np.abs(values).max() <= (LIMIT if spec.is_weight else largest):
            return True
    return not abs(loss) <= largest


def run(design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    try:
        check_values(batch, design, batch_first=False)
        check_constants(design, models)
    except ValueError:
        return [BAD_INPUT] * len(models)

    batch, results = batch.per_model(design, len(models)), results.per_model()
    learning = batch.targets is not None
    faults, nets = [], []
    for index, model in enumerate(models):
        given = {name: _array(part[index]) for name, part in batch._asdict().items() if isinstance(part, Tensor)}
        state = given.pop("state", np.zeros(results.state.shape[1:]))
        arrays = {spec.name: _array(model.tensors[spec.name]) for spec in design.tensors}
        net = reference.Network(design, arrays, model.settings, model.layer_lr_ratios)
        with np.errstate(all="ignore"):
            loop = window.run if learning and design.rule != "cola" else reference.run
            ran = loop(net, state, reference.Sequences(**given, per_sequence=batch.per_sequence))
            faults.append(DIVERGED if learning and _diverged(net, ran.loss, results.state.dtype) else OK)
        for name, values in (ran._asdict() | {"state": state}).items():
            if (result := getattr(results, name)) is not None:
                result[index] = torch.as_tensor(np.asarray(values))
        nets.append(net)

    if learning and not any(faults):
        for model, net in zip(models, nets, strict=True):
            for name in design.learnt:
                model.tensors[name].detach().copy_(torch.as_tensor(net.arrays[name]))
    return faults
