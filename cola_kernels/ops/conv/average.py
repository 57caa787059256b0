"""The averaged weights of a loop that runs in torch. `reference.averaging` has the equations."""

from collections.abc import Sequence

from torch import Tensor, nn

from cola_kernels.ops.conv.encoders import averaged_tensors
from cola_kernels.spec.conv import ConvModel


class Average:
    """Moves the encoder's weights, and the model's in `names`, from their averages to where learning left them."""

    def __init__(self, model: ConvModel, encoder: nn.Module, names: Sequence[str] = ()) -> None:
        pairs: list[tuple[Tensor, Tensor]] = []
        if model.head.averaged:
            pairs += [(model.tensors[name], model.tensors[f"{name}_lead"]) for name in names]
            tensors = averaged_tensors(encoder)
            leads = model.tensors["encoder_lead"].split([tensor.numel() for tensor in tensors]) if tensors else ()
            for tensor, lead in zip(tensors, leads, strict=True):
                if not isinstance(tensor, nn.Parameter) or (tensor.requires_grad and model.encoder_lr_ratio):
                    pairs.append((tensor, lead.view_as(tensor)))
        self.parts = [(weight, lead, weight.clone()) for weight, lead in pairs]
        for weight, lead in pairs:
            weight.add_(lead)

    def snapshot(self, share: Tensor | float) -> None:
        for weight, _, average in self.parts:
            average.lerp_(weight, share)

    def stop_learning(self) -> None:
        """Moves the weights back to their averages."""
        for weight, lead, average in self.parts:
            lead.copy_(weight - average)
            weight.copy_(average)
