"""RNN and teaching_signal where they take several tiles or windows, which the shared suite's sizes do not."""

import pytest
import torch

import cola_kernels as ck
from cola_kernels.gpu.common import replay
from cola_kernels.gpu.scan import scans
from tests.rnn_support import assert_all_close, both_passes, make_rnn, twin
from tests.support import TRITON, assert_close


@pytest.mark.parametrize("small_tiles", [False, True])
@pytest.mark.parametrize("rule", ["cola", "bptt"])
def test_a_packed_two_way_layer_equals_the_reference(watch, rule, small_tiles, monkeypatch):
    if small_tiles:
        monkeypatch.setattr(scans, "scan_fits", lambda *_: False)
        monkeypatch.setattr(replay, "GRAPH_STEPS", 2)
        monkeypatch.setattr(scans, "RULE_ROWS", 16)
    layer = make_rnn(TRITON, 3, 18, bidirectional=True, rule=rule)
    oracle, call = twin(layer), {"lengths": [5, 1, 3] * 6, "gaps": True}
    assert_all_close(both_passes(layer, 5, 18, **call), both_passes(oracle, 5, 18, **call), 2e-4)
    assert_close(layer.stats, oracle.stats, 2e-4)
    assert_all_close(both_passes(layer.eval(), 2, 3), both_passes(oracle.eval(), 2, 3), 2e-4)


def test_the_teaching_signal_of_more_rows_than_a_tile(watch):
    steps, results = torch.rand(2, 2, 600, 9), []
    for backend, device in (TRITON, ("reference", "cpu")):
        stats, prev = torch.zeros(6, 9, device=device), None
        for s, slope in steps.to(device):
            delta, prev = ck.ops.teaching_signal(s, slope, stats, prev, s[:, 0] > 0.2, backend=backend)
        results.append({"delta": delta, "prev": prev, "stats": stats})
    assert_all_close(*results, 2e-4)


def test_a_first_step_may_write_over_its_arguments():
    out, stats = TRITON.tensor(torch.rand(4, 3, 5)), TRITON.tensor(torch.zeros(6, 5))
    s = out[0].clone()
    delta, _ = ck.ops.teaching_signal(out[0], out[2], stats, None, backend="triton", out=out)
    assert_close(delta, s, 1e-6)
