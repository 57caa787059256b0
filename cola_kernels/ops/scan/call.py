"""One layer's forward and backward passes: all that happens around a back end's."""

import warnings
from typing import NamedTuple

from torch import Tensor

from cola_kernels.cpu.runtime import claim
from cola_kernels.ops.backends import pick_passes
from cola_kernels.ops.sampling import check_sampled
from cola_kernels.ops.scan.checks import check_stats, checked
from cola_kernels.ops.scan.loss_check import check_loss_suits_cola
from cola_kernels.spec.checks import check_memory
from cola_kernels.spec.scan import Cola, Grads, Incoming, Layer, Passes, Results, Wanted, Weights
from cola_kernels.spec.settings import Settings

# A call whose inputs times its units are fewer than this needs no look at the machine's memory.
LARGE_CALL = 2**22


class Handover:
    """COLA's last step of a chunk, which its backward pass leaves for the next chunk's."""

    def __init__(self, signal: Tensor) -> None:
        self.signal = signal  # [PREV, B, H]
        self.taken = False  # the next chunk has begun


class Options(NamedTuple):
    """How a layer's passes run."""

    backend: str
    cell_key: str  # the cell's config as JSON, which an operator can take
    training: bool
    stats: Tensor | None  # of the whole stack, [layers * directions, GAIN, H]; None for the exact gradient
    depth: int  # which layer of the stack this is
    settings: Settings
    # With traces under COLA: the step before this chunk, and where to leave this chunk's last.
    prev: Tensor | None = None
    handover: Handover | None = None


def forward(layer: Layer, backend: str, keep: bool) -> Results:
    inputs = layer.inputs
    passes, size = pick_passes(backend, inputs.device), inputs.numel()
    if not size:
        return _empty_forward(checked(layer), passes, keep)
    if size * layer.units > LARGE_CALL and inputs.is_cpu:
        _check_room(layer, passes, keep)
    try:
        # Copies on the host would hide a mix of devices from the back end.
        return passes.forward(layer if inputs.is_cpu else checked(layer), keep)
    except ValueError:
        pass  # `checked` names the cause, or mends it
    return passes.forward(checked(layer), keep)


def backward(layer: Layer, options: Options, results: Results, incoming: Incoming, wanted: Wanted) -> Grads:
    if not layer.inputs.numel():
        return _empty_backward(layer, incoming, wanted)
    cell = layer.cell
    if options.training and cell.rate_target[0]:
        incoming = _with_rate_penalty(layer, results.outputs, incoming, options.stats is not None)
    if options.stats is None:
        grads = _run_backward(layer, options, results, incoming, None, wanted)
    else:
        grads = _cola_backward(layer, options, options.stats, results, incoming, wanted)
    if not cell.self_connections:
        for weights in grads.weights or ():
            if weights.w_hh is not None:
                weights.w_hh.fill_diagonal_(0)
    return grads


def allocate(layer: Layer, passes: Passes | None, keep: bool) -> Results:
    """Empty results, of the shapes that `passes` returns."""
    cell, empty, directions = layer.cell, layer.inputs.new_empty, len(layer.weights)
    grid, H = layer.inputs.shape[:-1], cell.outputs * layer.units
    visits = grid[0] if len(grid) == 1 else grid[0] * grid[1]
    width = passes.saved_width(cell, layer.units) if passes is not None and keep else 0
    return Results(
        outputs=empty(*grid, directions * H),
        state=[empty(directions, layer.rows, size) for size in [H] + [layer.units] * len(cell.state)],
        saved=empty(directions, visits, width) if width else None,
        traces=None if layer.traces is None else empty(layer.traces.shape),
    )


def allocate_grads(layer: Layer, wanted: Wanted) -> Grads:
    def fresh(weights: Weights) -> Weights:
        return Weights._make(None if weight is None else weight.new_empty(weight.shape) for weight in weights)

    return Grads(
        layer.inputs.new_empty(layer.inputs.shape) if wanted.inputs else None,
        [part.new_empty(part.shape) for part in layer.state] if wanted.state else None,
        [fresh(weights) for weights in layer.weights] if wanted.weights else None,
    )


def _run_backward(
    layer: Layer, options: Options, results: Results, incoming: Incoming, cola: Cola | None, wanted: Wanted
) -> Grads:
    passes = pick_passes(options.backend, layer.inputs.device)
    try:
        return passes.backward(layer, results, incoming, cola, wanted)
    except ValueError:
        pass  # as in `forward`
    g = None if incoming.outputs is None else incoming.outputs.resolve_neg()
    incoming = Incoming(g, [None if part is None else part.resolve_neg().contiguous() for part in incoming.state])
    saved = None if results.saved is None else results.saved.contiguous()
    return passes.backward(checked(layer), Results(results.outputs.contiguous(), [], saved), incoming, cola, wanted)


def _cola_backward(
    layer: Layer, options: Options, all_stats: Tensor, results: Results, incoming: Incoming, wanted: Wanted
) -> Grads:
    if any(part is not None and part.any() for part in incoming.state[1:]):
        raise RuntimeError(
            f'rule="cola" has no gradient through the final {" and ".join(layer.cell.state)}; '
            'detach the state, or use rule="bptt"'
        )
    directions = len(layer.weights)
    first = options.depth * directions
    stats = all_stats if all_stats.shape[0] == directions else all_stats[first : first + directions]
    check_stats(stats, layer)

    prev = None
    if options.handover is not None and options.prev is not None:
        prev = options.handover.signal.copy_(options.prev)
        if options.handover.taken:
            warnings.warn(
                'with rule="cola" and traces, a chunk\'s backward pass came after the next chunk had begun, so mu is '
                "not fitted across the two; call backward() after each chunk",
                stacklevel=1,
            )
    cola = Cola(stats, options.settings, options.training, prev)
    with claim([all_stats], True):
        check_sampled(all_stats, check_loss_suits_cola, layer, incoming, cola)
        return _run_backward(
            layer, options, results, incoming, cola if cola.track else cola._replace(prev=None), wanted
        )


def _with_rate_penalty(layer: Layer, outputs: Tensor, incoming: Incoming, scored_only: bool) -> Incoming:
    """Adds the gradient of the cell's penalty. COLA takes any gradient for a loss, so there it goes where one is."""
    strength, target = layer.cell.rate_target
    visits = outputs.flatten(0, -2)
    penalty = (visits.mean(0) - target) * (strength / len(visits))
    g = incoming.outputs
    if g is None:
        return incoming if scored_only else incoming._replace(outputs=penalty.expand_as(outputs))
    return incoming._replace(outputs=g + (penalty * g.any(-1, keepdim=True) if scored_only else penalty))


def _check_room(layer: Layer, passes: Passes, keep: bool) -> None:
    width = layer.cell.outputs * layer.units + (passes.saved_width(layer.cell, layer.units) if keep else 0)
    size = layer.inputs.shape[:-1].numel() * len(layer.weights) * width * layer.inputs.itemsize
    check_memory(f"the results for inputs {list(layer.inputs.shape)}", size, "feed fewer steps or rows in a call")


def _empty_forward(layer: Layer, passes: Passes, keep: bool) -> Results:
    results = allocate(layer, passes, keep)
    for index, part in enumerate(results.state):
        part[:] = layer.state[index] if layer.state else 0
    if results.traces is not None and layer.traces is not None:
        results.traces.copy_(layer.traces)
    return results


def _empty_backward(layer: Layer, incoming: Incoming, wanted: Wanted) -> Grads:
    grads = allocate_grads(layer, wanted)
    for part, given in zip(grads.state or (), incoming.state, strict=False):
        part[:] = 0 if given is None else given
    for weight in [weight for weights in grads.weights or () for weight in weights if weight is not None]:
        weight.zero_()
    return grads
