"""The choice of path, and what a call promises on a GPU."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from triton.runtime.errors import OutOfResources

import cola_kernels as ck
from cola_kernels.gpu.common import runtime
from cola_kernels.gpu.online import call, paths
from tests.gpu.offline import paths_of
from tests.support import TRITON, assert_matches_reference, assert_unchanged, make_data, snapshot


def path_of(*sizes, **changes):
    return paths_of(*sizes, **changes)[0]


def test_the_table_has_a_path_for_every_size():
    assert [path_of(1, 1), path_of(16, 128), path_of(10**6, 128, learn=False)] == ["single"] * 3
    assert [path_of(64, 128), path_of(16, 129), path_of(16, 2048)] == ["split"] * 3
    assert [path_of(16, 2049), path_of(10**6, 8), path_of(1, 8, D=10**6), path_of(1, 8, K=1000)] == ["tiled"] * 4
    assert [path_of(1, 8, cell=["tanh", "tanh"]), path_of(1, 8, cell="lru")] == ["tiled"] * 2


@pytest.mark.parametrize("cell", ["tanh", "rlif", "radlif", "egru"])
@pytest.mark.parametrize("hopper", [False, True])
def test_the_manuals_first_net_is_one_launch_with_any_cell(cell, hopper):
    assert path_of(64, 128, cell=cell, hopper=hopper) == "split"


def test_the_split_path_needs_room_and_an_order_that_may_vary():
    assert path_of(64, 512) == path_of(16, 512, deterministic=True) == "split"
    assert path_of(64, 512, processors=31) == "tiled"
    assert path_of(64, 512, deterministic=True) == path_of(16, 2048, hopper=False) == "tiled"


def test_all_steps_of_all_members_are_one_launch():
    ensemble = ck.Ensemble(TRITON.net(2, 8, 2) for _ in range(3))
    with mock.patch.object(paths, "launch", wraps=paths.launch) as launch:
        ensemble.learn(**make_data(ensemble[0], 3, 2))
    assert launch.call_count == 1


@pytest.mark.parametrize(
    "refusal", [OutOfResources(2, 1, "shared memory"), RuntimeError("too many blocks in cooperative launch")]
)
def test_a_gpu_that_refuses_the_resident_kernel_gets_the_tiled_ones(refusal):
    net = TRITON.net(2, 8, 2)
    with mock.patch.object(paths.ResidentPath, "launch", side_effect=refusal):
        assert_matches_reference(net, make_data(net, 2, 2))


def test_a_long_call_stops_soon_after_a_bad_value(monkeypatch):
    monkeypatch.setattr(paths, "RESIDENT_STEPS", 1)
    monkeypatch.setattr(call, "STEPS_BETWEEN_CHECKS", 2)
    net = TRITON.net(2, 8, 2)
    data = make_data(net, 1000, 1)
    data["targets"][2] = 7
    with mock.patch.object(paths, "launch", wraps=paths.launch) as launch, pytest.raises(ValueError, match="is 7"):
        net.learn(**data)
    assert launch.call_count == 4


def test_ctrl_c_leaves_a_usable_net(force):
    force("tiled")
    net = TRITON.net(70, 8, 2, tokens=True, weight_decay=3.0)
    data, before, learn = make_data(net, 2, 1), snapshot(net), paths.TiledPath.learn

    def interrupted(*arguments, **options):
        learn(*arguments, **options)
        raise KeyboardInterrupt

    with mock.patch.object(paths.TiledPath, "learn", interrupted), pytest.raises(KeyboardInterrupt):
        net.learn(**data)
    assert_unchanged(net, before)
    assert_matches_reference(net, data)


def test_offsets_beyond_32_bits():
    net = TRITON.net(2, 8, 2)
    memory = torch.empty(2**32 + 2, dtype=torch.uint8, device=TRITON.device)  # of which only three pages are touched
    x, y = torch.randint(3, (3, 1, 2), dtype=torch.uint8, device=TRITON.device), [[0], [1], [1]]
    spread = memory.as_strided(x.shape, (2**31, 0, 1)).copy_(x)
    torch.testing.assert_close(tuple(copy.deepcopy(net).learn(spread, y)), tuple(net.learn(x, y)))


@contextmanager
def graph_of(function):
    """Yields a function that replays `function` and returns its result. Without a GPU, it runs the same code again."""
    if TRITON.interpreted:
        with mock.patch.object(runtime, "capturing", return_value=True):
            yield function
    else:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function()
        yield lambda: graph.replay() or result


def test_a_captured_call_learns_once_at_each_replay_and_keeps_a_fault_for_check(path):
    ensemble = ck.Ensemble(TRITON.net(3, 17, 2, lr=lr) for lr in (0.02, 0.04))
    x, y = map(TRITON.tensor, make_data(ensemble[0], 2, 2).values())
    eager = copy.deepcopy(ensemble)
    expected = [eager.learn(x, y) for _ in range(1 if TRITON.interpreted else 3)]  # this also loads the kernels
    with graph_of(lambda: ensemble.learn(x, y)) as replay:
        for wanted in expected:
            result = replay()
            result.check()
            torch.testing.assert_close(tuple(result), tuple(wanted))
        before = snapshot(ensemble)
        torch.testing.assert_close(before, snapshot(eager))
        x[1, 0, 2] = 1e13
        result = replay()
    assert result.outputs.isnan().all()
    assert_unchanged(ensemble, before)
    with pytest.raises(ValueError, match=r"inputs\[1, 0, 2\]"):
        result.check()
