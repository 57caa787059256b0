"""The C++ scans on each instruction set and each way of sharing the work among threads."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map_only

import cola_kernels as ck
from cola_kernels import cells, cpu
from cola_kernels.cpu import scan
from cola_kernels.ops.backends import pick_passes
from cola_kernels.spec.scan import Cola, Incoming, Layer, Wanted, Weights
from cola_kernels.spec.settings import Settings
from tests.rnn_support import assert_all_close, both_passes
from tests.support import TOLERANCE, assert_unchanged, snapshot

instruction_sets = pytest.mark.parametrize("isa", cpu.instruction_sets())
dtypes = st.sampled_from([torch.float32, torch.float64])
CELLS = [*cells.NAMES.values(), cells.ReLU(), cells.Tanh(recurrent=False), cells.LIF(recurrent=False, reset="zero")]


def either(first, second):
    return first if torch.rand(()) < 0.5 else second


def random_weights(cell, D, U):
    sums, H = cell.gates * U, cell.outputs * U
    b_xh = either(torch.randn(sums) / 2, None)
    in_bias = cell.kernel == "gru" and either(True, False)
    return Weights(
        w_xh=torch.randn(sums, D) * (12 if cell.kernel == "lif" else 1) / D**0.5,
        w_hh=torch.randn(sums, H) * 0.7 / H**0.5 if cell.has_recurrence else None,
        b_xh=b_xh,
        b_hh=None if b_xh is None else either(torch.randn(sums) / 2, None),
        constants=None if in_bias or not cell.constants else cell.initial_constants(U),
    )


def random_sequence(*shape):
    """Contiguous, with its axes reversed in memory, or with stride 0."""
    reversed_axes = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    return either(torch.randn(shape), either(reversed_axes, torch.randn(*shape[:-1], 1).expand(shape)))


@st.composite
def calls(draw, cell):
    """The arguments of both passes, in fp32."""
    torch.manual_seed(draw(st.integers(0, 10**6)))
    T, B = draw(st.sampled_from([(1, 1), (1, 7), (3, 2), (9, 13), (70, 3), (5, 30), (3, 101), (2, 200)]))
    D, U = draw(st.sampled_from([1, 3, 16, 37])), draw(st.sampled_from([1, 8, 17, 32, 70]))
    kind = either(either("exact", "packed"), "traces" if cell.traced and B < 100 else "exact")
    directions, sizes, grid = 1 if kind == "traces" else either(1, 2), None, (T, B)
    if kind == "packed":
        sizes = torch.cat([torch.tensor([B]), 1 + torch.randint(B, (T - 1,))]).sort(descending=True).values
        grid = (int(sizes.sum()),)
    inputs = random_sequence(*grid, D)
    shapes = [(directions, B, size) for size in [cell.outputs * U] + [U] * len(cell.state)]
    entries = (cell.has_recurrence * U + D + 1) * cell.gates + len(cell.constants)
    layer = Layer(
        cell=cell,
        units=U,
        rows=B,
        inputs=either(inputs, (inputs > 1).float()),
        batch_sizes=sizes,
        state=either([torch.randn(shape) for shape in shapes], []),
        weights=[random_weights(cell, D, U) for _ in range(directions)],
        traces=torch.randn(B, len(cell.traced), entries, U) if kind == "traces" else None,
    )
    if cell.kernel == "lstm" and kind == "traces":
        layer.traces[:, :, 3::4] = 0  # the output gate never reaches c
    g = random_sequence(*grid, directions * cell.outputs * U)
    incoming = Incoming(
        either(g, either(g * (g[..., :1] > -0.5), None)), [either(torch.randn(s), None) for s in shapes]
    )
    cola = None
    if cell.under_cola == "learns" and not cell.stateless and kind != "traces" and either(True, False):
        carries = directions == 1 and sizes is None and either(True, False)
        prev = torch.cat([torch.rand(3, B, U), torch.ones(1, B, U)]) * (torch.rand(B, 1) < 0.7) if carries else None
        stats = torch.rand(directions, 6, U)
        cola = Cola(stats, Settings(mu_max=0.5), carries or either(True, False), prev)
    wanted = Wanted(either(True, False), bool(layer.state) and kind != "traces", either(True, either(True, False)))
    return layer, incoming, cola, wanted


def run_passes(passes, call, dtype):
    """Everything that the passes return or change, by name."""

    def converted(tensor):
        if not tensor.is_floating_point():
            return tensor
        if tensor.stride(-1):
            return tensor.to(dtype, copy=True)
        return tensor[..., :1].to(dtype).expand(tensor.shape)

    layer, incoming, cola, wanted = tree_map_only(torch.Tensor, converted, call)
    results = passes.forward(layer, True)
    found = {
        "results": results._replace(saved=None),
        "inference": passes.forward(layer, False),
        "grads": passes.backward(layer, results, incoming, cola, wanted),
        "cola": cola and (cola.stats, cola.prev),
    }
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(found)[0] if leaf is not None}


@pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.kernel)
@settings(max_examples=30)
@given(st.data())
def test_the_passes_equal_the_reference(cell, data):
    call = data.draw(calls(cell))
    expected = run_passes(pick_passes("reference", torch.device("cpu")), call, torch.float64)
    # In fp32 a threshold may fall on the other side.
    types = [torch.float64] if cell.sparse and call[0].inputs.numel() > 500 else [torch.float32, torch.float64]
    for isa in cpu.instruction_sets():
        for dtype in types:
            with cpu.forced(isa, either(either(1, 2), either(2, 3))):
                assert_all_close(run_passes(scan, call, dtype), expected, TOLERANCE[dtype])


@instruction_sets
@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 70), dtypes, st.integers(1, 3))
def test_the_bare_rule_equals_the_reference(isa, rows, units, dtype, threads):
    steps, results = torch.rand(4, 2, rows, units, dtype=dtype), []
    for backend in ("cpp", "reference"):
        stats, prev = torch.zeros(6, units, dtype=dtype), None
        for s, slope in steps:
            with cpu.forced(isa, threads):
                delta, prev = ck.ops.teaching_signal(s, slope, stats, prev, s[:, 0] > 0.2, backend=backend)
        results.append({"delta": delta, "prev": prev, "stats": stats})
    assert_all_close(*results, TOLERANCE[dtype])


def test_python_threads_run_layers_side_by_side():
    layers = [ck.RNN(8, 64).eval() for _ in range(2)]
    expected = [both_passes(layer, 200, 16) for layer in layers]
    with ThreadPoolExecutor(2) as pool:
        for actual, alone in zip(pool.map(lambda layer: both_passes(layer, 200, 16), layers), expected, strict=True):
            assert_all_close(actual, alone, 1e-5)


@pytest.mark.parametrize(("rows", "units"), [(1, 256), (8, 16)], ids=["units split", "rows split"])
def test_an_interrupt_ends_a_long_call_and_changes_nothing(rows, units):
    layer = ck.RNN(20000, units)
    before, inputs = snapshot(layer), torch.ones(()).expand(50_000_000 // units // rows, rows, 20000)  # 2e12 operations
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        start = time.process_time()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt), cpu.forced(threads=2):
            layer(inputs)
    finally:
        signal.signal(signal.SIGVTALRM, handler)
    assert time.process_time() - start < 2
    assert_unchanged(layer, before)


def test_a_direct_call_stays_inside_its_buffers():
    layer = Layer(cells.Tanh(), 8, 4, torch.zeros(5, 4, 3), None, [], [Weights(torch.zeros(8, 3), torch.zeros(8, 7))])
    with pytest.raises(ValueError, match="a weight does not fit"):
        scan.forward(layer, False)


def test_large_results_reuse_only_memory_that_nobody_holds():
    layer, inputs = ck.Recurrent(1, 1024, cells.Tanh(recurrent=False)).requires_grad_(False), torch.randn(6, 32, 40, 1)
    held = [layer(each)[0] for each in inputs]
    for index in range(len(held)):
        held[index] = layer(inputs[index])[0]
    for each, outputs in zip(inputs, held, strict=True):
        torch.testing.assert_close(outputs, torch.tanh(each @ layer.weight_ih_l0.T + layer.bias_l0))
