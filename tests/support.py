"""What the test files share."""

import copy
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_kernels.spec.design import NORMS

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Keeps gloo's sockets on this machine.
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

# Relative RMS error against the float64 reference.
TOLERANCE = {torch.float32: 2e-4, torch.float64: 1e-10}


class Backend(NamedTuple):
    name: str
    device: str = "cpu"

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    def net(self, *sizes, **options):
        return ck.OnlineRNN(*sizes, backend=self.name, device=self.device, **options)

    def tensor(self, values, **options):
        return torch.as_tensor(values, device=self.device, **options)


TRITON = Backend("triton", "cuda" if torch.cuda.is_available() else "cpu")


def data_folder(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs the {name} data in ../shared/data")
    return DATA / name


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(value).detach().cpu().double() for value in (actual, expected))
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_close(actual, expected, tolerance, what="values"):
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{what}: relative RMS error {error:.3g}, allowed {tolerance:.3g}"


def snapshot(module):
    return {name: tensor.detach().cpu().clone() for name, tensor in module.state_dict().items()}


def assert_unchanged(module, before):
    torch.testing.assert_close(snapshot(module), before, rtol=0, atol=0)


def refused(net, error, message, data):
    before = snapshot(net)
    with pytest.raises(error, match=re.escape(message)):
        net.learn(**data)
    assert_unchanged(net, before)


def oracle_of(net):
    """A float64 copy that runs on the NumPy reference."""
    oracle = copy.deepcopy(net).to("cpu", torch.float64)
    oracle.backend = "reference"
    return oracle


def make_data(
    net, T, B, *, seed=0, per_sequence=False, lengths=False, resets=False, gaps=False, weights=False, lr=False
):
    """Arguments for `net.learn`, as time-major NumPy arrays whose values fp32 holds exactly."""
    rng = np.random.default_rng(seed)
    D, K = net.input_size, net.output_size
    if net.tokens:
        inputs = rng.integers(D, size=(T, B))
    elif not net.design.layers[0].cell.sparse:
        inputs = rng.standard_normal((T, B, D), np.float32)
    else:
        inputs = (rng.random((T, B, D)) < 0.15).astype(np.float32)
    grid = (B,) if per_sequence else (T, B)
    ids = net.loss == "cross_entropy"
    draw_values = rng.random if net.loss == "bce" else rng.standard_normal
    targets = rng.integers(K, size=grid) if ids else draw_values((*grid, K), np.float32)
    if gaps:
        targets[rng.random(grid) < 0.3] = -100 if ids else np.nan
        if not ids:
            targets[rng.random(targets.shape) < 0.2] = np.nan
    data = {"inputs": inputs, "targets": targets}
    if lengths:
        data["lengths"] = rng.integers(T + 1, size=B)
    if resets:
        data["resets"] = rng.random((T, B)) < 0.2
    if weights:
        data["step_weights"] = (rng.random((T, B), np.float32) + 0.25) * (rng.random((T, B)) < 0.8)
    if lr:
        data["lr"] = net.lr * rng.random(T, np.float32)
    return data


def assert_same_learning(net, oracle, before, tolerance):
    """Weights are compared by how far they moved, which is far more demanding than comparing their values."""
    actual, expected = snapshot(net), snapshot(oracle)
    resolution = torch.finfo(net.stats.dtype).eps
    for name, _ in net.named_parameters():
        for what, lead in ("average", 0), ("weights that learn", 1):
            start, ours, theirs = (
                tensors[name].double() + lead * tensors.get(f"{name}_lead", 0) for tensors in (before, actual, expected)
            )
            allowed = tolerance * (theirs - start).norm() + 8 * resolution * start.norm()
            assert (ours - theirs).norm() <= allowed, (
                f"{name}, {what}: {relative_error(ours - start, theirs - start):.3g}"
            )
    for row in range(actual["stats"].shape[1]):
        assert_close(actual["stats"][:, row], expected["stats"][:, row], tolerance, f"statistic {row}")
    for name, values in actual.items():
        if name.startswith(("centre", "neurons")) or name.endswith("_moments"):
            assert_close(values, expected[name], tolerance, name)
    counts = torch.tensor([name in ("age", "waited") for name in NORMS] + [False] * net.num_layers)
    assert actual["norms"][counts].tolist() == expected["norms"][counts].tolist()
    assert_close(actual["norms"][~counts], expected["norms"][~counts], tolerance, "norms")


def assert_matches_reference(net, data, state=None):
    """Runs `learn` on the net and on its oracle, and compares all that they return and change."""
    oracle, before, tolerance = oracle_of(net), snapshot(net), TOLERANCE[net.stats.dtype]
    result = net.learn(**data, state=state)
    expected = oracle.learn(**data, state=None if state is None else state.cpu())
    for name in result._fields:
        assert_close(getattr(result, name), getattr(expected, name), tolerance, name)
    assert_same_learning(net, oracle, before, tolerance)
    return result
