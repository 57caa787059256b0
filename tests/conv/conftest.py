import pytest
import torch

from cola_kernels.ops.conv import call, native_loop


@pytest.fixture
def torch_loop(monkeypatch):
    monkeypatch.setattr(native_loop, "can_run", lambda model: False)


@pytest.fixture(params=["cpp", "own", "torch"])
def engine(request):
    """The engine "own" runs the encoder in torch and the cell in C++. "torch" is the GPU's loop."""
    if request.param == "torch":
        request.getfixturevalue("torch_loop")
    return request.param


@pytest.fixture(autouse=True)
def _poison_fresh_maps(monkeypatch):
    def poisoned(*arguments, allocate=call.allocate):
        results = allocate(*arguments)
        for tensor in results[:3]:
            if tensor is not None:
                tensor.fill_(torch.nan)
        return results

    monkeypatch.setattr(call, "allocate", poisoned)
