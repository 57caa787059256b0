import copy
from dataclasses import astuple

import numpy as np
import pytest
import torch

import cola_kernels as ck
from cola_kernels import reference
from tests.support import TOLERANCE, assert_close


def draw(backend, rows, units, dtype=torch.float32):
    return backend.tensor(torch.randn(rows, units), dtype=dtype), backend.tensor(torch.rand(rows, units), dtype=dtype)


def warmed_up(backend, rows=5, units=17):
    stats, prev = backend.tensor(torch.zeros(6, units)), None
    for _ in range(3):
        _, prev = ck.ops.teaching_signal(*draw(backend, rows, units), stats, prev, backend=backend.name)
    return stats, prev


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "units"), [(1, 1), (7, 17), (300, 8), (3, 129)])
def test_follows_the_rule_step_by_step(backend, rows, units, dtype):
    options = {"mu_max": 0.7, "rho_alpha": 0.9, "rho_mu": 0.8, "alpha_max": 0.5}
    stats, prev = backend.tensor(torch.zeros(6, units), dtype=dtype), None
    gain, before, was_scored = reference.LoopGain(*np.zeros((6, units))), None, None
    for step in range(8):
        s, slope = draw(backend, rows, units, dtype)
        scored = (torch.rand(rows) < 0.8) | (step < 2)
        delta, prev = ck.ops.teaching_signal(
            s, slope, stats, prev, backend.tensor(scored), backend=backend.name, **options
        )
        now = reference.teaching_signal(s.cpu().double().numpy(), slope.cpu().double().numpy(), gain.mu)
        if before:
            reference.track_loop_gain(gain, now, before, (scored & was_scored).numpy(), reference.Settings(**options))
        before, was_scored = now, scored
        assert_close(delta, now.delta * scored[:, None].numpy(), TOLERANCE[dtype])
    for actual, expected in zip(stats, astuple(gain), strict=True):
        assert_close(actual, expected, TOLERANCE[dtype])


def test_an_unscored_row_may_hold_anything(backend):
    stats, prev = warmed_up(backend)
    s, slope = draw(backend, 5, 17)
    scored = backend.tensor([True, False, True, True, True])
    clean_stats = stats.clone()
    clean = ck.ops.teaching_signal(s, slope, clean_stats, prev, scored, backend=backend.name)
    s[1], slope[1] = torch.nan, torch.inf
    torch.testing.assert_close(ck.ops.teaching_signal(s, slope, stats, prev, scored, backend=backend.name), clean)
    torch.testing.assert_close(stats, clean_stats)


def test_a_unit_with_an_infinite_gradient_keeps_its_statistics(backend):
    stats, prev = warmed_up(backend)
    before = stats.clone()
    s, slope = draw(backend, 5, 17)
    s[2, 3] = torch.inf
    delta, _ = ck.ops.teaching_signal(s, slope, stats, prev, backend=backend.name)
    assert not delta[2, 3].isfinite()
    assert (stats != before).any(0).tolist() == [unit != 3 for unit in range(17)]


def test_strided_and_narrow_arguments_are_read_and_not_written(backend):
    stats, prev = warmed_up(backend)
    s, slope = (tensor.bfloat16() for tensor in draw(backend, 17, 5))
    arguments = s.T, slope.T[:1].expand(5, 17), stats, prev
    copies = [copy.deepcopy(tensor.float().contiguous()) for tensor in arguments]
    actual = ck.ops.teaching_signal(*arguments, backend=backend.name)
    torch.testing.assert_close(actual, ck.ops.teaching_signal(*copies, backend=backend.name))
    torch.testing.assert_close([tensor.float() for tensor in arguments], copies)


def test_no_rows_change_nothing(backend):
    stats, _ = warmed_up(backend)
    before = stats.clone()
    delta, prev = ck.ops.teaching_signal(*draw(backend, 0, 17), stats, None, backend=backend.name)
    assert delta.shape == (0, 17) and prev.shape == (4, 0, 17) and stats.equal(before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"s": torch.zeros(3)}, r"expected \[rows, units\]"),
        ({"slope": torch.zeros(2, 4)}, r"slope has shape \[2, 4\], expected \[2, 3\]"),
        ({"stats": torch.zeros(3, 6).T}, "updated in place"),
        ({"stats": torch.zeros(6, 3).half()}, "float32 or float64"),
        ({"prev": torch.zeros(4, 5, 3)}, r"expected \[4, 2, 3\]"),
        ({"scored": torch.ones(2, device="meta")}, "scored is on meta"),
        ({"rho_mu": 1.0}, "rho_mu=1.0"),
        ({"backend": "cuda"}, "expected one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"s": torch.zeros(2, 3), "slope": torch.zeros(2, 3), "stats": torch.zeros(6, 3), "prev": None}
    with pytest.raises((ValueError, TypeError), match=message):
        ck.ops.teaching_signal(**arguments | change)


def test_a_slope_that_could_turn_the_signals_sign_is_refused(backend):
    stats, prev = warmed_up(backend)
    stats, (s, slope) = stats.clone(), draw(backend, 5, 17)
    before, slope[2, 3] = stats.clone(), 2
    with pytest.raises(ValueError, match=r"a slope is 2 in size and mu_max is 0.9.*below 0.5"):
        ck.ops.teaching_signal(s, slope, stats, prev, backend=backend.name)
    assert stats.equal(before)

    stats[5] = 0.9  # as an earlier, higher mu_max left it
    delta, _ = ck.ops.teaching_signal(s, slope, stats, prev, mu_max=0.4, backend=backend.name)
    assert_close(delta, s / (1 - 0.4 * slope), 1e-6)


def test_out_holds_both_results_and_may_hold_the_arguments(backend):
    s, slope = backend.tensor(torch.rand(2, 5, 19))
    stats, out = backend.tensor(torch.zeros(2, 6, 19)), torch.stack([s, s, slope, s])
    _, prev = ck.ops.teaching_signal(slope, s, stats[0].clone(), None, backend=backend.name)
    rest = prev, backend.tensor([True, False, True, True, True])
    expected = ck.ops.teaching_signal(s, slope, stats[0], *rest, backend=backend.name)
    delta, now = ck.ops.teaching_signal(out[0], out[2], stats[1], *rest, backend=backend.name, out=out)
    assert now is out
    torch.testing.assert_close((delta, now, stats[1]), (*expected, stats[0]))
    with pytest.raises(ValueError, match=r"out is torch\.float64"):
        ck.ops.teaching_signal(s, slope, stats[1], *rest, out=out.double())
