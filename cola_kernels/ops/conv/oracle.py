"""The NumPy reference as a back end, for the built-in encoder."""

import numpy as np
import torch
from torch import Tensor

from cola_kernels.ops.on_device import has_bad_input
from cola_kernels.reference.averaging import snapshot_share
from cola_kernels.reference.conv_rnn import Convolution, ConvRNN
from cola_kernels.spec.conv import WEIGHTS, ConvModel
from cola_kernels.spec.losses import LIMIT
from cola_kernels.spec.online import BAD_INPUT, DIVERGED, OK, Batch, Results


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64 if tensor.is_floating_point() else np.int64)


class _WorkingCopy:
    """A model's arrays, with the weights that learn in the place of their averages."""

    def __init__(self, model: ConvModel, learning: bool) -> None:
        self.tensors = dict(model.tensors)
        trained = {name: name != "readout" or bool(model.settings.readout_lr_ratio) for name in WEIGHTS}
        for index, layer in enumerate(model.encoder):
            self.tensors |= {f"kernel{index}": layer.kernel, f"bias{index}": layer.bias}
            trained |= dict.fromkeys((f"kernel{index}", f"bias{index}"), layer.trained)
        self.arrays = arrays = {name: _array(tensor) for name, tensor in self.tensors.items()}
        self.weights = list(trained)
        self.leads: dict[str, np.ndarray] = {}
        if learning and model.head.averaged:
            ends = np.cumsum([arrays[name].size for name in self.weights[len(WEIGHTS) :]], dtype=int)
            leads = [arrays[f"{name}_lead"] for name in WEIGHTS] + np.split(arrays["encoder_lead"], ends)
            pairs = zip(trained, leads, strict=False)
            self.leads = {name: lead.reshape(arrays[name].shape) for name, lead in pairs if trained[name]}
        self.averages = {name: arrays[name].copy() for name in self.leads}
        for name, lead in self.leads.items():
            arrays[name] += lead

        norms = np.split(
            arrays["encoder_norms"], np.cumsum([2 + len(layer.bias) for layer in model.encoder], dtype=int)
        )
        self.net = ConvRNN(
            head=model.head,
            settings=model.settings,
            encoder=[
                Convolution(arrays[f"kernel{index}"].transpose(0, 2, 3, 1), arrays[f"bias{index}"], 2)
                for index in range(len(model.encoder))
            ],
            encoder_norms=[norms[index] if layer.trained else None for index, layer in enumerate(model.encoder)],
            encoder_lr_ratio=model.encoder_lr_ratio,
            input=Convolution(arrays["input_weight"], arrays["bias"]),
            K_hh=arrays["weight"],
            readout=arrays["readout"],
            stats=arrays["stats"],
            norms=arrays["norms"],
        )

    def end_showing(self, maps: list[np.ndarray]) -> np.ndarray:
        """A showing is one update for the average. Returns the gradient by the images, [B, C, Y, X]."""
        counts = self.net.head.averaged and any(lesson.rate for lesson in self.net.lessons)
        gradient = self.net.end_showing(maps)
        share = snapshot_share(self.net.norm("age"), self.net.norm("waited")) if counts else 0
        for name, average in self.averages.items():
            average += share * (self.arrays[name] - average)
        return np.moveaxis(gradient, -1, 1)

    def has_diverged(self, largest: float) -> bool:
        limits = {name: LIMIT if name in self.weights else largest for name in self.arrays}
        return not all((np.abs(array) <= limits[name]).all() for name, array in self.arrays.items())

    def store(self) -> None:
        for name, lead in self.leads.items():
            lead[:] = self.arrays[name] - self.averages[name]
        for name, array in (self.arrays | self.averages).items():
            self.tensors[name].detach().copy_(torch.from_numpy(array))


@np.errstate(all="ignore")
def run(model: ConvModel, batch: Batch, images: Tensor, results: Results) -> int:
    if has_bad_input(model.head, batch, images):
        return BAD_INPUT
    (T, B), still = batch.inputs.shape[:2], images.dim() == 4
    copy = _WorkingCopy(model, batch.targets is not None)
    frames = np.moveaxis(_array(images), -3, -1).astype(np.float64).reshape(-1, B, *images.shape[-2:], images.shape[-3])
    state = np.moveaxis(np.zeros(results.state.shape) if batch.state is None else _array(batch.state), 3, 1)
    lengths = np.full(B, T) if batch.lengths is None else _array(batch.lengths)
    outputs, input_grad = np.zeros((T, B, model.head.outputs)), np.zeros((len(frames), *images.shape[-4:]))
    loss = weight = 0.0

    for t in range(T):
        live = t < lengths
        if batch.resets is not None:
            state[:, live & (_array(batch.resets[t]) != 0)] = 0
        maps = copy.net.encode(frames[0] if still else np.where(live[:, None, None, None], frames[t], 0))
        w = np.where(live, 1.0 if batch.step_weights is None else _array(batch.step_weights[t]), 0)
        y = np.zeros(B if model.head.loss.ids else (B, model.head.output_size))
        if batch.targets is None:
            w = np.zeros(B)
        else:
            y[live] = _array(batch.targets if batch.per_sequence else batch.targets[t])[live]
        lr = model.settings.lr * (1 if batch.schedule is None else float(batch.schedule[t]))
        new, o, losses, w = copy.net.learn(state, maps[-1], y, w, lr)
        state[:, live], outputs[t, live] = new[:, live], o[live]
        loss, weight = loss + w @ losses, weight + w.sum()
        if copy.net.lessons and (not still or t == T - 1):
            input_grad[0 if still else t] = copy.end_showing(maps)

    largest = torch.finfo(results.state.dtype).max
    if weight and (copy.has_diverged(largest) or not abs(loss / weight) <= largest):
        return DIVERGED
    if weight:
        copy.store()
    values = np.moveaxis(state, 1, 3), outputs, np.array(loss / (weight or 1)), input_grad / (weight or 1)
    for result, value in zip(results, values, strict=False):
        if result is not None:
            result.copy_(torch.from_numpy(value).reshape(result.shape))
    return OK
