"""The C++ windows on each instruction set and number of threads."""

import copy
import signal
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cola_kernels as ck
from cola_kernels import cpu
from cola_kernels.cells import LIF, LRU, Tanh
from tests.support import assert_close, assert_same_learning, assert_unchanged, make_data, oracle_of, snapshot

SPIKES = LIF(adaptive=True, threshold=0.3, rate_penalty=0.3, target_rate=0.1)
CELLS = ["tanh", "gru", "lstm", "egru", SPIKES, LIF(threshold=0.3, recurrent=False), LRU(9), Tanh(recurrent=False)]
MASKS = ("per_sequence", "lengths", "resets", "gaps", "weights", "lr")


@st.composite
def nets(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    cells = draw(st.lists(st.sampled_from(CELLS), min_size=1, max_size=3))
    net = ck.OnlineRNN(
        draw(st.sampled_from([1, 8, 21])),
        [draw(st.sampled_from([18, 36, 50])) for _ in cells],
        draw(st.sampled_from([2, 19])),
        cell=cells,
        rule=draw(st.sampled_from(["bptt", "eprop"])),
        window=draw(st.sampled_from([1, 4, 70])),
        update=draw(st.sampled_from(["adam", "sgd"])),
        loss=draw(st.sampled_from(["cross_entropy", "mse", "bce", "gaussian"])),
        sequence_loss=draw(st.sampled_from(["all", "last"])),
        tokens=draw(st.booleans()),
        layer_lr_ratios=[draw(st.sampled_from([1, 0.5, 0])) for _ in cells],
        readout_decay=draw(st.sampled_from([0, 0.5])),
        lr=0.002,
        dtype=torch.float64,
    )
    shapes = [(1, 1), (9, 3), (5, 1)] + ([(75, 1), (6, 7)] if net.rule == "eprop" else [(6, 35), (3, 110)])
    masks = {name: draw(st.booleans()) for name in MASKS}
    masks["resets"] &= not masks["per_sequence"]
    return net, draw(st.sampled_from(shapes)), masks


def learn_twice(net, shape, masks):
    """The results of both calls, and their inputs' gradients. The second starts from a state with odd strides."""
    state, found = None, []
    for seed in range(2):
        data = make_data(net, *shape, seed=seed, **masks)
        inputs = torch.tensor(data["inputs"], dtype=None if net.tokens else torch.float64)
        inputs.requires_grad_(seed == 1 and not net.tokens)
        result = net.learn(**data | {"inputs": inputs}, state=state)
        state = result.state.mT.contiguous().mT if shape[0] % 2 else result.state
        found += [*result, *(torch.autograd.grad(result.loss, inputs) if inputs.requires_grad else ())]
    return found


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=40)
@given(nets(), st.integers(1, 3))
def test_any_net_learns_as_the_reference_does(case, threads):
    start, shape, masks = case
    oracle, before = oracle_of(start), snapshot(start)
    expected = learn_twice(oracle, shape, masks)
    for isa in cpu.instruction_sets():
        net = copy.deepcopy(start)
        with cpu.forced(isa, threads):
            for ours, theirs in zip(learn_twice(net, shape, masks), expected, strict=True):
                assert_close(ours, theirs, 1e-8)
        assert_same_learning(net, oracle, before, 1e-8)


@pytest.mark.parametrize("plane", [0, -1], ids=["h", "a trace"])
def test_a_fault_that_one_thread_sees_stops_them_all(plane):
    net = ck.OnlineRNN(4, 64, 3, cell="gru", rule="eprop", window=2)
    data = make_data(net, 5, 2)
    state = net.learn(**data).state
    state[0, plane, 1, 63] = torch.inf
    before = snapshot(net)
    with pytest.raises(ValueError, match="state"), cpu.forced(threads=2):
        net.learn(**data, state=state)
    assert_unchanged(net, before)


def test_a_gradient_whose_square_overflows_is_still_clipped():
    net = ck.OnlineRNN(3, 20, 2, cell="lru", rule="bptt", loss="mse", window=4)
    oracle, before = oracle_of(net), snapshot(net)
    data = {name: 1e11 * values for name, values in make_data(net, 4, 2).items()}
    for each in (net, oracle):
        each.learn(**data)
    assert_same_learning(net, oracle, before, 1e-3)


def test_an_interrupt_ends_a_long_call_and_changes_nothing():
    net = ck.OnlineRNN(8, 256, 3, cell="lstm")
    before, T = snapshot(net), 10**6
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        start = time.process_time()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt), cpu.forced(threads=2):
            net.learn(torch.ones(()).expand(T, 4, 8), torch.ones((), dtype=torch.int64).expand(T, 4))
    finally:
        signal.signal(signal.SIGVTALRM, handler)
    assert time.process_time() - start < 2
    assert_unchanged(net, before)
