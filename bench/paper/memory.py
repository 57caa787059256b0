"""The peak memory of a method, as Linux counts it, so that C++ buffers are seen as well as tensors."""

import ctypes
import multiprocessing
import re
from pathlib import Path
from typing import Any

import torch

import cola_kernels as ck
from bench.paper.methods import LEARNERS
from bench.rivals.learner import Batch

M_MMAP_THRESHOLD = -3


def peak_megabytes(learner: str, layer: dict[str, Any], steps: int, rows: int) -> float:
    """What building the net and learning two batches adds to a fresh process that already holds the batch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # optimisers import the second
    with context.Pool(1) as pool:
        return pool.apply(_measure, (learner, layer, steps, rows))


def _batch(learner: str, layer: dict[str, Any], steps: int, rows: int) -> Batch:
    inputs, outputs = torch.randn(steps, rows, layer["input_size"]), torch.randn(steps, rows, layer["output_size"])
    if layer["tokens"] and learner == "fused":
        inputs = inputs.argmax(-1)
    return Batch(inputs, outputs if layer.get("loss") == "mse" else outputs.argmax(-1), torch.ones(steps))


def _kilobytes(name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _measure(learner: str, layer: dict[str, Any], steps: int, rows: int) -> float:
    torch.set_num_threads(1)
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 2**14)  # freed buffers then go back to the system, and are not counted twice
    make = LEARNERS[learner]
    make(ck.OnlineRNN(**layer | {"hidden_size": 2})).learn(_batch(learner, layer, 2, 2))  # what only a first call loads
    batch = _batch(learner, layer, steps, rows)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _kilobytes("VmRSS") - _kilobytes("RssFile")
    model = make(ck.OnlineRNN(**layer))
    for _ in range(2):
        model.learn(batch)
    return (_kilobytes("VmHWM") - _kilobytes("RssFile") - before) * 1024 / 1e6
