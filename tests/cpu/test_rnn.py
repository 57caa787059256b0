"""RNN and teaching_signal on each instruction set and each way of sharing the work among threads."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cola_kernels as ck
from cola_kernels import cpu
from tests.rnn_support import assert_all_close, both_passes, twin
from tests.support import TOLERANCE, assert_close, assert_unchanged, snapshot

instruction_sets = pytest.mark.parametrize("isa", cpu.instruction_sets())
dtypes = st.sampled_from([torch.float32, torch.float64])


@st.composite
def calls(draw):
    T, B = draw(st.integers(1, 9)), draw(st.sampled_from([1, 2, 5, 13, 30, 101, 200]))
    lengths = [T, *(1 + torch.randint(T, (B - 1,))).tolist()] if draw(st.booleans()) else None
    options = {name: draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")}
    sizes = draw(st.sampled_from([1, 3, 16, 37])), draw(st.sampled_from([1, 8, 17, 32, 70, 129]))
    layer = ck.RNN(*sizes, rule=draw(st.sampled_from(["cola", "bptt"])), dtype=draw(dtypes), **options)
    return layer, {"T": T, "B": B, "lengths": lengths, "h_0": draw(st.booleans())}


@instruction_sets
@settings(max_examples=40)
@given(calls(), st.integers(1, 3))
def test_the_layer_equals_the_reference(isa, call, threads):
    layer, arguments = call
    oracle, tolerance = twin(layer), TOLERANCE[layer.stats.dtype]
    with cpu.forced(isa, threads):
        actual = both_passes(layer, **arguments)
    assert_all_close(actual, both_passes(oracle, **arguments), tolerance)
    assert_close(layer.stats, oracle.stats, tolerance)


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


@pytest.mark.parametrize("rows", [1, 8], ids=["units split", "rows split"])
def test_an_interrupt_ends_a_long_call_and_changes_nothing(rows):
    layer = ck.RNN(20000, 256)
    before, inputs = snapshot(layer), torch.ones(()).expand(200000 // rows, rows, 20000)  # 2e12 operations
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


def test_a_direct_call_of_the_operator_stays_inside_its_buffers():
    weights = [torch.zeros(8, 3), torch.zeros(8, 7)]
    with pytest.raises(ValueError, match="a weight does not fit"):
        torch.ops.cola_kernels.rnn_forward(torch.zeros(5, 4, 3), None, None, weights, 1, False, "cpp")
