"""Each scan kernel against the reference, for every cell, while the checker looks for races and stray accesses."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import cola_kernels as ck
from cola_kernels.cells import resolve
from cola_kernels.gpu.common import replay
from cola_kernels.gpu.scan import scans
from cola_kernels.gpu.scan.scans import TritonScans
from cola_kernels.ops.paths.job import made_up_constants
from cola_kernels.ops.scan import oracle
from cola_kernels.spec.scan import Cola, Deltas, Scan, Signal, Tape
from cola_kernels.spec.settings import Settings
from tests.support import TRITON, assert_close

pytestmark = pytest.mark.usefixtures("watch")

T, B, U = 5, 18, 17
CELLS = {name: resolve(name) for name in ("tanh", "rlif", "radlif", "egru", "gru", "lstm", "lru")}
CELLS["dense"] = ck.cells.Tanh(recurrent=False)
STARTS = torch.tensor([0, 18, 35, 43, 45, 46])
ORDERS = {
    "plain": {},
    "packed": {"starts": STARTS},
    "reversed": {"starts": STARTS, "reverse": True},
    "masked": {"live": torch.arange(T)[:, None] < torch.arange(B) % 7},
}
ORDERS["masked"]["resets"] = ORDERS["masked"]["live"] & (torch.arange(T * B).view(T, B) % 4 == 1)


def matrix(axes, usual):
    rows = [()]
    for axis in axes:
        rows = [(*row, value) for row in rows for value in axis]
    return [pytest.param(*row, marks=() if row in usual else pytest.mark.full) for row in rows]


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(scans, "EXACT_RESIDENT_WEIGHTS", 4 * 32 * 32)
    monkeypatch.setattr(replay, "GRAPH_STEPS", 2)


def run(back_end, device, cell, order, rule):
    """A forward scan and a backward one, into strided and poisoned tensors. Returns all that they fill."""
    torch.manual_seed(0)
    order = {name: value.to(device) if torch.is_tensor(value) else value for name, value in ORDERS[order].items()}
    N, G, H, C = int(STARTS[-1]) if "starts" in order else T * B, cell.gates, cell.outputs * U, len(cell.constants)

    def random(*shape):
        return torch.randn(shape).to(device)

    def fresh(*shape):
        return torch.full(shape, torch.nan, device=device) if all(shape) else None

    constants = made_up_constants(cell, U, torch.default_generator).to(device) if C else None
    scan = Scan(cell, U, T, B, constants, **order)
    x, g = random(N, G * U) * (4 if cell.sparse else 1), random(N, 2 * H)[:, H:]
    w_hh = (random(H, G * U) / H**0.5).T if cell.has_recurrence else None
    planes, by_planes = random(2, cell.outputs + len(cell.state), B, U) / 2
    if "live" in order:
        x[~order["live"].flatten()] = g[~order["live"].flatten()] = torch.nan
    tape = Tape(fresh(N, 2 * H)[:, :H], fresh(N, back_end.saved_width(cell, U)))
    deltas = Deltas(fresh(N, G * U), fresh(N, G * U * cell.separate_sums), fresh(C, B, U))
    back_end.forward_scan(scan, x, w_hh, planes, tape)

    cola = None
    if rule in ("tracking", "fixed"):
        g[::3] = 0
        prev = random(4, B, U).sigmoid().index_fill(0, torch.tensor(3, device=device), 1)
        carried = prev if rule == "tracking" and not order else None
        cola = Cola(random(6, U).sigmoid() / 2, Settings(mu_max=0.3), rule == "tracking", carried)
        back_end.cola_scan(scan, tape, g, cola, deltas)
    else:
        back_end.backward_scan(scan, tape, *((g, w_hh) if rule == "exact" else (None, None)), by_planes, deltas)
    return [leaf for leaf in tree_leaves((tape.outputs, planes, by_planes, deltas, cola)) if torch.is_tensor(leaf)]


def assert_equals_the_reference(path, name, order, rule):
    actual = run(TritonScans(path), TRITON.device, CELLS[name], order, rule)
    for index, pair in enumerate(zip(actual, run(oracle, "cpu", CELLS[name], order, rule), strict=True)):
        assert_close(*pair, 2e-4, f"tensor {index}")


USUAL = [
    ("tanh", "resident", "reversed"),
    ("radlif", "resident", "masked"),
    ("lru", "resident", "packed"),
    ("gru", "resident", "plain"),
    ("lstm", "stepped", "masked"),
    ("egru", "stepped", "reversed"),
]


@pytest.mark.parametrize(("name", "path", "order"), matrix([CELLS, ["resident", "stepped"], ORDERS], USUAL))
def test_the_exact_gradient(name, path, order):
    assert_equals_the_reference(path, name, order, "exact")


@pytest.mark.parametrize("name", matrix([["radlif", "gru", "lstm", "lru"]], [("gru",)]))
def test_the_gradient_through_the_units_alone(name):
    assert_equals_the_reference("resident", name, "masked", "traces")


COLA_AXES = [["tanh", "radlif", "egru"], ["plain", "reversed"], ["tracking", "fixed"], [16, 512]]
USUAL_COLA = [
    ("tanh", "plain", "tracking", 512),
    ("radlif", "reversed", "tracking", 16),
    ("egru", "plain", "fixed", 16),
]


@pytest.mark.parametrize(("name", "order", "rule", "rows_in_a_tile"), matrix(COLA_AXES, USUAL_COLA))
def test_cola(name, order, rule, rows_in_a_tile, monkeypatch):
    monkeypatch.setattr(scans, "RULE_ROWS", rows_in_a_tile)
    assert_equals_the_reference("resident", name, order, rule)


def test_the_teaching_signal_of_more_rows_than_a_tile_and_of_steep_slopes():
    steps, results = torch.randint(4, (3, 2, 600, 9)).float(), []
    for back_end, device in (TritonScans("resident"), TRITON.device), (oracle, "cpu"):
        stats, prev = torch.zeros(6, 9, device=device), None
        stats[5, ::2] = 2
        for s, slope in steps.to(device):
            delta, now = torch.empty_like(s), s.new_empty(4, *s.shape)
            back_end.signal(Signal(s, slope, stats, prev, s[:, 0] > 0.2, Settings(), delta, now))
            prev = now
        results.append((delta, prev, stats))
    for pair in zip(*results, strict=True):
        assert_close(*pair, 1e-3)


def test_a_first_step_may_write_over_its_arguments():
    out, stats = TRITON.tensor(torch.rand(4, 3, 5)), TRITON.tensor(torch.zeros(6, 5))
    s = out[0].clone()
    delta, _ = ck.ops.teaching_signal(out[0], out[2], stats, None, backend="triton", out=out)
    assert_close(delta, s, 1e-6)
