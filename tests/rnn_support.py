"""What the tests of the autograd layers share."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import cola_kernels as ck
from tests.support import assert_close


def make_rnn(backend, *sizes, kind=ck.RNN, **options):
    return kind(*sizes, backend=backend.name, device=backend.device, **options)


def parts_of(state):
    return list(state) if isinstance(state, tuple) else [state]


def as_state(parts):
    return parts[0] if len(parts) == 1 else tuple(parts)


def twin(layer, backend="reference"):
    """A float64 copy on the CPU."""
    other = copy.deepcopy(layer).to("cpu", torch.float64)
    other.backend = backend
    return other


def both_passes(layer, T, B, *, lengths=None, h_0=True, gaps=False, seed=0):
    """All results and gradients of a call on seeded data, by name. The loss is on the outputs and the last state."""
    like, generator = next(layer.parameters()), torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(like)

    grid = (B, T) if layer.batch_first else (T, B)
    inputs = draw(*grid, layer.input_size).requires_grad_()
    private = len(layer.cell.state) if isinstance(layer, ck.Recurrent) else layer.mode == "LSTM"
    shape = layer.num_layers * (1 + layer.bidirectional), B, layer.hidden_size
    start = [draw(*shape) for _ in range(1 + private)] if h_0 else []
    if h_0 and isinstance(layer, ck.Recurrent) and layer.cell.has_potential:
        start[0] = (start[0] > 0).to(like)
    differentiable = 1 if getattr(layer, "rule", None) == "cola" else 1 + private
    leaves = [part.requires_grad_() for part in start[:differentiable]]
    given = inputs if lengths is None else pack_padded_sequence(inputs, lengths, layer.batch_first, False)
    layer.zero_grad()
    output, final = layer(given, as_state(start) if h_0 else None)
    output, final = output.data if isinstance(output, PackedSequence) else output, parts_of(final)
    g = draw(*output.shape) * ((draw(*output.shape[:-1], 1) > -0.5) if gaps else 1)
    torch.autograd.backward([output, *final[:differentiable]], [g, *(draw(*shape) for _ in range(differentiable))])
    results = {"output": output, "inputs.grad": inputs.grad} | dict(zip(("h_n", "c_n", "w_n"), final, strict=False))
    results |= {f"{name}.grad": leaf.grad for name, leaf in zip(("h_0", "c_0", "w_0"), leaves, strict=False)}
    return results | {f"{name}.grad": each.grad for name, each in layer.named_parameters() if each.requires_grad}


def assert_all_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)
