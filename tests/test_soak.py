"""An endless stream, as far as a test can have one."""

import sys

import numpy as np
import pytest

import cola_kernels as ck

BLOCK = 100_000


def drifting_stream(rng):
    """Blocks of two noisy waves whose periods wander, and come back every ten million steps."""
    phase, start = np.zeros(2), 0
    while True:
        t = np.arange(start, start + BLOCK + 1)[:, None]
        phases = phase + np.cumsum([0.2, 0.07] * (1 + 0.4 * np.sin(t * 2e-7 * np.pi * np.array([1, 3]))), axis=0)
        yield (np.sin(phases) @ [1, 0.5] + 0.05 * rng.standard_normal(BLOCK + 1))[:, None, None]
        phase, start = phases[-2], start + BLOCK


def resident_kib():
    with open("/proc/self/status") as status:
        return int(status.read().split("VmRSS:")[1].split()[0])


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's resident memory")
def test_a_hundred_million_steps_keep_memory_flat_weights_finite_and_accuracy():
    net, stream, state = ck.OnlineRNN(1, 32, 1, loss="mse", lr=0.01), drifting_stream(np.random.default_rng(0)), None
    losses, memory = np.zeros((10, 100)), []
    for cycle in losses:
        for index in range(len(cycle)):
            block = next(stream)
            _, cycle[index], state = net.learn(block[:-1], block[1:], state, return_outputs=False)
        memory.append(resident_kib())
    repeating_the_last_value = np.mean(np.diff(block, axis=0) ** 2) / 2
    assert all(tensor.isfinite().all() for tensor in net.state_dict().values())
    assert memory[-1] - memory[0] < 4096
    assert losses[-1].mean() < 1.05 * losses[0].mean() < repeating_the_last_value / 2
