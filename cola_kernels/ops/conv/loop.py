"""What the two time loops in Python share: they feed an encoder that runs in torch, train it, and undo a fault."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from cola_kernels.ops import on_device
from cola_kernels.ops.conv.encoders import for_inference
from cola_kernels.ops.conv.step_size import Pace, Rows
from cola_kernels.ops.conv.trainer import Trainer
from cola_kernels.spec.conv import WEIGHTS, ConvModel
from cola_kernels.spec.losses import LIMIT
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, OK, Batch, Results


class Loop(ABC):
    """A subclass runs the cell. It fills the results but for the loss, with the inputs' gradient as a weighted sum."""

    def __init__(self, model: ConvModel, batch: Batch, images: Tensor, results: Results) -> None:
        self.model, self.batch, self.images, self.results = model, batch, images.detach(), results
        self.still, self.capturing = images.dim() == 4, on_device.is_capturing(images)
        T, self.B = batch.inputs.shape[:2]
        self.lengths = None if batch.lengths is None else batch.lengths.long()
        self.host_lengths = None if self.lengths is None or self.capturing else self.lengths.tolist()
        self.longest_first = None if self.lengths is None else self.lengths.argsort(descending=True, stable=True)
        self.steps = T if self.host_lengths is None else max(self.host_lengths)  # that any row takes

    @abstractmethod
    def infer(self, encoder: nn.Module) -> None: ...

    @abstractmethod
    def learn(self, trainer: Trainer) -> tuple[Tensor, Tensor]:
        """Returns the weighted sum of the losses, and the sum of the step weights."""

    def run(self, encoder: nn.Module) -> int | Tensor:
        """The fault's code may still be on the device."""
        bad = on_device.has_bad_input(self.model.head, self.batch, self.images)
        if not self.capturing and bad:
            return BAD_INPUT
        if self.results.outputs is not None:
            self.results.outputs[self.steps :].zero_()
        if self.batch.targets is not None:
            return self._learn_or_undo(encoder, bad)
        self.infer(for_inference(encoder))
        return torch.where(bad, BAD_INPUT, OK)

    def _learn_or_undo(self, encoder: nn.Module, bad: Tensor) -> Tensor:
        tensors, results = self.model.tensors, self.results
        if self.lengths is not None and self.capturing:
            _refuse_batch_statistics(encoder)
        learns, input_grad = bool(self.model.encoder_lr_ratio), results.input_grad is not None
        trainer = Trainer(encoder, tensors["encoder_norms"], learns, input_grad)
        weights = [*(tensors[name] for name in WEIGHTS), *encoder.parameters()]
        sums = [tensors[name] for name in ("stats", "norms", "encoder_norms")]
        before = {tensor: tensor.clone() for tensor in (*tensors.values(), *weights, *encoder.buffers())}
        try:
            loss, weight = self.learn(trainer)
            divisor = weight.where(weight > 0, 1)
            results.loss.copy_(loss / divisor)  # type: ignore[union-attr]
            if results.input_grad is not None:
                results.input_grad.div_(divisor)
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

    def live(self, t: int) -> Tensor:
        return self.images.new_ones(self.B, dtype=torch.bool) if self.lengths is None else self.lengths > t

    def shown_images(self, t: int) -> Tensor:
        """A copy for the encoder. It leaves out the padding, which would spoil batch statistics, or else zeroes it."""
        images = (self.images if self.still else self.images[t]).to(self.results.state.dtype)
        self.shown_rows = None
        if self.host_lengths is not None and self.longest_first is not None:
            self.shown_rows = self.longest_first[: sum(length > t for length in self.host_lengths)]
            images = images[self.shown_rows]
        elif self.lengths is not None:
            images = images.where(self.live(t).view(-1, 1, 1, 1), 0)
        return images.clone(memory_format=torch.channels_last)

    def padded(self, values: Tensor) -> Tensor:
        """From the rows that the encoder was shown to all of them."""
        if self.shown_rows is None:
            return values
        return values.new_zeros(self.B, *values.shape[1:]).index_copy_(0, self.shown_rows, values)

    def train_encoder(self, trainer: Trainer, t: int, grad: Tensor, w: Tensor, rate: Tensor, count: Tensor) -> None:
        """The encoder learns the mean signal. `grad`, w and `rate` are sums over the `count` steps of one showing."""
        if self.shown_rows is not None:
            grad, w = grad[self.shown_rows], w[self.shown_rows]
        rate = self.model.encoder_lr_ratio * rate / count
        pace = Pace(rate / count, Rows(w), self.model.head.update == "normalized")
        by_images = trainer.update(grad, pace, 1 - self.model.settings.weight_decay * rate)
        if by_images is not None and (input_grad := self.results.input_grad) is not None:
            (input_grad if self.still else input_grad[t]).copy_(self.padded(by_images))


def _refuse_batch_statistics(encoder: nn.Module) -> None:
    if any("BatchNorm" in type(module).__name__ and module.training for module in encoder.modules()):
        raise RuntimeError(
            "a CUDA graph cannot keep the padding out of the encoder's batch statistics; "
            "capture it without lengths, or with the encoder in evaluation mode"
        )
