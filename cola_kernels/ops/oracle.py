"""The NumPy reference as a back end."""

from dataclasses import astuple

import numpy as np
import torch
from torch import Tensor

from cola_kernels import reference
from cola_kernels.job import BAD_INPUT, DIVERGED, LIMIT, NORMS, OK, STATE, Batch, Design, Faults, Model, Results
from cola_kernels.ops.faults import check_values


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64 if tensor.is_floating_point() else np.int64)


def _network(design: Design, model: Model) -> reference.Network:
    stats, norms = _array(model.stats), _array(model.norms)
    layers = [
        reference.Layer(
            _array(weight).T,
            reference.LoopGain(*stats[index, :-1]),
            None if model.neurons is None else reference.Neurons(*_array(model.neurons[index])),
        )
        for index, weight in enumerate(model.weights[:-1])
    ]
    mass, error, readout = norms[: len(NORMS)]
    return reference.Network(
        layers,
        _array(model.weights[-1]),
        reference.Norms(mass, error, readout, norms[len(NORMS) :], stats[:, -1]),
        model.settings,
        classes=design.loss == "cross_entropy",
        normalized=design.update == "normalized",
    )


def _learnt(net: reference.Network, dtype: torch.dtype) -> list[Tensor]:
    """The weights, statistics and norms, laid out as in Model."""
    *scalars, pre, signal = astuple(net.norms)
    stats = np.array([[*astuple(layer.gain), row] for layer, row in zip(net.layers, signal, strict=True)])
    arrays = [*(layer.W.T for layer in net.layers), net.readout, stats, np.hstack([scalars, pre])]
    return [torch.tensor(array, dtype=dtype, device="cpu") for array in arrays]


def run(design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    try:
        check_values(batch, design, batch_first=False)
    except ValueError:
        return [BAD_INPUT] * len(models)

    batch, results = batch.per_model(design, len(models)), results.per_model()
    L, kept, B, H = results.state.shape[1:]
    faults = []
    changes: list[tuple[Tensor, Tensor]] = []
    for index, model in enumerate(models):
        inputs, first, *rest = (None if tensor is None else _array(tensor[index]) for tensor in batch[:-1])
        assert inputs is not None
        state = np.zeros((L, len(STATE), B, H))
        state[:, :kept] = 0 if first is None else first
        net = _network(design, model)
        with np.errstate(all="ignore"):
            ran = reference.run(net, state, reference.Sequences(inputs, *rest, per_sequence=batch.per_sequence))
        for tensor, array in zip(results, (state[:, :kept], *ran), strict=True):
            if tensor is not None:
                tensor[index] = torch.as_tensor(np.asarray(array))

        fault = OK
        if results.loss is not None:
            *weights, stats, norms = learnt = _learnt(net, model.stats.dtype)
            finite = all(tensor.isfinite().all() for tensor in (stats, norms, results.loss[index]))
            fault = OK if finite and all(weight.abs().max() <= LIMIT for weight in weights) else DIVERGED
            changes += zip([*model.weights, model.stats, model.norms], learnt, strict=True)
        faults.append(fault)

    if not any(faults):
        for tensor, value in changes:
            tensor.detach().copy_(value)
    return faults
