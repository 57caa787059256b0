"""A working copy of a model, and the update that ends a window. `reference.optimizer` has the same equations.

All that learns lies in one vector, so an update is a dozen launches however many layers there are. A window with
nothing scored cannot be skipped without asking the device, so it takes a step at a rate of 0.
"""

import math

import torch
from torch import Tensor

from cola_kernels.ops.on_device import snapshot_share
from cola_kernels.spec.adam import BETAS, CLIP_EPS, EPS, MOST_LOGIT_STEP, MOST_NORM
from cola_kernels.spec.design import NORMS, Design
from cola_kernels.spec.losses import LIMIT
from cola_kernels.spec.online import Model


class Optimizer:
    """Serves any model with the design, the ratios and the weight decay of the one that it was made for."""

    def __init__(self, design: Design, model: Model, learning: bool) -> None:
        self.design, self.weight_decay = design, model.settings.weight_decay
        self.shapes = {spec.name: spec.shape for spec in design.tensors if spec.is_weight}
        self.weights_end = sum(map(math.prod, self.shapes.values()))
        ratios = dict(zip(self.shapes, (*model.layer_lr_ratios, model.settings.readout_lr_ratio), strict=True))
        self.trained = [name for name, ratio in ratios.items() if ratio and learning]
        self.shapes |= {spec.name: spec.shape for spec in design.tensors if spec.name == "neurons"}

        like, size = model.tensors["norms"], sum(map(math.prod, self.shapes.values()))
        self.norms, self.values = torch.empty_like(like), like.new_empty(size)
        self.tensors = self.parts(self.values)  # the weights in use, and the constants
        if not learning:
            return
        self.gradient, self.ratios = like.new_zeros(2, size)
        self.gradients = self.parts(self.gradient)
        if design.averaged:
            self.average, self.moments = like.new_empty(size), like.new_zeros(2, size)
        for name in self.trained:
            self.parts(self.ratios)[name].fill_(ratios[name])
        if "neurons" in design.learnt:
            self._describe_constants(model)
        self.learns = (self.ratios > 0).to(like.dtype)

    def parts(self, vector: Tensor) -> dict[str, Tensor]:
        """Views by name. Leading axes are kept."""
        pieces = vector.split([math.prod(shape) for shape in self.shapes.values()], dim=-1)
        return {name: piece.unflatten(-1, self.shapes[name]) for name, piece in zip(self.shapes, pieces, strict=True)}

    def copy_in(self, model: Model) -> None:
        self.norms.copy_(model.tensors["norms"])
        for name, tensor in self.tensors.items():
            tensor.copy_(model.tensors[name])
        if self.design.averaged and hasattr(self, "average"):
            self.average.copy_(self.values)
            for name in self.trained:
                self.tensors[name] += model.tensors[f"{name}_lead"]
            for name, moments in self._moments().items():
                moments.copy_(model.tensors[name])

    def learnt(self) -> dict[str, Tensor]:
        """Copies of the model's tensors that have changed."""
        tensors = {name: self.tensors[name] for name in self.trained} | {"norms": self.norms}
        if "neurons" in self.design.learnt:
            tensors["neurons"] = self.tensors["neurons"]
        if self.design.averaged:
            averages = self.parts(self.average)
            tensors |= {f"{name}_lead": self.tensors[name] - averages[name] for name in self.trained}
            tensors |= {name: averages[name] for name in self.trained} | self._moments()
        return {name: tensor.clone() for name, tensor in tensors.items()}

    def is_sound(self) -> Tensor:
        sound = (self.values.abs() <= LIMIT).all()
        return sound & self.moments.isfinite().all() if self.design.averaged else sound

    def update(self, lr: Tensor) -> None:
        """With lr = 0 nothing changes. It uses up `gradient`."""
        end, gradient, counts = self.weights_end, self.gradient, lr > 0
        constants = self.values[end:]
        if "neurons" in self.design.learnt:
            gradient[end:] *= torch.where(self.is_logit, constants * (1 - constants), 1) * self.learns[end:]
        rates = self.ratios * lr
        step = rates * (self._adam(gradient, counts) if self.design.update == "adam" else gradient)

        if self.weight_decay:
            self.values[:end] *= 1 - self.weight_decay * rates[:end]
        self.values[:end] -= step[:end]
        if "neurons" in self.design.learnt:
            odds = step[end:].clamp(-MOST_LOGIT_STEP, MOST_LOGIT_STEP).exp()
            moved = torch.where(self.is_logit, constants / (constants + (1 - constants) * odds), constants - step[end:])
            torch.where(rates[end:] > 0, moved.clamp(self.low, self.high), constants, out=constants)
        if self.design.averaged:
            self.average.lerp_(self.values, snapshot_share(self.norms, counts))

    def _adam(self, gradient: Tensor, counts: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(gradient, dtype=torch.float64)
        gradient *= (MOST_NORM / (norm + CLIP_EPS)).clamp(max=1)
        (m, v), (beta_m, beta_v) = self.moments, BETAS
        moves, count = self.learns * counts, self.norms[NORMS.index("age")] + 1
        m.addcmul_(gradient - m, moves, value=1 - beta_m)
        v.addcmul_(gradient.square() - v, moves, value=1 - beta_v)
        mass_m, mass_v = (-torch.expm1(count * math.log(beta)) for beta in BETAS)
        return m / ((v / mass_v).sqrt_().add_(EPS) * mass_m)

    def _moments(self) -> dict[str, Tensor]:
        moments = {f"{name}_moments": part for name, part in self.parts(self.moments).items()}
        return {name: part for name, part in moments.items() if name in self.design.learnt}

    def _describe_constants(self, model: Model) -> None:
        ratios = self.parts(self.ratios)["neurons"]
        low, high, is_logit = ratios.new_zeros(3, *ratios.shape)
        for index, layer in enumerate(self.design.layers):
            for row, constant in enumerate(layer.cell.constants if self.design.learns_constants(layer) else ()):
                ratios[index, row, : layer.units].fill_(model.layer_lr_ratios[index] * constant.lr_ratio)
                for tensor, value in (low, constant.low), (high, constant.high), (is_logit, constant.logit):
                    tensor[index, row].fill_(value)
        self.low, self.high, self.is_logit = low.flatten(), high.flatten(), is_logit.flatten().bool()
