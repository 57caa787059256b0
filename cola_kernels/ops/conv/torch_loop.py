"""The back end for the GPU: a time loop on torch's convolutions.

It waits for the device only before its first step, and not at all while a CUDA graph is captured. So a row that is past
its length keeps running, unscored, and a faulty call runs to its end and is then undone on the device.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from cola_kernels.ops.conv.average import Average
from cola_kernels.ops.conv.loop import Loop
from cola_kernels.ops.conv.torch_cell import Cell, Showing, State
from cola_kernels.ops.conv.trainer import Trainer
from cola_kernels.ops.on_device import snapshot_share
from cola_kernels.spec.conv import WEIGHTS, ConvModel
from cola_kernels.spec.design import GAIN
from cola_kernels.spec.online import Batch, Results


class TorchLoop(Loop):
    def __init__(self, model: ConvModel, batch: Batch, images: Tensor, results: Results, backend: str) -> None:
        super().__init__(model, batch, images, results)
        self.cell = Cell(model, backend)
        given = results.state.new_zeros(()).expand_as(results.state) if batch.state is None else batch.state.detach()
        planes = given.movedim(3, 1)
        self.state = State(planes[0], planes[1, :, :1, :1], planes[2:])

    def infer(self, encoder: nn.Module) -> None:
        for t in self._steps():
            if t == 0 or not self.still:
                self.cell.show(self.padded(encoder(self.shown_images(t))))
            state, o = self.cell.forward(self.state)
            self._end_step(t, state, o)
        unscored = self.state._replace(signal=self.state.signal.new_zeros(()))
        self.state = unscored if self.lengths is None else unscored.where(self.live(0), self.state)
        self._store_state()

    def learn(self, trainer: Trainer) -> tuple[Tensor, Tensor]:
        model, batch, like = self.model, self.batch, self.cell.norms
        trained = [name for name in WEIGHTS if name != "readout" or model.settings.readout_lr_ratio]
        average, showing = Average(model, trainer.encoder, trained), None
        self.cell.stats[GAIN.index("mu")].clamp_(-model.settings.mu_max, model.settings.mu_max)
        loss, weight = like.new_zeros(()), like.new_zeros(())
        targets: Any = batch.targets
        for t in self._steps():
            if t == 0 or not self.still:
                self.cell.show(self.padded(trainer.forward(self.shown_images(t))))
            state, o = self.cell.forward(self.state)
            w = like.new_ones(self.B) if batch.step_weights is None else batch.step_weights[t].to(like.dtype)
            w = w if self.lengths is None else w.where(self.live(t), 0)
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
        return loss, weight

    def _steps(self) -> Iterator[int]:
        """Starts new sequences before each step."""
        for t in range(self.steps):
            if self.batch.resets is not None:
                self.state = self.state.where(~(self.batch.resets[t] & self.live(t)), None)
            self.cell.at_rest = t == 0 and self.batch.state is None
            yield t

    def _end_step(self, t: int, state: State, o: Tensor) -> None:
        if self.lengths is not None:
            state, o = state.where(self.live(t), self.state), o.where(self.live(t)[:, None], 0)
        self.state = state
        if self.results.outputs is not None:
            self.results.outputs[t] = o

    def _end_showing(self, t: int, showing: Showing, trainer: Trainer, average: Average) -> None:
        """A showing is one update for the average."""
        grad = self.cell.end_showing(showing, trainer.needs_gradient)
        if trainer.needs_gradient:
            self.train_encoder(trainer, t, grad, showing.w, showing.rate, showing.count.clamp(min=1))
        if self.model.head.averaged:
            average.snapshot(snapshot_share(self.cell.norms, showing.rate > 0))

    def _store_state(self) -> None:
        planes = self.results.state.movedim(3, 1)
        planes[0], planes[1], planes[2:] = self.state
