"""The command as one of the processes that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from cola_learn.cli.common import check_device
from cola_learn.training import Progress


class Place(NamedTuple):
    device: str
    rank: int = 0
    ranks: int = 1


@contextmanager
def joined(device: str) -> Iterator[Place]:
    """Joins the other ranks, if there are any. A plain "cuda" then means the GPU of this process's local rank."""
    if not (dist.is_available() and dist.is_torchelastic_launched()) or os.environ["WORLD_SIZE"] == "1":
        yield Place(device)
        return
    if device == "cuda":
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    check_device(device)
    if on_gpu := device.startswith("cuda"):
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield Place(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()


def from_first_rank(progress: Progress, ranks: int) -> Progress:
    """Only rank 0 keeps an unfinished run. The others go on from the same place, and begin their streams afresh."""
    if ranks == 1:
        return progress
    shared = [progress._replace(state=None)]
    dist.broadcast_object_list(shared)
    return shared[0]._replace(state=progress.state)
