import os
from functools import partial
from importlib.util import find_spec

import hypothesis
import pytest
import torch
from torch.utils._pytree import tree_leaves

from cola_kernels.cpu import online as cpu_online
from cola_kernels.ops.online import call as online
from cola_kernels.ops.scan import direction
from cola_kernels.ops.signal import operator as signal
from tests.support import TRITON, Backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

KERNELS = [Backend("cpp")]
if find_spec("triton"):
    KERNELS.append(TRITON)
    if TRITON.interpreted:
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
        from tests.gpu.interpreter import emulate_tensor_cores, speed_up

        speed_up()
        emulate_tensor_cores()
else:
    collect_ignore = ["gpu"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        on_triton = hasattr(item, "callspec") and any(value is TRITON for value in item.callspec.params.values())
        if on_triton or item.path.is_relative_to(config.rootpath / "tests" / "gpu"):
            item.add_marker(pytest.mark.triton)
        if on_triton and TRITON.interpreted and item.get_closest_marker("long"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU: too many steps for Triton's interpreter"))
        sample = item.get_closest_marker("interpreted_sample") if on_triton and TRITON.interpreted else None
        if sample and not any(part in item.name for part in sample.args):
            item.add_marker(pytest.mark.full)
        if on_triton and "compile" in item.originalname:
            item.add_marker(pytest.mark.full)  # tracing is slow, and does not look inside a back end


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
def _full_fp32(monkeypatch):
    """The usual tolerances are those of fp32. The tests of TF32 turn it back on."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def _no_trials(monkeypatch):
    """On a GPU, a wrong kernel must fail its test instead of giving way to another path."""
    if not TRITON.interpreted:
        monkeypatch.setattr("cola_kernels.ops.paths.choice.needs_trial", lambda device: False)


@pytest.fixture(autouse=True)
def _poison_fresh_results(monkeypatch):
    """So that an element which a back end forgets to write cannot pass by luck."""

    def poisoned(allocate, *arguments):
        results = allocate(*arguments)
        for tensor in tree_leaves(results):
            if tensor is not None:
                tensor.fill_(torch.nan)
        return results

    monkeypatch.setattr(cpu_online, "POISON", True)
    for module, name in (online, "allocate"), (direction, "allocate_deltas"), (signal, "allocate"):
        monkeypatch.setattr(module, name, partial(poisoned, getattr(module, name)))
