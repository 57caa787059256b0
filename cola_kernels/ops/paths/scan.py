"""The autograd layers' passes and `teaching_signal` as jobs, which `ChosenPasses` runs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cola_kernels.cells import Cell
from cola_kernels.cpu import scan as cpu
from cola_kernels.gpu.common import runtime
from cola_kernels.gpu.common.tiles import EXACT
from cola_kernels.gpu.scan.scans import TritonScans, eligible
from cola_kernels.ops.paths import choice
from cola_kernels.ops.paths.job import Job, made_up_constants, made_up_weights, trial_rows, uniform
from cola_kernels.ops.scan import oracle
from cola_kernels.ops.scan.products import Products
from cola_kernels.spec.design import GAIN
from cola_kernels.spec.scan import PREV, Cola, Grads, Incoming, Layer, Passes, Results, Signal, Wanted, Weights
from cola_kernels.spec.settings import Settings
from cola_kernels.torch_private import tree_map_only

# Of a made-up layer. No kernel of ours sees the inputs.
INPUTS = 3


class ChosenPasses(NamedTuple):
    backend: str

    def saved_width(self, cell: Cell, units: int) -> int:
        return TritonScans("resident").saved_width(cell, units)

    def forward(self, layer: Layer, keep: bool) -> Results:
        return choice.run(ForwardJob(layer, keep), self.backend, layer, keep)

    def backward(self, layer: Layer, results: Results, incoming: Incoming, cola: Cola | None, wanted: Wanted) -> Grads:
        arguments = layer, results, incoming, cola, wanted
        return choice.run(BackwardJob(layer, incoming, cola, wanted), self.backend, *arguments)

    def signal(self, job: Signal) -> None:
        choice.run(SignalJob(job), self.backend, job)


class LayerJob(Job):
    """What a layer's two passes share."""

    def __init__(self, layer: Layer, *options: Any) -> None:
        like = layer.weights[0].w_xh
        self.layer, self.rows = layer, trial_rows(layer.rows)
        self.device, self.dtype, self.precision = like.device, like.dtype, runtime.coarsest_precision(like)
        self.paths = eligible(layer.cell, layer.units, runtime.cudnn_precision(like))
        absent = tuple(part is None for part in (layer.batch_sizes, layer.traces, *layer.weights[0]))
        sizes = layer.units, self.rows, len(layer.weights)
        self.key = self.name, layer.cell, sizes, self.dtype, self.precision, tuple(self.paths), absent, options

    def values(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype)

    def made_up_layer(self, T: int, random: torch.Generator) -> Layer:
        like, cell, U, B = self.layer, self.layer.cell, self.layer.units, self.rows
        H, sums = cell.outputs * U, cell.gates * U
        weights = []
        for given in like.weights:
            made = Weights(
                w_xh=made_up_weights(cell, INPUTS, (sums, INPUTS), random),
                w_hh=uniform(random, (sums, H)) / H**0.5,
                b_xh=uniform(random, (sums,)) / 2,
                b_hh=uniform(random, (sums,)) / 2,
                constants=made_up_constants(cell, U, random),
            )
            weights.append(Weights._make(None if old is None else new for old, new in zip(given, made, strict=True)))
        state = [uniform(random, (len(weights), B, width), 0, 0.5) for width in [H] + [U] * len(cell.state)]
        inputs, batch_sizes, traces = uniform(random, (T, B, INPUTS)), None, None
        if like.batch_sizes is not None:
            batch_sizes = torch.linspace(B, 1, T, device="cpu").long()
            inputs = inputs.flatten(0, 1)[: int(batch_sizes.sum())]
        if like.traces is not None:
            entries = ((H if cell.has_recurrence else 0) + INPUTS + 1) * cell.gates + len(cell.constants)
            traces = uniform(random, (B, len(cell.traced), entries, U)) / 4
        inputs, state, weights, traces = tree_map_only(Tensor, self.values, (inputs, state, weights, traces))
        return like._replace(
            rows=B, inputs=inputs, batch_sizes=batch_sizes, state=state, weights=weights, traces=traces
        )


class ForwardJob(LayerJob):
    name = "forward"

    def __init__(self, layer: Layer, keep: bool) -> None:
        super().__init__(layer, keep)
        self.keep = keep

    def on_gpu(self, path: str, *arguments: Any) -> Results:
        return Products(TritonScans(path)).forward(*arguments)

    def on_cpu(self, *arguments: Any) -> Results:
        """Each back end saves its own things. NaN in their place keeps the backward pass on the host too."""
        layer, keep = arguments
        results = cpu.forward(layer, False)
        if not keep or not (width := ChosenPasses("auto").saved_width(layer.cell, layer.units)):
            return results
        shape = len(layer.weights), results.outputs.shape[:-1].numel(), width
        return results._replace(saved=results.outputs.new_full(shape, torch.nan))

    def on_reference(self, *arguments: Any) -> Results:
        return Products(oracle).forward(*arguments)

    def make_up(self, steps: int, copies: int, random: torch.Generator, steady: bool = False) -> tuple[Any, ...]:
        return self.made_up_layer(steps, random), self.keep

    def outcome(self, arguments: tuple[Any, ...], returned: Any) -> dict[str, Any]:
        return {} if returned is None else returned._replace(saved=None)._asdict()


class BackwardJob(LayerJob):
    name = "backward"

    def __init__(self, layer: Layer, incoming: Incoming, cola: Cola | None, wanted: Wanted) -> None:
        self.track, self.wanted = None if cola is None else cola.track, wanted
        self.has_g = incoming.outputs is not None
        super().__init__(layer, self.track, self.has_g, wanted.weights)

    def on_gpu(self, path: str, *arguments: Any) -> Grads:
        return Products(TritonScans(path)).backward(*arguments)

    def on_cpu(self, *arguments: Any) -> Grads:
        return _both_passes(cpu, *arguments)

    def on_reference(self, *arguments: Any) -> Grads:
        return _both_passes(Products(oracle), *arguments)

    def make_up(self, steps: int, copies: int, random: torch.Generator, steady: bool = False) -> tuple[Any, ...]:
        layer = self.made_up_layer(steps, random)
        results = ChosenPasses("auto").forward(layer, True)
        g, *g_state = (self.values(uniform(random, like.shape)) for like in (results.outputs, *results.state))
        cola, incoming = None, Incoming(g if self.has_g else None, list(g_state))
        if self.track is not None:
            stats = torch.stack([_made_up_stats(layer.state[0].shape[-1], random) for _ in layer.weights])
            cola = Cola(self.values(stats), Settings(mu_max=0.5 / layer.cell.max_slope), self.track)
            incoming = incoming._replace(state=[g_state[0], *[None] * len(g_state[1:])])
        wanted = Wanted(inputs=True, state=layer.traces is None, weights=self.wanted.weights)
        return layer, results._replace(state=[], traces=None), incoming, cola, wanted

    def outcome(self, arguments: tuple[Any, ...], returned: Any) -> dict[str, Any]:
        cola = arguments[3]
        return {"stats": cola and cola.stats, "gradients": returned}


class SignalJob(Job):
    name = "signal"

    def __init__(self, job: Signal) -> None:
        self.rows, self.units = trial_rows(job.s.shape[0]), job.s.shape[1]
        self.device, self.dtype, self.masked = job.s.device, job.s.dtype, job.scored is not None
        self.paths, self.precision = ["resident"], EXACT.value
        self.key = self.name, self.rows, self.units, self.dtype, self.masked

    def on_gpu(self, path: str, *arguments: Any) -> None:
        TritonScans(path).signal(*arguments)

    def on_cpu(self, *arguments: Any) -> None:
        cpu.signal(*arguments)

    def on_reference(self, *arguments: Any) -> None:
        oracle.signal(*arguments)

    def make_up(self, steps: int, copies: int, random: torch.Generator, steady: bool = False) -> tuple[Any, ...]:
        shape = self.rows, self.units
        prev = uniform(random, (len(PREV), *shape), 0, 1)
        prev[PREV.index("scored")] = 1
        job = Signal(
            s=uniform(random, shape),
            slope=uniform(random, shape, 0, 1),
            stats=_made_up_stats(self.units, random),
            prev=prev,
            scored=None,
            settings=Settings(),
            delta=torch.full(shape, torch.nan, device="cpu"),
            now=torch.full_like(prev, torch.nan),
        )
        job = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, self.dtype), job)
        return (job._replace(scored=job.slope[:, 0] > 0.2) if self.masked else job,)

    def outcome(self, arguments: tuple[Any, ...], returned: Any) -> dict[str, Any]:
        return arguments[0]._asdict()


def _made_up_stats(width: int, random: torch.Generator) -> Tensor:
    return uniform(random, (len(GAIN), width), 0.1, 0.3)


def _both_passes(passes: Passes, layer: Layer, _: Results, *rest: Any) -> Grads:
    """A backward pass that needs nothing from another back end's forward pass."""
    return passes.backward(layer, passes.forward(layer, True), *rest)
