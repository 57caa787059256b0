"""The constructor of an OnlineRNN of event-based GRUs."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor

from cola_kernels import cells, checkpoint
from cola_kernels.nn.base import public
from cola_kernels.nn.online_rnn import OnlineRNN


@checkpoint.register
@public
class EGRU(OnlineRNN):
    """`OnlineRNN(cell=ck.cells.EGRU(threshold))`: a GRU whose units speak only above a threshold."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int | Sequence[int],
        output_size: int,
        *,
        threshold: float | tuple[float, float] = cells.EGRU.threshold,
        **options: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, output_size, cell=cells.EGRU(threshold), **options)

    @classmethod
    def from_config(cls, cell: Any = "egru", **config: Any) -> Self:
        return cls(**config, threshold=cells.resolve(cell).config()["threshold"])

    @property
    def weight(self) -> Tensor:
        """The first layer's [V W b] transposed, with the gates z, f and n side by side."""
        return self.get_parameter("weight_l0")

    @property
    def threshold(self) -> Tensor:
        """A live view: [H], or [L, H] in a stack."""
        return self.get_buffer("neurons")[:, 0].squeeze(0)

    @threshold.setter
    def threshold(self, value: Tensor | float) -> None:
        self.threshold[:] = value

    def state_parts(self, state: Tensor) -> dict[str, Tensor]:
        """Views of a state by name, each [B, H], or [L, B, H] in a stack: "h" is the output, and "c" the rest."""
        return {name: part.squeeze(0) for name, part in super().state_parts(state).items()}
