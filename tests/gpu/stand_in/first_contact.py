"""A user's first calls on a GPU, with both stand-ins. They need a process without TRITON_INTERPRET."""

import copy
import math
import warnings
from contextlib import contextmanager
from unittest import mock

import torch

import cola_kernels as ck
from cola_kernels.ops.paths import trial, verdicts
from cola_learn.checks import correctness
from cola_learn.checks.cases import CASES, use
from tests.gpu.stand_in import driver
from tests.gpu.stand_in.tensors import pretending


@contextmanager
def fresh_gpu(capability):
    """Its verdicts stay out of the cache, whose compiled kernels it shares."""
    torch.backends.cudnn.allow_tf32 = True
    verdicts.machine.cache_clear()
    with (
        pretending(capability=capability) as device,
        driver.gpu_of(capability) as gpu,
        mock.patch.dict(verdicts._known, clear=True),
        mock.patch.object(verdicts, "get_cache_manager", lambda key: mock.Mock(get_file=lambda name: None)),
        mock.patch.object(trial, "ATTEMPTS", 1),
        warnings.catch_warnings(action="ignore"),
    ):
        yield device, gpu


def train_once(capability, name):
    """Checks the answer. Returns the kernels that were launched, and for each job each path's verdict."""
    (case,) = (case for case in CASES if case.name == name)
    layer, (inputs, labels) = case.build(), case.data()
    expected = use(copy.deepcopy(layer), inputs, labels)
    with fresh_gpu(capability) as (device, gpu):
        actual = use(layer.to(device), inputs.to(device), labels.to(device))
        jobs = {}
        for (_, key, path), verdict in verdicts._known.items():
            jobs.setdefault(repr(key), {})[path] = verdict
    torch.testing.assert_close(actual, expected)
    return {launch.name for launch in gpu.launches}, list(jobs.values())


def replayed_steps(kind):
    """The launches of a first call, the nodes of the graph that later calls replay, and the number of replays."""
    if kind == "scan":
        layer = ck.RNN(2, 130, backend="triton").requires_grad_(False)
    else:
        layer = ck.OnlineRNN(2, 4, 2, num_layers=2, backend="triton")
    with driver.gpu_of(90) as gpu:
        before = driver.graph_launches()
        for _ in range(3):
            layer(torch.zeros(3, 1, 2))
    steps = [launch for launch in gpu.launches if launch.name in {node.name for node in gpu.nodes}]
    return steps, gpu.nodes, driver.graph_launches() - before


def check_rows(capability, names):
    """The rows of `cola-kernels check`, for some of its cases."""
    cases = [case for case in CASES if case.name in names]
    with fresh_gpu(capability) as (device, _), mock.patch.object(correctness, "CASES", cases):
        return correctness.run(device, math.inf, lambda *_: None), correctness.machine(device)
