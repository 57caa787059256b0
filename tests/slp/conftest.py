import pytest

from cola_kernels import cpu


@pytest.fixture(params=cpu.instruction_sets())
def instruction_set(request):
    """Each one that this machine has, on one thread."""
    with cpu.forced(request.param, 1):
        yield request.param
