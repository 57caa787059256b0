from functools import partial

import hypothesis
import pytest
import torch
from torch.utils._pytree import tree_leaves

from cola_kernels.ops import online, rnn, signal
from tests.support import Backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

KERNELS = [Backend("cpp")]


@pytest.fixture(params=KERNELS, ids=lambda backend: backend.name)
def kernel(request):
    """Each fused back end."""
    return request.param


@pytest.fixture(params=[Backend("reference"), *KERNELS], ids=lambda backend: backend.name)
def backend(request):
    """Each back end, the reference included."""
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _poison_fresh_results(monkeypatch):
    """So that an element which a back end forgets to write cannot pass by luck."""

    def poisoned(allocate, *arguments):
        results = allocate(*arguments)
        for tensor in tree_leaves(results):
            if tensor is not None:
                tensor.fill_(torch.nan)
        return results

    for module, name in (online, "allocate"), (rnn, "_allocate"), (rnn, "_allocate_grads"), (signal, "_allocate"):
        monkeypatch.setattr(module, name, partial(poisoned, getattr(module, name)))
