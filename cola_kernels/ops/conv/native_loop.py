"""The CPU's back end for a user's own encoder. That runs in torch, and the C++ kernel takes its features as images.

The kernel is called once for each showing: a frame, or all the steps of a still.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from cola_kernels.cpu import conv as cpu
from cola_kernels.ops.conv.average import Average
from cola_kernels.ops.conv.loop import Loop
from cola_kernels.ops.conv.trainer import Trainer
from cola_kernels.ops.online.faults import diverged
from cola_kernels.spec.conv import SHOWING, ConvModel
from cola_kernels.spec.losses import LIMIT
from cola_kernels.spec.online import Batch, Results


def can_run(model: ConvModel) -> bool:
    """The kernel takes the convolutions' weights in any layout, but not these."""
    names = ("readout", "readout_lead", "stats", "norms")
    return all(model.tensors[name].is_contiguous() for name in names if name in model.tensors)


class NativeLoop(Loop):
    def __init__(self, model: ConvModel, batch: Batch, images: Tensor, results: Results) -> None:
        super().__init__(model, batch, images, results)
        nothing = results.state.new_empty(0)
        self.cell = model._replace(tensors=model.tensors | {"encoder_norms": nothing, "encoder_lead": nothing})

    def infer(self, encoder: nn.Module) -> None:
        for t, batch, results in self._showings():
            if cpu.run(self.cell, batch, self._features(encoder(self.shown_images(t))), results):
                raise ValueError(f"the encoder gave NaN or a value beyond ±{LIMIT:g} at step {t}; check its weights")

    def learn(self, trainer: Trainer) -> tuple[Tensor, Tensor]:
        average, like = Average(self.model, trainer.encoder), self.results.state
        loss, weight = like.new_zeros(()), like.new_zeros(())
        for t, batch, results in self._showings():
            features = self._features(trainer.forward(self.shown_images(t)))
            grad = like.new_zeros(features.shape) if trainer.needs_gradient else None
            showing = like.new_zeros(len(SHOWING) + self.B)
            if cpu.run(self.cell, batch, features, results._replace(input_grad=grad), showing):
                raise diverged([])
            (count, rate, share), w = showing[: len(SHOWING)], showing[len(SHOWING) :]
            if not count:
                continue
            shown_weight = w.sum()
            loss.addcmul_(results.loss, shown_weight)  # type: ignore[arg-type]
            weight += shown_weight
            if grad is not None:
                self.train_encoder(trainer, t, grad.view(-1, *grad.shape[-3:]).mul_(shown_weight), w, rate, count)
            if share:
                average.snapshot(share)
        average.stop_learning()
        return loss, weight

    def _features(self, encoded: Tensor) -> Tensor:
        features = self.padded(encoded.detach().to(self.results.state.dtype))
        return features if self.still else features[None]

    def _showings(self) -> Iterator[tuple[int, Batch, Results]]:
        """Each one's first step, and the kernel's arguments. The last writes the call's own state."""
        batch, results = self.batch, self.results._replace(input_grad=None)
        if not self.steps:
            results.fill_for_no_steps(batch.state)
        elif self.still:
            yield 0, batch, results
        else:
            states, state = (results.state, torch.empty_like(results.state)), batch.state
            for t in range(self.steps):
                outputs = None if results.outputs is None else results.outputs[t : t + 1]
                own = results._replace(state=states[(self.steps - 1 - t) % 2], outputs=outputs)
                yield t, self._frame(t)._replace(state=state), own
                state = own.state

    def _frame(self, t: int) -> Batch:
        batch = self.batch
        names = ["inputs", "resets", "step_weights", "schedule"] + ([] if batch.per_sequence else ["targets"])
        parts = {name: tensor[t : t + 1] for name in names if (tensor := getattr(batch, name)) is not None}
        return batch._replace(lengths=None if self.lengths is None else self.live(t).long(), **parts)
