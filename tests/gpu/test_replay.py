"""A stream capture breaks other threads' dropout and synchronisation, so none is hidden while there are any."""

from unittest import mock

import torch

from cola_kernels.gpu.common import replay, runtime


def test_work_is_captured_only_by_a_lone_thread_and_runs_once_a_call(monkeypatch):
    work, graph = mock.Mock(), mock.Mock()
    monkeypatch.setattr(runtime, "INTERPRETED", False)
    monkeypatch.setattr(replay, "_capture", mock.Mock(return_value=graph))
    captures, counts = replay.Captures(torch.device("cpu")), []
    for threads in 1, 2, 2, 1, 2:
        monkeypatch.setattr(replay, "threading", mock.Mock(active_count=mock.Mock(return_value=threads)))
        captures.run(work, 0)
        counts.append((work.call_count, graph.replay.call_count))
    assert counts == [(1, 0), (2, 0), (3, 0), (3, 1), (3, 2)]
    assert replay._capture.call_count == 1
