import pytest
import torch

from cola_kernels.ops.conv import call


@pytest.fixture(params=["cpp", "torch"])
def engine(request):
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
