"""Additions to Triton's interpreter: speed, a GPU's arithmetic, a checker of races and bounds, and forked programs."""

import dataclasses
import multiprocessing
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch.utils._pytree import tree_leaves
from triton._C.libtriton import ir
from triton.runtime import interpreter

from cola_kernels.gpu.common import runtime

builder = interpreter.interpreter_builder


def speed_up():
    """The interpreter patches triton.language again at every inlined call, and forms overflow checks that it never
    tests. Together those take most of its time."""
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__.startswith("triton") not in patched:
            patched.add(function.__module__.startswith("triton"))
            return patch(function)

    def run_afresh(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_afresh
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def emulate_tensor_cores():
    """Left alone, the interpreter computes TF32 as fp32, and bf16 on its raw bits. A GPU cuts TF32 operands short,
    rounds a cast to bf16 to the nearest even, and rounds the sum of a narrow product towards 0."""
    kind = interpreter.InterpreterBuilder
    dot, cast, binary = kind.create_dot, kind.cast_impl, kind.binary_op

    def values(handle):
        is_bf16 = handle.dtype.scalar == tl.bfloat16
        return (handle.data.astype(np.uint32) << 16).view(np.float32) if is_bf16 else handle.data

    def create_dot(self, a, b, total, precision, *rest):
        left, right = values(a), values(b)
        if a.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
            left, right = ((operand.view(np.int32) & -0x2000).view(np.float32) for operand in (left, right))
        elif a.dtype.primitive_bitwidth > 16:
            return dot(self, a, b, total, precision, *rest)
        exact = np.matmul(left, right, dtype=np.float64) + total.data
        nearest = exact.astype(np.float32)
        truncated = np.where(abs(nearest) > abs(exact), np.nextafter(nearest, np.float32(0)), nearest)
        return interpreter.TensorHandle(truncated, tl.float32)

    def cast_impl(self, source, to):
        if to.scalar == tl.bfloat16:
            rounded = torch.tensor(values(source), device="cpu").bfloat16()
            return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle(values(source), tl.float32)
        return cast(self, source, to)

    def binary_op(self, left, right, operation):
        assert left.dtype.scalar != tl.bfloat16, "only the operands of a product may be bf16"
        return binary(self, left, right, operation)

    kind.create_dot, kind.cast_impl, kind.binary_op = create_dot, cast_impl, binary_op
    runtime.HAS_BF16 = True


def tensors_in(arguments):
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


class Accesses:
    """One launch's accesses to global memory. On a GPU, those of different programs are only ordered by a grid
    barrier, and those of one program's warps only by `tl.debug_barrier()`."""

    def __init__(self, name, arguments):
        self.name = name
        self.extents = [
            (
                tensor.data_ptr(),
                tensor.data_ptr() + tensor.itemsize * int(np.dot(np.subtract(tensor.shape, 1), tensor.stride())),
            )
            for tensor in tensors_in(arguments)
        ]
        self.log = defaultdict(list)  # by the number of grid barriers passed

    def start_program(self, program, *_):
        self.program, self.grid_barriers, self.barriers = program, 0, 0

    def barrier(self, *_):
        self.barriers += 1

    def add(self, kind, pointers, mask=None, ordering=None):
        addresses = np.unique(
            pointers.data if mask is None else pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        )
        if len(addresses):
            inside = any(first <= addresses[0] and addresses[-1] <= last for first, last in self.extents)
            assert inside, f"{self.name}: a {kind} is out of bounds"
            self.log[self.grid_barriers].append((kind, self.program, self.barriers, addresses))
        self.grid_barriers += ordering == ir.MEM_SEMANTIC.RELEASE

    def check(self):
        for accesses in self.log.values():
            by_address = defaultdict(list)
            written = np.concatenate([[], *(access[3] for access in accesses if access[0] != "load")]).astype(np.uint64)
            for *access, addresses in accesses:
                for address in addresses[np.isin(addresses, written)].tolist():
                    for kind, program, barriers in by_address[address]:
                        commute = kind == access[0] != "store"
                        ordered = program == access[1] and barriers != access[2]
                        assert commute or ordered, f"{self.name}: {access[:2]} races with {[kind, program]}"
                    by_address[address].append(access)


@contextmanager
def sanitized():
    """Fails on any launch with a race, or with an access outside its arguments."""
    run, bound = interpreter.GridExecutor.__call__, []

    def watched(executor, *arguments, **options):
        if executor.fn.__name__ == "bind":  # it stores the addresses that the following steps load
            bound[:] = arguments
        if options.get("launch_cooperative_grid") and not all(arguments[-2:]):
            return run(executor, *arguments, **options)  # half a step, which counts on programs running in turn
        seen = Accesses(executor.fn.__name__, (arguments, bound if executor.fn.__name__ == "scan_step" else ()))
        hooks = {
            "set_grid_idx": seen.start_program,
            "create_barrier": seen.barrier,
            "create_masked_load": lambda at, mask, *_: seen.add("load", at, mask),
            "create_masked_store": lambda at, value, mask, *_: seen.add("store", at, mask),
            "create_atomic_cas": lambda at, *_: seen.add("atomic", at),
            "create_atomic_rmw": lambda op, at, value, mask, ordering, _: seen.add("atomic", at, mask, ordering),
        }
        with ExitStack() as stack:
            for name, hook in hooks.items():
                stack.enter_context(mock.patch.object(builder, name, _before(hook, getattr(builder, name))))
            run(executor, *arguments, **options)
        seen.check()

    with mock.patch.object(interpreter.GridExecutor, "__call__", watched):
        yield


def _before(hook, function):
    def hooked(*arguments):
        hook(*arguments)
        return function(*arguments)

    return hooked


@contextmanager
def concurrent_programs():
    """Each program of a cooperative launch runs in a process of its own, over shared memory."""
    run = interpreter.GridExecutor.__call__

    def one_program(executor, program, arguments):
        builder.set_grid_idx = lambda *_: setattr(builder, "grid_idx", (program, 0, 0))
        executor.grid, executor._restore_args_dev = (1,), lambda *_: None
        run(executor, *arguments)

    def forked(executor, *arguments, **options):
        if not options.get("launch_cooperative_grid"):
            return run(executor, *arguments, **options)
        for tensor in tensors_in(arguments):
            tensor.share_memory_()
        processes = [
            multiprocessing.get_context("fork").Process(target=one_program, args=(executor, program, arguments))
            for program in range(executor.grid[0])
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            process.kill()
        assert [process.exitcode for process in processes] == [0] * len(processes)

    with mock.patch.object(interpreter.GridExecutor, "__call__", forked):
        yield
