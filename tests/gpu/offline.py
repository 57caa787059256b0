"""Compiles, for a GPU that is not there, the very kernels that a call of the public API would launch on it.

This needs a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple
from unittest import mock

import torch
import triton

import cola_kernels as ck
from cola_kernels.gpu.common import tiles
from cola_kernels.gpu.online import table
from tests.gpu.stand_in.driver import gpu_of
from tests.rnn_support import both_passes
from tests.support import make_data


class Usage(NamedTuple):
    name: str
    threads: int
    registers: int  # per thread
    spilled: int  # bytes of stack per thread
    shared: int  # bytes per program


def usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return Usage(kernel.name, 32 * kernel.metadata.num_warps, int(registers), int(stack), kernel.metadata.shared)


def paths_of(B, H, D=28, K=10, *, cell="tanh", precision="tf32", **changes):
    """The paths that the table gives a call of a net with default settings, on an H100."""
    net = ck.OnlineRNN(D, H, K, cell=cell, device="meta")
    usual = {
        "itemsize": 4,
        "learn": True,
        "input_grad": False,
        "deterministic": False,
        "processors": 132,
        "hopper": True,
    }
    narrow = (tiles.PRECISIONS.index(precision),) * 2
    return table.eligible(
        table.Problem(net.design, B, precision=narrow, trace=net.readout_decay > 0, **usual | changes)
    )


@contextmanager
def forcing(path, **sizes):
    """Sends every call down one path, whatever the table says."""
    usual = table.TILES[path]
    with (
        mock.patch.object(table, "eligible", lambda problem: [path]),
        mock.patch.dict(table.TILES, {path: lambda problem: usual(problem)._replace(**sizes)}),
    ):
        yield


@contextmanager
def compiling_for(capability, path=None):
    """Yields the distinct kernels that are launched within it."""
    with gpu_of(capability) as gpu, forcing(path) if path else nullcontext():
        yield gpu.kernels


def online_call(capability, sizes, precision, options, *, path, learn=True, input_grad=False):
    """The kernels of one call with every optional argument. `sizes` are B, H, D and K."""
    B, H, D, K = sizes
    net = ck.OnlineRNN(D, H, K, backend="triton", dtype=torch.float64 if precision == "fp64" else None, **options)
    data = make_data(net, 2, B, lengths=True, resets=True, weights=True, lr=True)
    data["inputs"] = torch.tensor(data["inputs"], requires_grad=input_grad)
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    with compiling_for(capability, path) as kernels, torch.autocast("cpu", narrow, enabled=narrow is not None):
        if learn:
            net.learn(**data, state=net.initial_state(B))
        else:
            net.record(data["inputs"], lengths=data["lengths"], resets=data["resets"])
    return [usage(kernel) for kernel in kernels]


def rnn_calls(capability, B, H, precision, **options):
    """The kernels of RNN's passes under both rules, and of teaching_signal."""
    dtype = torch.float64 if precision == "fp64" else torch.float32
    torch.backends.cudnn.allow_tf32 = precision != "fp32"
    layer, stats = ck.RNN(2, H, backend="triton", dtype=dtype, **options), torch.zeros(6, H, dtype=dtype)
    with compiling_for(capability) as kernels:
        for layer.rule, training in ("bptt", True), ("cola", True), ("cola", False):
            both_passes(layer.train(training), 2, B, lengths=[2] * B if layer.bidirectional else None)
        for prev, scored in (None, None), (torch.ones(4, B, H), torch.ones(B)):
            ck.ops.teaching_signal(*torch.ones(2, B, H), stats, prev, scored, backend="triton")
    return [usage(kernel) for kernel in kernels]


def cell_scans(capability, cell, units):
    """The kernels of an autograd layer's exact passes, and of a window with every mask."""
    torch.backends.cudnn.allow_tf32 = True
    layer = ck.Recurrent(2, units, cell=cell, backend="triton")
    net = ck.OnlineRNN(2, units, 2, cell=cell, rule="eprop", window=2, backend="triton")
    with compiling_for(capability) as kernels:
        layer(torch.zeros(2, 32, 2))[0].sum().backward()
        with suppress(FloatingPointError):  # no kernel has run
            net.learn(**make_data(net, 2, 32, lengths=True, resets=True))
    return [usage(kernel) for kernel in kernels]


def compilations_over_lengths(path):
    """How many kernels there are after one sequence length, and after a hundred."""
    net, counts = ck.OnlineRNN(3, 20, 2, backend="triton", batch_first=True), []
    layer = ck.RNN(3, 16, backend="triton", rule="bptt")
    with compiling_for(90, path) as kernels:
        for T in range(1, 101):
            x, y = torch.zeros(3, T + 1, 3)[:, 1:] if T % 2 else torch.zeros(3, T, 3), torch.zeros(3, T, dtype=int)
            net.learn(x, y, resets=y > 0, step_weights=torch.ones(T), lr=torch.ones(T))
            layer(torch.zeros(T, 3, 3))[0].sum().backward()
            counts.append(len(kernels))
    return counts[0], counts[-1]


def barrier_ptx():
    net = ck.OnlineRNN(3, 130, 2, backend="triton")
    with compiling_for(90) as kernels:
        net(torch.zeros(1, 1, 3))
    (kernel,) = (kernel for kernel in kernels if kernel.name == "run_steps")
    assert kernel.metadata.launch_cooperative_grid
    return kernel.asm["ptx"]


def call_on_the_cpu():
    ck.OnlineRNN(3, 4, 2, backend="triton")(torch.zeros(1, 1, 3))
