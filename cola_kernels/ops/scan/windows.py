"""`spec.online`'s back end for the rules "bptt" and "eprop", and for inference, made out of any `Scans`.

It waits for the device once, to read the faults, and not at all while a CUDA graph is captured. So a faulty call runs
to its end on a working copy, which is then dropped.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module

import torch
from torch import Tensor

from cola_kernels.ops.on_device import has_bad_input, is_capturing
from cola_kernels.ops.scan.direction import outputs_in, planes_of
from cola_kernels.ops.scan.window import Window
from cola_kernels.spec.design import STATE, Design
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, OK, Batch, Faults, Model, Results
from cola_kernels.spec.scan import Scans
from cola_kernels.torch_private import tree_leaves

INFERENCE_STEPS = 32


def run(scans: Scans, design: Design, models: list[Model], batch: Batch, results: Results) -> Faults:
    batch, results = batch.per_model(design, len(models)), results.per_model()
    faults, changes = [], []
    with torch.inference_mode(), torch.autocast(results.state.device.type, enabled=False):
        for index, model in enumerate(models):
            own_batch = Batch._make(part[index] if isinstance(part, Tensor) else part for part in batch)
            own_results = Results._make(None if part is None else part[index] for part in results)
            fault, learnt = _run_model(scans, design, model, own_batch, own_results)
            faults.append(fault)
            changes += [(model.tensors[name].detach(), new) for name, new in learnt.items()]
        codes = torch.stack(faults).int()
        kept = ~codes.any()
        for tensor, new in changes:
            torch.where(kept, new, tensor, out=tensor)
    return codes if is_capturing(codes) else codes.tolist()


def _run_model(
    scans: Scans, design: Design, model: Model, batch: Batch, results: Results
) -> tuple[Tensor, dict[str, Tensor]]:
    """The fault's code, and the new values of the tensors that learning changed."""
    bad = has_bad_input(design, batch) | _has_bad_constant(design, model)
    T = len(batch.inputs)
    steps = design.window if batch.targets is not None else INFERENCE_STEPS if results.potentials is None else 1
    only_last = design.sequence_loss == "last" and batch.per_sequence
    only_last = only_last and batch.lengths is None and batch.step_weights is None
    with _workspace(scans, design, model, batch, results, min(steps, T)) as (window, run_window):
        _copy_in(window, model, batch)
        for first in range(0, T, window.steps):
            span = slice(first, min(first + window.steps, T))
            scored = window.learning and (span.stop == T or not only_last)
            _stage(window, model, batch, span)
            run_window(scored)
            _collect(window, results, span, scored)
        _store_state(window, results.state)
        if results.loss is None:
            return torch.where(bad, BAD_INPUT, OK), {}

        divisor = window.weight.where(window.weight > 0, 1)
        results.loss.copy_(window.loss / divisor)
        if results.input_grad is not None:
            results.input_grad.div_(divisor)
        sound = window.optimizer.is_sound() & results.loss.isfinite()
        return torch.where(bad, BAD_INPUT, torch.where(sound, OK, DIVERGED)), window.optimizer.learnt()


class _Replayed:
    """A window with a graph of its scored form, and one of its unscored form."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.replays = import_module("cola_kernels.gpu.common.replay").Captures(window.lr.device)
        tensors = [leaf for leaf in tree_leaves([vars(window), vars(window.optimizer)]) if isinstance(leaf, Tensor)]
        self.nbytes = sum(tensor.nbytes for tensor in tensors)

    def run(self, scored: bool) -> None:
        self.replays.run(torch.inference_mode()(lambda form: self.window.run(bool(form))), int(scored))


@contextmanager
def _workspace(
    scans: Scans, design: Design, model: Model, batch: Batch, results: Results, steps: int
) -> Iterator[tuple[Window, Callable[[bool], None]]]:
    """A window, and the function that runs it. On a GPU both are kept for later calls like this one."""
    device = results.state.device

    def make() -> Window:
        return Window(scans, design, model, batch, results, steps)

    if not _replays_on(device):
        window = make()
        yield window, window.run
        return
    runtime, replay = (import_module(f"cola_kernels.gpu.common.{name}") for name in ("runtime", "replay"))
    given = tuple(part is None for part in (batch.targets, batch.resets, batch.step_weights, *results))
    precision = runtime.cudnn_precision(results.state), torch.backends.cuda.matmul.fp32_precision
    constants = model.settings._replace(lr=0), model.layer_lr_ratios, torch.are_deterministic_algorithms_enabled()
    key = scans, design.key, steps, results.state.shape, results.state.dtype, given, batch.per_sequence
    with (
        runtime.on_device(device),
        replay.borrow((key, precision, constants), device, lambda: _Replayed(make())) as kept,
    ):
        yield kept.window, kept.run


def _replays_on(device: torch.device) -> bool:
    return device.type == "cuda"


def _has_bad_constant(design: Design, model: Model) -> Tensor:
    bad = model.tensors["norms"].new_zeros((), dtype=torch.bool)
    for index, layer in enumerate(design.layers):
        for row, constant in enumerate(layer.cell.constants):
            values = model.tensors["neurons"][index, row, : layer.units]
            bad |= (values.clamp(constant.low, constant.high) != values).any()
    return bad


def _state_parts(window: Window, state: Tensor, index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Views of one layer's h, its private planes, and its traces with the rows first."""
    design, layer = window.design, window.design.layers[index]
    h, own = state[index, STATE.index("h"), :, : layer.outputs], state[index, :, :, : layer.units]
    private = own[len(STATE) : len(STATE) + len(layer.cell.state)]
    return h, private, own[design.planes : design.planes + layer.trace_planes].transpose(0, 1)


def _readout_trace(window: Window, state: Tensor) -> Tensor:
    return state[-1, STATE.index("r"), :, : window.design.layers[-1].outputs]


def _copy_in(window: Window, model: Model, batch: Batch) -> None:
    window.optimizer.copy_in(model)
    torch.arange(1, window.steps + 1, out=window.t[:, 0])
    window.lengths.fill_(len(batch.inputs))
    if batch.lengths is not None:
        window.lengths.clamp_(max=batch.lengths.long())
    if batch.per_sequence and batch.targets is not None:
        window.staged["targets"].copy_(batch.targets)
    window.lr.fill_(model.settings.lr)
    for tensor in (window.loss, window.weight, window.r_planes, *window.planes, *window.traces.values()):
        tensor.zero_()
    if batch.state is None:
        return
    window.r_planes[0] = _readout_trace(window, batch.state)
    for index, layer in enumerate(window.design.layers):
        h, private, traces = _state_parts(window, batch.state, index)
        window.planes[index].copy_(planes_of(layer.cell, h, list(private)))
        if index in window.traces:
            window.traces[index].flatten(1, 2).copy_(traces)


def _stage(window: Window, model: Model, batch: Batch, span: slice) -> None:
    for name, staged in window.staged.items():
        if name != "targets" or not batch.per_sequence:
            staged[: span.stop - span.start] = getattr(batch, name)[span]
    if batch.schedule is not None:
        window.lr.copy_(batch.schedule[span.stop - 1]).mul_(model.settings.lr)


def _collect(window: Window, results: Results, span: slice, scored: bool) -> None:
    count = span.stop - span.start
    if results.outputs is not None:
        results.outputs[span] = window.outputs[:count]
    if results.input_grad is not None and window.input_grad is not None:
        results.input_grad[span].copy_(window.input_grad[:count] if scored else window.input_grad[:count].zero_())
    if results.hidden is not None and window.hidden is not None:
        results.hidden[:, span] = window.hidden[:, :count]
    if results.potentials is not None:  # the window is one step long
        potentials, live = results.potentials[:, span.start].zero_(), window.lengths[:, None] > span.start
        for index, layer in enumerate(window.design.layers):
            if layer.cell.has_potential:
                potentials[index, :, : layer.units] = window.planes[index][layer.cell.outputs].where(live, 0)


def _store_state(window: Window, state: Tensor) -> None:
    state.zero_()
    _readout_trace(window, state).copy_(window.r_planes[0])
    for index, layer in enumerate(window.design.layers):
        h, private, traces = _state_parts(window, state, index)
        h.copy_(outputs_in(layer.cell, window.planes[index]))
        private.copy_(window.planes[index][layer.cell.outputs :])
        if index in window.traces:
            traces.copy_(window.traces[index].flatten(1, 2))
