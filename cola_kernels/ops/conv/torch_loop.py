"""The back end for a user's own encoder, and for the GPU: a time loop on torch's convolutions.

It waits for the device only before its first step, and not at all while a CUDA graph is captured. So a row that is past
its length keeps running, unscored, and a faulty call runs to its end and is then undone on the device.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cola_kernels.ops.conv.encoders import averaged_tensors, for_inference
from cola_kernels.ops.conv.step_size import Pace, Rows
from cola_kernels.ops.conv.torch_cell import Cell, Showing, State
from cola_kernels.ops.conv.trainer import Trainer
from cola_kernels.ops.on_device import has_bad_input, is_capturing, snapshot_share
from cola_kernels.spec.conv import WEIGHTS, ConvModel
from cola_kernels.spec.design import GAIN
from cola_kernels.spec.losses import LIMIT
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, OK, Batch, Results


def run(
    model: ConvModel, batch: Batch, images: Tensor, results: Results, encoder: nn.Module, backend: str
) -> int | Tensor:
    """The fault's code may still be on the device."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(images.device.type, enabled=False):
        bad = has_bad_input(model.head, batch, images)
        if not is_capturing(images) and bad:
            return BAD_INPUT
        loop = _Loop(model, batch, images.detach(), results, backend)
        if batch.targets is None:
            loop.infer(for_inference(encoder))
            return torch.where(bad, BAD_INPUT, OK)

        weights = [*(model.tensors[name] for name in WEIGHTS), *encoder.parameters()]
        sums = [model.tensors[name] for name in ("stats", "norms", "encoder_norms")]
        before = {tensor: tensor.clone() for tensor in (*model.tensors.values(), *weights, *encoder.buffers())}
        try:
            weight = loop.learn(encoder)
            sound = [(tensor.abs() <= LIMIT).all() for tensor in weights]
            sound += [tensor.isfinite().all() for tensor in (*sums, results.loss) if tensor is not None]
            fault = torch.where(bad, BAD_INPUT, torch.where(torch.stack(sound).all(), OK, DIVERGED))
            kept = (fault == OK) & (weight > 0)
            for tensor, values in before.items():
                tensor.copy_(tensor.where(kept, values))
        except BaseException:
            for tensor, values in before.items():
                tensor.copy_(values)
            raise
        return fault


class _Average:
    """Moves the weights from their averages to where learning left them, and back."""

    def __init__(self, model: ConvModel, encoder: nn.Module) -> None:
        self.norms = model.tensors["norms"]
        pairs: list[tuple[Tensor, Tensor]] = []
        if model.head.averaged:
            names = [name for name in WEIGHTS if name != "readout" or model.settings.readout_lr_ratio]
            pairs += [(model.tensors[name], model.tensors[f"{name}_lead"]) for name in names]
            tensors = averaged_tensors(encoder)
            leads = model.tensors["encoder_lead"].split([tensor.numel() for tensor in tensors]) if tensors else ()
            for tensor, lead in zip(tensors, leads, strict=True):
                if not isinstance(tensor, nn.Parameter) or (tensor.requires_grad and model.encoder_lr_ratio):
                    pairs.append((tensor, lead.view_as(tensor)))
        self.parts = [(weight, lead, weight.clone()) for weight, lead in pairs]
        for weight, lead in pairs:
            weight.add_(lead)

    def count_update(self, counts: Tensor) -> None:
        if self.parts:
            share = snapshot_share(self.norms, counts)
            for weight, _, average in self.parts:
                average.lerp_(weight, share)

    def stop_learning(self) -> None:
        for weight, lead, average in self.parts:
            lead.copy_(weight - average)
            weight.copy_(average)


class _Loop:
    def __init__(self, model: ConvModel, batch: Batch, images: Tensor, results: Results, backend: str) -> None:
        self.model, self.batch, self.images, self.results = model, batch, images, results
        self.cell, self.still = Cell(model, backend), images.dim() == 4
        self.T, self.B = batch.inputs.shape[:2]
        self.lengths = None if batch.lengths is None else batch.lengths.long()
        self.host_lengths = None if self.lengths is None or is_capturing(images) else self.lengths.tolist()
        self.longest_first = None if self.lengths is None else self.lengths.argsort(descending=True, stable=True)
        given = results.state.new_zeros(()).expand_as(results.state) if batch.state is None else batch.state.detach()
        planes = given.movedim(3, 1)
        self.state = State(planes[0], planes[1, :, :1, :1], planes[2:])

    def infer(self, encoder: nn.Module) -> None:
        for t in self._steps():
            if t == 0 or not self.still:
                self.cell.show(self._padded(encoder(self._images(t))))
            state, o = self.cell.forward(self.state)
            self._end_step(t, state, o)
        unscored = self.state._replace(signal=self.state.signal.new_zeros(()))
        self.state = unscored if self.lengths is None else unscored.where(self._live(0), self.state)
        self._store_state()

    def learn(self, encoder: nn.Module) -> Tensor:
        """Returns the sum of the step weights."""
        model, batch, results, like = self.model, self.batch, self.results, self.cell.norms
        if self.lengths is not None and self.host_lengths is None:
            _refuse_batch_statistics(encoder)
        learns, input_grad = bool(model.encoder_lr_ratio), results.input_grad is not None
        trainer = Trainer(encoder, model.tensors["encoder_norms"], learns, input_grad)
        average, showing = _Average(model, encoder), None
        self.cell.stats[GAIN.index("mu")].clamp_(-model.settings.mu_max, model.settings.mu_max)
        loss, weight = like.new_zeros(()), like.new_zeros(())
        targets: Any = batch.targets
        for t in self._steps():
            if t == 0 or not self.still:
                self.cell.show(self._padded(trainer.forward(self._images(t))))
            state, o = self.cell.forward(self.state)
            w = like.new_ones(self.B) if batch.step_weights is None else batch.step_weights[t].to(like.dtype)
            w = w if self.lengths is None else w.where(self._live(t), 0)
            lr = model.settings.lr * (1 if batch.schedule is None else batch.schedule[t].to(like.dtype))
            y = targets if batch.per_sequence else targets[t]
            state, step_loss, shown = self.cell.learn(self.state.h, state, o, y, w, lr)
            loss, weight = loss + step_loss, weight + shown.w.sum()
            self._end_step(t, state, o)
            if self.still:
                showing = shown if showing is None else showing.add(shown)
            else:
                self._end_showing(t, shown, trainer, average)
        if showing is not None:
            self._end_showing(0, showing, trainer, average)
        average.stop_learning()
        self._store_state()
        divisor = weight.where(weight > 0, 1)
        results.loss.copy_(loss / divisor)  # type: ignore[union-attr]
        if results.input_grad is not None:
            results.input_grad.div_(divisor)
        return weight

    def _steps(self) -> Iterator[int]:
        """Starts new sequences before each step, and writes zeros for the steps that no row takes."""
        steps = self.T if self.host_lengths is None else max(self.host_lengths)
        for t in range(steps):
            if self.batch.resets is not None:
                self.state = self.state.where(~(self.batch.resets[t] & self._live(t)), None)
            self.cell.at_rest = t == 0 and self.batch.state is None
            yield t
        if self.results.outputs is not None:
            self.results.outputs[steps:].zero_()

    def _live(self, t: int) -> Tensor:
        return self.images.new_ones(self.B, dtype=torch.bool) if self.lengths is None else self.lengths > t

    def _images(self, t: int) -> Tensor:
        """A copy for the encoder. It leaves out the padding, which would spoil batch statistics, or else zeroes it."""
        images = (self.images if self.still else self.images[t]).to(self.cell.norms.dtype)
        self.shown_rows = None
        if self.host_lengths is not None and self.longest_first is not None:
            self.shown_rows = self.longest_first[: sum(length > t for length in self.host_lengths)]
            images = images[self.shown_rows]
        elif self.lengths is not None:
            images = images.where(self._live(t).view(-1, 1, 1, 1), 0)
        return images.clone(memory_format=torch.channels_last)

    def _padded(self, values: Tensor) -> Tensor:
        """From the rows that the encoder was shown to all of them."""
        if self.shown_rows is None:
            return values
        return values.new_zeros(self.B, *values.shape[1:]).index_copy_(0, self.shown_rows, values)

    def _end_step(self, t: int, state: State, o: Tensor) -> None:
        if self.lengths is not None:
            state, o = state.where(self._live(t), self.state), o.where(self._live(t)[:, None], 0)
        self.state = state
        if self.results.outputs is not None:
            self.results.outputs[t] = o

    def _end_showing(self, t: int, showing: Showing, trainer: Trainer, average: _Average) -> None:
        """The encoder learns the mean signal. A showing is one update for the average."""
        grad = self.cell.end_showing(showing, trainer.needs_gradient)
        if trainer.needs_gradient:
            count, w = showing.count.clamp(min=1), showing.w
            if self.shown_rows is not None:
                grad, w = grad[self.shown_rows], w[self.shown_rows]
            rate = self.model.encoder_lr_ratio * showing.rate / count
            pace = Pace(rate / count, Rows(w), self.model.head.update == "normalized")
            by_images = trainer.update(grad, pace, 1 - self.model.settings.weight_decay * rate)
            if by_images is not None and (input_grad := self.results.input_grad) is not None:
                (input_grad if self.still else input_grad[t]).copy_(self._padded(by_images))
        average.count_update(showing.rate > 0)

    def _store_state(self) -> None:
        planes = self.results.state.movedim(3, 1)
        planes[0], planes[1], planes[2:] = self.state


def _refuse_batch_statistics(encoder: nn.Module) -> None:
    if any("BatchNorm" in type(module).__name__ and module.training for module in encoder.modules()):
        raise RuntimeError(
            "a CUDA graph cannot keep the padding out of the encoder's batch statistics; "
            "capture it without lengths, or with the encoder in evaluation mode"
        )
