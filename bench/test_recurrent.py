"""A recurrent LIF layer trained by BPTT under a linear head and SGD: ck.Recurrent beside its peers on the CPU."""

import pytest
import torch

from bench.harness import CORES, THREAD_COUNTS, Table, on_threads
from bench.peers import spiking, spiking_layer

# T, B, H, D. The kernels were tuned on the first four.
SHAPES = [
    (100, 1, 64, 40),
    (100, 32, 128, 128),
    (100, 64, 256, 700),
    (50, 32, 512, 128),
    (250, 5, 190, 33),
    (60, 100, 48, 12),
    (80, 16, 400, 200),
]
OURS, K = "cola-kernels", 10
CONTENDERS = {
    OURS: ("torch", spiking_layer.ours),
    "snnTorch": ("snntorch", spiking.snntorch_bptt),
    "SpikingJelly": ("spikingjelly", spiking.spikingjelly_bptt),
    "JAX scan": ("jax", spiking_layer.jax_scan),
}
TABLE = Table("Microseconds per training step, with 10% input spikes; cases are T, B, H, D")


def case(shape):
    return ", ".join(map(str, shape))


@pytest.mark.parametrize(
    ("name", "threads"), [(name, n) for name in CONTENDERS for n in ([len(CORES)] if name == OURS else THREAD_COUNTS)]
)
@pytest.mark.parametrize("shape", SHAPES, ids=case)
def test_training(measure, shape, name, threads):
    (T, B, H, D), (package, build) = shape, CONTENDERS[name]
    pytest.importorskip(package)
    torch.manual_seed(0)
    with on_threads(threads):
        measure(TABLE, case(shape), name, build(torch.rand(T, B, D) < 0.1, torch.randint(K, (B,)), H, K), per=T)
