"""What an autograd layer carries from one chunk of a stream to the next, besides its state."""

import math
from typing import Any

import torch
from torch import Tensor

from cola_kernels.nn.base import master_dtype, public
from cola_kernels.ops.scan import autograd
from cola_kernels.ops.scan.call import Handover, Options
from cola_kernels.spec import design
from cola_kernels.spec.checks import check_memory
from cola_kernels.spec.scan import PREV, Layer, Results
from cola_kernels.torch_private import in_backward_pass


@public
class Traces:
    """Made by a layer's `initial_traces`, and moved on by each call that it is given to.

    Under rule="bptt" it holds each layer's eligibility traces, through which credit reaches back before a chunk.
    Under rule="cola" it holds the last step's teaching signal, so that chunks get the whole sequence's gradient.
    """

    def __init__(self, module: Any, rows: int) -> None:
        if module.bidirectional:
            raise ValueError("a bidirectional layer has no traces, since its reverse direction reads the future")
        shapes, like = _shapes(module, rows), next(module.parameters())
        dtype = master_dtype(like.dtype)
        size = 2 * sum(map(math.prod, shapes)) * dtype.itemsize  # a chunk holds those before it and those after
        check_memory(f"the traces of {rows} rows", size, "use fewer rows, inputs or units")

        self.rule, self.rows, self.made_for = module.rule, rows, _description(module)
        # One for each layer: as spec.scan's Layer.traces, or under COLA as its Cola.prev.
        self.tensors = [like.new_zeros(shape, dtype=dtype) for shape in shapes]
        # A chunk's backward pass writes COLA's signal, perhaps after a reset. So that takes effect at the next chunk.
        self._starting: Tensor | None = None
        self._handovers: list[Handover] = []

    def reset(self, rows: Any = None) -> None:
        """Forgets the past of `rows`, given as indices or as a bool mask; by default, of all. Zero their state too."""
        chosen = torch.zeros(self.rows, dtype=torch.bool, device=self.tensors[0].device)
        if rows is not None and not isinstance(rows, slice):
            rows = torch.as_tensor(rows)
            if rows.dim() > 1 or (rows.is_floating_point() and rows.numel()):
                raise TypeError(f"rows is {rows.dtype} {list(rows.shape)}, expected indices or bool [{self.rows}]")
            rows = rows if rows.dtype in (torch.bool, torch.uint8) else rows.long()
        chosen[slice(None) if rows is None else rows] = True
        if self.rule == "cola":
            self._starting = chosen if self._starting is None else self._starting | chosen
            return
        for tensor in self.tensors:
            if tensor.is_cpu and not torch.compiler.is_compiling():
                tensor[chosen.nonzero()[:, 0]] = 0  # touches those rows alone
            else:
                tensor.masked_fill_(chosen[:, None, None, None], 0)

    def begin_chunk(self, module: Any, rows: int, like: Tensor, continues: bool) -> None:
        """Checks that these traces suit the call. A call without a state starts new sequences."""
        if rows != self.rows:
            raise ValueError(
                f"the traces are of {self.rows} rows, but the input has {rows}; call initial_traces({rows})"
            )
        first = self.tensors[0]
        if self.made_for != _description(module) or first.device != like.device or first.dtype != like.dtype:
            raise ValueError(
                "the traces were made for another layer, rule, device or type; make new ones with layer.initial_traces"
            )
        if not torch.compiler.is_compiling() and in_backward_pass():
            raise RuntimeError(
                "activation checkpointing would move the traces on twice; leave it out, since chunks bound the memory"
            )
        if not continues:
            self.reset()
        if self.rule == "cola":
            for handover in self._handovers:
                handover.taken = True
            self._handovers = []
            if self._starting is not None:
                self.tensors = [tensor.masked_fill(self._starting[:, None], 0) for tensor in self.tensors]
                self._starting = None

    def run(self, layer: Layer, options: Options) -> Results:
        """One layer's chunk."""
        old = self.tensors[options.depth]
        if not old.numel() or not layer.inputs.numel():
            return autograd.run(layer, options)
        if self.rule == "cola":
            self._handovers.append(handover := Handover(torch.zeros_like(old)))
            self.tensors[options.depth] = handover.signal
            return autograd.run(layer, options._replace(prev=old, handover=handover))
        results = autograd.run(layer._replace(traces=old), options)
        assert results.traces is not None
        self.tensors[options.depth] = results.traces
        return results

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handovers": []}


def _description(module: Any) -> tuple[Any, ...]:
    sizes = module.input_size, module.hidden_size, module.num_layers, module.bidirectional
    return module.cell.kernel, module.cell.has_recurrence, module.cell.state, module.rule, *sizes


def _shapes(module: Any, rows: int) -> list[tuple[int, ...]]:
    cell, H = module.cell, module.hidden_size
    if module.rule == "cola":
        return [(len(PREV), rows, H)] * module.num_layers
    layers = [
        design.Layer(cell, inputs, H // cell.outputs) for inputs in [module.input_size] + [H] * (module.num_layers - 1)
    ]
    planes = [layer.weight_shape[0] * cell.gates + len(cell.constants) for layer in layers]
    return [(rows, len(cell.traced), count, H // cell.outputs) for count in planes]
