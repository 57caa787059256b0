"""One view of the supported networks: their recurrent weights, and the slopes of their units along a trajectory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from cola_kernels.cells import LIF, Tanh
from cola_kernels.nn.arguments import Data, Form, as_tensor, make_batch
from cola_kernels.nn.base import master_dtype
from cola_kernels.nn.online_rnn import OnlineRNN
from cola_kernels.nn.recording import Recording
from cola_kernels.ops.online.faults import check_values
from cola_kernels.reference.cells.lif import surrogate
from cola_kernels.spec.design import Design, Layer
from cola_kernels.spec.losses import LIMIT, LOSSES
from cola_kernels.spec.online import Batch

CHUNK_STEPS = 128


def slopes_of(net: OnlineRNN, recording: Recording) -> Tensor:
    """phi' of tanh units, or the surrogate that stands in for a spike's derivative."""
    if recording.potentials is None:
        return 1 - recording.hidden.square()
    cell: Any = net.design.layers[0].cell
    distance = (recording.potentials - cell.threshold).abs() / cell.surrogate_width
    return torch.as_tensor(surrogate(cell.surrogate, distance.numpy(force=True))).to(distance)


def checked(batch: Batch, design: Design, batch_first: bool) -> Batch:
    """Refuses what `learn` would refuse, and an empty batch. The result has lengths, and no graph."""
    inputs = batch.inputs.detach()
    T, B = inputs.shape[:2]
    # The search for a bad value's position takes memory, so clean inputs are left out of it.
    low, high = (0, design.input_size - 1) if design.tokens else (-LIMIT, LIMIT)
    if not inputs.numel() or low <= inputs.amin().item() <= inputs.amax().item() <= high:
        check_values(
            batch._replace(inputs=inputs.new_zeros(()).expand(inputs.shape[:2] if design.tokens else (T, B, 0))),
            design,
            batch_first,
        )
    else:
        check_values(batch, design, batch_first)
    lengths = inputs.new_full((B,), T, dtype=torch.long) if batch.lengths is None else batch.lengths.long()
    if not lengths.any():
        raise ValueError("inputs holds no steps, expected at least one")
    return batch._replace(inputs=inputs, lengths=lengths)


def spread_rows(lengths: Tensor, most: int) -> Tensor:
    """The indices of up to `most` rows that have steps, evenly spaced, since data sets are often sorted."""
    rows = lengths.nonzero()[:, 0]
    count = min(most, len(rows))
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]


class Probe:
    """A network as N recurrences: one for each layer and direction."""

    design: Design
    form: Form
    recurrent: list[Tensor]  # the live W_hh, [post, pre]
    neurons: Tensor | None = None  # [N, 5, H] in a spiking net: each unit's constants, then its threshold

    def read(self, inputs: Any, lengths: Data | None) -> tuple[Tensor, Tensor]:
        """Checked, time-major inputs and their lengths."""
        batch = make_batch(self.form, self.recurrent[0], inputs, None, lengths, None)
        batch = checked(batch, self.design, self.form.batch_first)
        assert batch.lengths is not None
        return batch.inputs, batch.lengths

    def slopes(self, inputs: Tensor, lengths: Tensor) -> Iterator[Tensor]:
        """[N, steps, B, H] for one stretch of time after another, each recurrence in its own order of time."""
        raise NotImplementedError


class OnlineProbe(Probe):
    def __init__(self, net: OnlineRNN) -> None:
        cell = net.design.layers[0].cell
        alike = all(layer.cell == cell and layer.recurrent_rows == net.design.width for layer in net.design.layers)
        if not alike or not (isinstance(cell, Tanh) or (isinstance(cell, LIF) and cell.reset == "subtract")):
            raise ValueError(
                f"the net has cell={net.cell!r} and hidden_size={net.hidden_size}, expected equal recurrent layers of "
                'tanh units, or of LIF units with reset="subtract"; no others are linearised'
            )
        self.net, self.design, self.form = net, net.design, net.form
        if isinstance(cell, LIF) and net.neurons is not None:
            self.neurons = torch.nn.functional.pad(net.neurons, (0, 0, 0, 1), value=cell.threshold)
        self.recurrent = [net.weights(layer).hh for layer in range(net.num_layers)]

    def slopes(self, inputs: Tensor, lengths: Tensor) -> Iterator[Tensor]:
        state, time = None, int(self.form.batch_first)
        for start in range(0, len(inputs), CHUNK_STEPS):
            chunk = inputs[start : start + CHUNK_STEPS]
            left = (lengths - start).clamp(0, len(chunk))
            recording = self.net.record(chunk.transpose(0, time), state, lengths=left)
            state = recording.state
            yield slopes_of(self.net, recording).transpose(1, 1 + time)


class TorchProbe(Probe):
    """nn.RNN and its drop-in. They show only their top layer, so the layers are run here, without dropout."""

    def __init__(self, net: Any) -> None:
        self.net, self.directions = net, 1 + net.bidirectional
        suffixes = ("", "_reverse")[: self.directions]
        self.names = [f"l{layer}{suffix}" for layer in range(net.num_layers) for suffix in suffixes]
        self.recurrent = [getattr(net, f"weight_hh_{name}") for name in self.names]
        self.design = Design((Layer(Tanh(), net.input_size, net.hidden_size),), 1, LOSSES["mse"])
        self.form = Form((net.input_size,), (), (), net.batch_first)

    def read(self, inputs: Any, lengths: Data | None) -> tuple[Tensor, Tensor]:
        if isinstance(inputs, PackedSequence):
            inputs, lengths = pad_packed_sequence(inputs, self.form.batch_first)
        inputs = as_tensor("inputs", inputs, self.recurrent[0].device)
        return super().read(inputs.unsqueeze(1 - self.form.batch_first) if inputs.dim() == 2 else inputs, lengths)

    def slopes(self, inputs: Tensor, lengths: Tensor) -> Iterator[Tensor]:
        dtype, relu = master_dtype(self.recurrent[0].dtype), self.net.nonlinearity == "relu"
        states = list(inputs.new_zeros(len(self.names), len(lengths), self.design.width, dtype=dtype))
        size = len(inputs) if self.net.bidirectional else CHUNK_STEPS  # the reverse direction starts at the end
        for start in range(0, len(inputs), size):
            chunk = inputs[start : start + size].to(dtype)
            t = torch.arange(start, start + len(chunk), device=chunk.device)[:, None]
            below = [chunk.where((t < lengths)[..., None], 0)]
            mirror = (lengths - 1 - t).where(t < lengths, t), torch.arange(len(lengths), device=chunk.device)
            hidden = []
            for index, name in enumerate(self.names):
                reverse = index % self.directions
                if not reverse:
                    u, below = torch.cat(below, dim=-1), []
                hidden.append(self._run(name, u[mirror] if reverse else u, states[index], relu))
                states[index] = hidden[-1][-1]
                below.append(hidden[-1][mirror] if reverse else hidden[-1])
            h = torch.stack(hidden)
            # h * 0 is NaN where a ReLU net has overflowed, which must not pass for silence.
            yield (h > 0) + h * 0 if relu else 1 - h.square()

    def _run(self, name: str, u: Tensor, h: Tensor, relu: bool) -> Tensor:
        def part(kind: str) -> Tensor:
            return getattr(self.net, f"{kind}_{name}").to(u.dtype)

        x = torch.nn.functional.linear(
            u, part("weight_ih"), part("bias_ih") + part("bias_hh") if self.net.bias else None
        )
        weight = part("weight_hh").T
        for step in x:
            h = step.addmm_(h, weight).relu_() if relu else step.addmm_(h, weight).tanh_()
        return x


def probe(net: torch.nn.Module) -> Probe:
    if isinstance(net, OnlineRNN):
        return OnlineProbe(net)
    if hasattr(net, "weight_hh_l0") and hasattr(net, "nonlinearity"):
        return TorchProbe(net)
    raise TypeError(f"net is a {type(net).__name__}, expected one OnlineRNN, ck.RNN or torch.nn.RNN")
