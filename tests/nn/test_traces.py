"""`traces=` on the autograd layers."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import cola_kernels as ck
from tests.rnn_support import as_state, assert_all_close, make_rnn, parts_of, twin
from tests.support import assert_close
from tests.torch_cells import CELLS

pytestmark = pytest.mark.interpreted_sample("GRU", "RNN")

LAYERS = {
    "GRU": {"kind": ck.GRU},
    "LSTM": {"kind": ck.LSTM, "batch_first": False, "bias": False},
    **{name: {"kind": ck.Recurrent, "cell": CELLS[name]} for name in ("lru", "radlif", "egru")},
}
layers = pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)


def make(backend, **options):
    return make_rnn(backend, 3, 6, dtype=torch.float64, **options)


def draw(layer, T=8, B=4, seed=0):
    generator, like = torch.Generator().manual_seed(seed), layer.weight_ih_l0
    return [2 * torch.randn(T, B, size, generator=generator).to(like) for size in (3, 6)]


def gradients(layer):
    return {name: parameter.grad for name, parameter in layer.named_parameters() if parameter.requires_grad}


def stream(layer, inputs, g, chunks, traces, state=None):
    for u, by_outputs in zip(inputs.split(chunks), g.split(chunks), strict=True):
        outputs, state = layer(u, state, traces=traces)
        outputs.backward(by_outputs)
    return state


def without_recurrence(layer):
    if layer.cell.has_recurrence:
        layer.weight_hh_l0.data.zero_()
    return layer


@layers
def test_chunks_give_whole_bptt_without_recurrent_weights(backend, options):
    layer = without_recurrence(make(backend, **options))
    whole = twin(layer)
    stream(layer, *draw(layer), [1, 1, 0, 4, 2], layer.initial_traces(4))
    inputs, g = draw(whole)
    whole(inputs)[0].backward(g)
    assert_all_close(gradients(layer), gradients(whole), 1e-9)


@pytest.mark.parametrize(
    "options", [each if name == "GRU" else pytest.param(each, marks=pytest.mark.full) for name, each in LAYERS.items()]
)
def test_a_recurrent_stack_equals_the_reference(kernel, options):
    layer = make(kernel, num_layers=2, **options)
    oracle, found = twin(layer), []
    for each in layer, oracle:
        traces = each.initial_traces(4)
        stream(each, *draw(each, 5), [2, 1, 2], traces)
        found.append(gradients(each) | dict(enumerate(traces.tensors)))
    assert_all_close(*found, 1e-9)


def test_the_gradient_is_that_of_the_online_layers_eprop():
    stock, head = torch.nn.LSTM(3, 6).double(), torch.nn.Linear(6, 2).double()
    options = {
        "rule": "eprop",
        "window": 3,
        "update": "sgd",
        "lr": 1.0,
        "sequence_loss": "last",
        "backend": "reference",
    }
    online, layer = ck.OnlineRNN.from_torch(stock, head, **options), ck.convert(stock)
    inputs, labels, state, traces = draw(layer)[0], torch.tensor([0, 1, 1, 0]), None, layer.initial_traces(4)
    online.learn(inputs, labels)
    for chunk in inputs.split(3):
        outputs, state = layer(chunk, state, traces=traces)
    torch.nn.functional.cross_entropy(head(outputs[-1]), labels).backward()
    assert_close(layer.weight_hh_l0.grad, layer.weight_hh_l0 - online.weights().hh, 1e-9)


def test_chunks_without_a_loss_or_without_grad_count_and_losses_may_be_summed(backend):
    layer = without_recurrence(make(backend, kind=ck.LSTM))
    whole, traces, (inputs, g) = twin(layer), layer.initial_traces(4), draw(layer)
    with torch.no_grad():
        _, state = layer(inputs[:2], traces=traces)
    _, state = layer(inputs[2:4], state, traces=traces)
    first, state = layer(inputs[4:6], state, traces=traces)
    second, _ = layer(inputs[6:], state, traces=traces)
    traces.reset()
    torch.cat([first, second]).backward(g[4:])
    whole(inputs.cpu())[0][4:].backward(g[4:].cpu())
    assert_all_close(gradients(layer), gradients(whole), 1e-9)


@pytest.mark.parametrize("rows", [[1, 3], torch.tensor([False, True, False, True])], ids=["indices", "mask"])
def test_a_reset_forgets_those_rows_alone(rows):
    layer = without_recurrence(ck.LSTM(3, 6).double())
    whole, traces, (inputs, g) = twin(layer), layer.initial_traces(4), draw(layer)
    _, state = layer(inputs[:5], traces=traces)
    traces.reset(rows)
    state = as_state([part.index_fill(1, torch.tensor([1, 3]), 0) for part in parts_of(state)])
    stream(layer, inputs[5:], g[5:], 3, traces, state)
    whole(inputs[:, ::2])[0][5:].backward(g[5:, ::2])
    whole(inputs[5:, 1::2])[0].backward(g[5:, 1::2])
    assert_all_close(gradients(layer), gradients(whole), 1e-9)


def test_a_call_without_a_state_starts_new_sequences():
    layer = ck.GRU(3, 6)
    traces, fresh = layer.initial_traces(4), layer.initial_traces(4)
    for each in traces, traces, fresh:
        layer(draw(layer)[0], traces=each)
    assert traces.tensors[0].equal(fresh.tensors[0])


@pytest.mark.parametrize("options", [{}, LAYERS["radlif"]], ids=["RNN", "radlif"])
def test_cola_one_step_at_a_time_is_cola_on_the_whole_sequence(backend, options):
    layer = make(backend, rule="cola", num_layers=2, **options)
    whole, traces = twin(layer), layer.initial_traces(4)
    for seed in range(2):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*cola")
            stream(layer, *draw(layer, 5, seed=seed), [1, 1, 2, 1], traces)
        inputs, g = draw(whole, 5, seed=seed)
        whole(inputs)[0].backward(g)
    assert layer.mu.any()
    assert_all_close(gradients(layer) | {"stats": layer.stats}, gradients(whole) | {"stats": whole.stats}, 1e-9)


def test_cola_says_so_if_chunks_are_backpropagated_out_of_order():
    layer = ck.RNN(3, 6)
    traces, (inputs, _) = layer.initial_traces(4), draw(layer)
    first, state = layer(inputs[:1], traces=traces)
    second, _ = layer(inputs[1:2], state, traces=traces)
    with pytest.warns(UserWarning, match="after each chunk"):
        (first + second).sum().backward()


def test_no_earlier_chunk_is_kept_alive():
    layer, state, seen = ck.LSTM(3, 6), None, []
    traces = layer.initial_traces(4)
    for chunk in draw(layer)[0].split(1):
        _, state = layer(chunk, state, traces=traces)
        seen.append(weakref.ref(traces.tensors[0]))
    gc.collect()
    assert not any(reference() is not None for reference in seen[:-2])


def test_a_stream_goes_on_from_a_pickle():
    layer = ck.GRU(3, 6)
    traces, (inputs, g) = layer.initial_traces(4), draw(layer)
    state = layer(inputs[:4], traces=traces)[1].detach()
    other, its_traces = pickle.loads(pickle.dumps((copy.deepcopy(layer), traces)))
    for each, own in (layer, traces), (other, its_traces):
        stream(each, inputs[4:], g[4:], 2, own, state)
    assert_all_close(gradients(other), gradients(layer), 0)


def test_activation_checkpointing_is_refused():
    layer = ck.GRU(3, 6)
    outputs, _ = checkpoint(layer, draw(layer)[0], traces=layer.initial_traces(4), use_reentrant=False)
    with pytest.raises(RuntimeError, match="would move the traces on twice"):
        outputs.sum().backward()


def test_traces_that_do_not_suit_the_call_are_refused():
    layer, inputs = ck.GRU(3, 6), torch.zeros(2, 4, 3)
    with pytest.raises(ValueError, match="of 5 rows, but the input has 4"):
        layer(inputs, traces=layer.initial_traces(5))
    with pytest.raises(ValueError, match="another layer"):
        layer(inputs, traces=ck.LSTM(3, 6).initial_traces(4))
    with pytest.raises(ValueError, match="PackedSequence"):
        layer(pack_sequence([inputs[0]]), traces=layer.initial_traces(1))
    with pytest.raises(ValueError, match="bidirectional"):
        ck.GRU(3, 6, bidirectional=True).initial_traces(4)
    with pytest.raises(TypeError, match="expected indices or bool"):
        layer.initial_traces(4).reset(torch.ones(4))
