"""The training loop: long fused calls, with the learning rate falling inside each."""

import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

import cola_kernels as ck

# A call is long enough to hide Python's share, and short enough that its inputs are still in the cache.
MOST_ROW_STEPS = 2**16
MOST_INPUT_VALUES = 2**21
MOST_EPOCHS = 10**6


@dataclass(frozen=True)
class Plan:
    """How to go through the data. The net's own `lr` is the rate at the start."""

    epochs: float
    batch_size: int
    seed: int = 0  # of the order
    final_lr: float = 0.0  # as a share of the first: 0 falls linearly to nothing, 1 stays constant
    call_steps: int | None = None  # about how many time steps a call holds; None picks it for speed
    rank: int = 0  # each of `ranks` processes takes its own `batch_size` rows, and all make the same number of calls
    ranks: int = 1

    def __post_init__(self) -> None:
        if not 0 < self.epochs <= MOST_EPOCHS:
            raise ValueError(f"epochs is {self.epochs}, expected more than 0 and at most {MOST_EPOCHS:,}")
        if self.batch_size < 1:
            raise ValueError(f"batch_size is {self.batch_size}, expected at least 1")

    def steps_per_call(self, rows: int, inputs: Tensor) -> int:
        """`inputs` has one time step to a row."""
        row_steps = min(MOST_ROW_STEPS, MOST_INPUT_VALUES // inputs[0].numel())
        return self.call_steps or max(1, row_steps // rows)


class Call(NamedTuple):
    arguments: dict[str, Any]  # for `learn`, time-major
    steps: int
    done: float  # the share of the plan that is complete after this call
    continues: bool = False  # starts from the last call's state


class Dataset(Protocol):
    @property
    def metric(self) -> str:
        """What `score` measures: "accuracy", "mse" or "nats"."""

    @property
    def one_target(self) -> bool:
        """Whether each sequence has one target, and not one for each step."""

    def __getitem__(self, which: slice) -> Self: ...

    def checksum(self) -> int:
        """Tells these inputs and targets from others."""

    def calls(self, layer: Any, plan: Plan, skip: int) -> Iterator[Call]:
        """The plan's calls after the first `skip`."""

    def score(self, net: Any) -> Any:
        """With learning off: a float, or a list with one for each member of an Ensemble."""

    def split(self, share: float) -> tuple[Self, Self]:
        """The rest, and `share` of the data held out. Always the same parts."""

    def to(self, device: torch.device | str) -> Self:
        """The same data with the inputs on `device`, so that calls are put together there."""


class Progress(NamedTuple):
    """Where training stands. With the net, it is all that `train` needs to go on from there."""

    calls: int = 0
    done: float = 0.0  # from 0 to 1
    steps: int = 0  # time steps, each with its update
    seconds: float = 0.0  # not counting the caller's own work between calls
    loss: float = 0.0  # of the last call; in an Ensemble, the members' mean
    state: Tensor | None = None


def first_layer(net: Any) -> Any:
    return net[0] if isinstance(net, ck.Ensemble) else net


def train(net: Any, data: Dataset, plan: Plan, progress: Progress | None = None) -> Iterator[Progress]:
    """Yields after each call, which is the place to draw, score or save. Ranks have just been averaged then."""
    progress, layer = progress or Progress(), first_layer(net)
    if getattr(layer, "batch_first", False):
        raise ValueError("the net has batch_first=True, expected False: training lays out the batches itself")
    # A per-step lr replaces the net's own, so an ensemble's members get theirs back as factors.
    lr, options = (layer.lr, {}) if net is layer else (1.0, {"lr_scale": [member.lr for member in net]})
    averager = ck.distributed.Averager(net) if plan.ranks > 1 else None
    start = time.perf_counter()
    for call in data.calls(layer, plan, progress.calls):
        done = np.linspace(progress.done, call.done, call.steps, endpoint=False)
        result = net.learn(
            **call.arguments,
            **options,
            state=progress.state,
            lr=lr * (1 - (1 - plan.final_lr) * done),
            return_outputs=False,
        )
        if averager:
            averager.step()
        loss, state = result.loss.detach().mean().item(), result.state if call.continues else None
        seconds = progress.seconds + time.perf_counter() - start
        progress = Progress(progress.calls + 1, call.done, progress.steps + call.steps, seconds, loss, state)
        yield progress
        start = time.perf_counter()


def fit(net: Any, data: Dataset, plan: Plan) -> Progress:
    """`train`, to the end."""
    progress = Progress()
    for progress in train(net, data, plan):  # noqa: B007
        pass
    return progress


def gather(steps: Tensor, index: np.ndarray) -> Tensor:
    """steps[index], for an index [B, T], as a time-major view. Each row's steps are copied in one run."""
    flat = torch.from_numpy(index).to(steps.device).flatten()
    return steps.index_select(0, flat).unflatten(0, index.shape).transpose(0, 1)


def checksum_of(*arrays: Tensor | np.ndarray) -> int:
    checksum = 0
    for array in arrays:
        values = np.ascontiguousarray(array.cpu() if isinstance(array, Tensor) else array)
        checksum = zlib.crc32(values.data, checksum)
    return checksum
