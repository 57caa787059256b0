"""Spiking nets as graphs of the Neuromorphic Intermediate Representation (Pedersen et al., 2024).

NIR's LIF node follows tau dv/dt = -v + r I. One Euler step of dt gives v = lam v + (r dt / tau) I, with
lam = 1 - dt / tau. Importers expect r dt / tau = 1, so each unit's factor 1 - lam goes into its weights.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cola_kernels import cells
from cola_kernels.nn.online_rnn import OnlineRNN
from cola_kernels.nn.recurrent import Recurrent
from cola_kernels.spec.checks import check_number

_EXPORTS = 'Nets export whose cells are all ck.cells.LIF(adaptive=False, reset="zero"), with any other options'
_LEAST_LEAK = 1e-12  # of 1 - lam, so that tau stays finite


class _Spiking(NamedTuple):
    """One layer, with its weights in torch's [post, pre] order."""

    threshold: float
    lam: Tensor
    w_xh: Tensor
    w_hh: Tensor | None
    bias: Tensor | None


def to_nir(net: nn.Module | Sequence[nn.Module], *, dt: float = 1e-4, integrator: bool = False) -> Any:
    """A `nir.NIRGraph` that computes what `net` does with learning off. `nir.write` saves it.

    net: an OnlineRNN, a Recurrent, or a list of Recurrent, nn.Linear and nn.Dropout layers in the order they run.
    dt: the seconds that a step stands for. snnTorch's importer assumes the default.
    integrator: make an OnlineRNN's leaky readout an LI node, which snnTorch lacks, instead of a loop of linear nodes.
    """
    try:
        import nir
    except ImportError as error:
        raise ImportError('ck.to_nir needs the nir package: pip install "cola-kernels[nir]"') from error

    dt = check_number("dt", dt, 1e-12, 1e6)
    chain: list[Any] = []
    for module in net if isinstance(net, Sequence | nn.ModuleList | nn.Sequential) else [net]:
        if isinstance(module, OnlineRNN | Recurrent):
            for layer in _online_layers(module) if isinstance(module, OnlineRNN) else _recurrent_layers(module):
                chain += _spiking_nodes(nir, layer, dt)
        elif isinstance(module, nn.Linear):
            chain.append(_linear_node(nir, module.weight, module.bias))
        elif not isinstance(module, nn.Dropout):
            raise TypeError(
                f"cannot export a {type(module).__name__}, expected an OnlineRNN, a Recurrent, or a list of Recurrent, "
                f"nn.Linear and nn.Dropout layers. {_EXPORTS}"
            )
        if isinstance(module, OnlineRNN):
            chain += _readout_nodes(nir, module, dt, integrator)
    if not chain:
        raise ValueError("there is no layer to export")
    # A file lists nodes by name, and snnTorch's importer needs them in the order in which they run.
    return _graph(nir, {f"node{index:03}_{type(node).__name__.lower()}": node for index, node in enumerate(chain)}, [])


def _check_exports(cell: cells.Cell, index: int) -> None:
    if not cell.has_potential:
        raise ValueError(f"layer {index} has the cell {type(cell).__name__}, for which NIR has no node. {_EXPORTS}")
    lacks = ["adaptation (adaptive=True)"] if len(cell.state) > 1 else []
    if cells.RESETS[int(cell.options()["reset"])] != "zero":
        lacks.append('a reset by subtraction (reset="subtract")')
    if lacks:
        raise ValueError(f"layer {index} has {' and '.join(lacks)}, which NIR's LIF node lacks. {_EXPORTS}")


def _online_layers(net: OnlineRNN) -> list[_Spiking]:
    layers = []
    for index, layer in enumerate(net.design.layers):
        _check_exports(layer.cell, index)
        assert net.neurons is not None
        hh, xh, bias = net.weights(index)
        lam, threshold = net.neurons[index, 0, : layer.units], layer.cell.options()["threshold"]
        w_hh = hh if layer.cell.has_recurrence else None
        layers.append(_Spiking(threshold=threshold, lam=lam, w_xh=xh, w_hh=w_hh, bias=bias))
    return layers


def _recurrent_layers(layer: Recurrent) -> list[_Spiking]:
    _check_exports(layer.cell, 0)
    if layer.bidirectional:
        raise ValueError("a bidirectional layer reads the future, which NIR cannot express; use bidirectional=False")
    threshold = layer.cell.options()["threshold"]
    return [
        _Spiking(threshold=threshold, lam=layer.constants(index)["lam"], w_xh=own.w_xh, w_hh=own.w_hh, bias=own.b_xh)
        for index, own in enumerate(layer.direction_weights())
    ]


def _spiking_nodes(nir: Any, layer: _Spiking, dt: float) -> list[Any]:
    leak = (1 - layer.lam.detach().double()).clamp(min=_LEAST_LEAK)
    if not (leak <= 1).all():
        raise ValueError("a unit's constant lam is not within 0 to 1")
    zeros = _array(torch.zeros_like(leak))
    neurons = nir.LIF(
        tau=_array(dt / leak), r=_array(1 / leak), v_leak=zeros, v_threshold=zeros + layer.threshold, v_reset=zeros
    )
    synapses = _linear_node(nir, leak[:, None] * layer.w_xh, None if layer.bias is None else leak * layer.bias)
    if layer.w_hh is None:
        return [synapses, neurons]
    return [synapses, _loop(nir, "lif", neurons, _linear_node(nir, leak[:, None] * layer.w_hh, None))]


def _readout_nodes(nir: Any, net: OnlineRNN, dt: float, integrator: bool) -> list[Any]:
    """The leaky trace commutes with the weights, so it runs on the K outputs. The bias comes after it."""
    weight, bias, kappa = net.readout[:, :-1], net.readout[:, -1], net.readout_decay
    if not kappa:
        return [_linear_node(nir, weight, bias)]
    identity, ones = torch.eye(len(weight)), np.ones(len(weight), np.float32)
    if integrator:
        trace = nir.LI(tau=ones * dt / (1 - kappa), r=ones / (1 - kappa), v_leak=0 * ones)
    else:
        trace = _loop(nir, "leaky_sum", _linear_node(nir, identity, None), _linear_node(nir, kappa * identity, None))
    return [_linear_node(nir, (1 - kappa) * weight, None), trace, _linear_node(nir, identity, bias)]


def _linear_node(nir: Any, weight: Tensor, bias: Tensor | None) -> Any:
    return nir.Linear(_array(weight)) if bias is None else nir.Affine(_array(weight), _array(bias))


def _loop(nir: Any, name: str, node: Any, feedback: Any) -> Any:
    """A graph of its own, since snnTorch's importer miswires a loop that it finds in the outer one."""
    return _graph(nir, {name: node}, [(name, "recurrent"), ("recurrent", name)], recurrent=feedback)


def _graph(nir: Any, chain: dict[str, Any], more_edges: list[tuple[str, str]], **more_nodes: Any) -> Any:
    """`chain` runs from the graph's input to its output."""
    first, *_ = chain.values()
    *_, last = chain.values()
    ends = nir.Input(first.input_type["input"]), nir.Output(last.output_type["output"])
    nodes = {"input": ends[0], **chain, **more_nodes, "output": ends[1]}
    return nir.NIRGraph(nodes, [*pairwise(["input", *chain, "output"]), *more_edges])


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32).numpy().copy()
