"""What the tests of `RNN` share."""

import copy

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import cola_kernels as ck
from tests.support import assert_close


def make_rnn(backend, *sizes, **options):
    return ck.RNN(*sizes, backend=backend.name, device=backend.device, **options)


def twin(layer, backend="reference"):
    """A float64 copy on the CPU."""
    other = copy.deepcopy(layer).to("cpu", torch.float64)
    other.backend = backend
    return other


def both_passes(layer, T, B, *, lengths=None, h_0=True, gaps=False, seed=0):
    """All results and gradients of a call on seeded data, by name. The loss is on the outputs and on h_n."""
    like, generator = next(layer.parameters()), torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(like)

    grid = (B, T) if layer.batch_first else (T, B)
    inputs = draw(*grid, layer.input_size).requires_grad_()
    start = draw(len(layer.all_weights), B, layer.hidden_size).requires_grad_() if h_0 else None
    given = inputs if lengths is None else pack_padded_sequence(inputs, lengths, layer.batch_first, False)
    layer.zero_grad()
    output, h_n = layer(given, start)
    output = output.data if isinstance(output, PackedSequence) else output
    g = draw(*output.shape) * ((draw(*output.shape[:-1], 1) > -0.5) if gaps else 1)
    torch.autograd.backward([output, h_n], [g, draw(*h_n.shape)])
    results = {"output": output, "h_n": h_n, "inputs.grad": inputs.grad}
    if h_0:
        results["h_0.grad"] = start.grad
    return results | {f"{name}.grad": weight.grad for name, weight in layer.named_parameters()}


def assert_all_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)
