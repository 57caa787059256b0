import itertools
import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cola_kernels import cpu
from cola_kernels.reference import slp as reference
from cola_kernels.slp import gain, preset, radii, spread

STRENGTHS = (0.5, 0.3, 0.2, 0.25)
TOLERANCE = {np.float32: 3e-6, np.float64: 1e-12}

EXAMPLE = np.array([[0.4, 0, -0.2, 0], [0, -0.6, 0, 0], [0, 0.2, -0.2, 0.6]])
EXAMPLE_MASK = np.array([[1, 0, 1, 1], [1, 1, 1, 0], [0, 1, 1, 1]], bool)
EXAMPLE_STRENGTHS = (0.5, 0.5, 0, 0.25)


def csr(values, mask):
    """Stores every synapse, zeros included."""
    return scipy.sparse.csr_array((values[mask], np.nonzero(mask)), shape=mask.shape)


def torch_csr(matrix):
    with warnings.catch_warnings(action="ignore"):  # torch calls its CSR support beta
        parts = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)


def random_update(shape, density=1.0, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    mask = rng.random(shape) < density
    return (rng.standard_normal(shape) * mask * (rng.random(shape) < 0.8)).astype(dtype), mask


def assert_near(actual, expected):
    actual = actual.toarray() if scipy.sparse.issparse(actual) else actual
    allowed = TOLERANCE[actual.dtype.type] * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=allowed)


@pytest.mark.parametrize(
    ("sigma", "expected"),
    [
        ("max", [[0.5, 0, -4 / 15, 0], [0, -1.05, 0, 0], [0, 0.3, -4 / 15, 0.9]]),
        ("sum", [[7 / 15, 0, -0.24, 0], [0, -0.87, 0, 0], [0, 4 / 15, -0.24, 0.8]]),
    ],
)
def test_gain_matches_the_worked_example(sigma, expected):
    assert_near(reference.gain(EXAMPLE, EXAMPLE_STRENGTHS, sigma), expected)
    assert_near(gain(EXAMPLE, EXAMPLE_STRENGTHS, sigma), expected)
    assert_near(gain(scipy.sparse.csr_array(EXAMPLE), EXAMPLE_STRENGTHS, sigma), expected)


@pytest.mark.parametrize(
    ("mode", "mask", "expected"),
    [
        ("copy", None, [[0.4, -0.05, -0.2, -0.1], [-0.3, -0.6, -0.4, 0], [0.1, -0.05, 0.2, 0.5]]),
        ("share", None, [[0.4, 0.075, -0.2, -0.05], [-0.15, -0.6, -0.25, 0], [0.05, 0.075, 0.15, 0.55]]),
        ("copy", EXAMPLE_MASK, [[0.4, 0, -0.2, -0.1], [-0.3, -0.6, -0.4, 0], [0, -0.05, 0.2, 0.5]]),
        ("share", EXAMPLE_MASK, [[0.4, 0, -0.2, -0.1], [-0.15, -0.6, -0.25, 0], [0, 0, 0.2, 0.55]]),
    ],
)
def test_spread_matches_the_worked_example(mode, mask, expected):
    stored = csr(EXAMPLE, np.ones((3, 4), bool) if mask is None else mask)
    assert_near(reference.spread(EXAMPLE, EXAMPLE_STRENGTHS, (1, 1), mask, mode), expected)
    assert_near(spread(EXAMPLE, EXAMPLE_STRENGTHS, (1, 1), mask, mode), expected)
    assert_near(spread(stored, EXAMPLE_STRENGTHS, (1, 1), mode=mode), expected)


@pytest.mark.parametrize("mode", ["share", "copy"])
def test_the_reference_matches_a_plain_loop(mode):
    dW, mask = random_update((9, 11), 0.6)
    expected = dW.copy()
    for i, j in zip(*np.nonzero(mask), strict=True):
        axon = [(i, k) for k in range(11) if mask[i, k] and 0 < abs(k - j) <= 3]
        dendrite = [(k, j) for k in range(9) if mask[k, j] and 0 < abs(k - i) <= 2]
        for siblings, (ltp, ltd) in ((axon, STRENGTHS[:2]), (dendrite, STRENGTHS[2:])):
            for place in siblings:
                expected[place] += dW[i, j] * (ltp if dW[i, j] > 0 else ltd) / (len(siblings) if mode == "share" else 1)
    assert_near(reference.spread(dW, STRENGTHS, (3, 2), mask, mode), expected)


@settings(max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 170), st.integers(1, 300)),
    reach=st.tuples(st.integers(0, 160), st.integers(0, 160)) | st.tuples(st.integers(0, 20), st.integers(0, 20)),
    strengths=st.tuples(*[st.sampled_from([0, 0.1, 2])] * 4),
    density=st.sampled_from([0.02, 0.3, 1]),
    dtype=st.sampled_from([np.float32, np.float64]),
    mode=st.sampled_from(["share", "copy"]),
    sigma=st.sampled_from(["max", "sum"]),
)
def test_every_path_matches_the_reference(instruction_set, shape, reach, strengths, density, dtype, mode, sigma):
    dW, mask = random_update(shape, density, dtype)
    assert_near(spread(dW, strengths, reach, mode=mode), reference.spread(dW, strengths, reach, mode=mode))
    expected = reference.spread(dW, strengths, reach, mask, mode)
    assert_near(spread(dW, strengths, reach, mask, mode), expected)
    assert_near(spread(csr(dW, mask), strengths, reach, mode=mode), expected)
    for update in (dW, csr(dW, mask)):
        assert_near(gain(update, strengths, sigma), reference.gain(dW, strengths, sigma))


@pytest.mark.parametrize("shape", [(2, 5), (200, 70)])
def test_the_number_of_threads_does_not_change_a_bit(shape):
    dW, mask = random_update(shape, 0.5, np.float32)
    results = []
    for threads in (1, 2, 3):
        with cpu.forced(threads=threads):
            results.append([gain(dW, STRENGTHS), *(spread(dW, STRENGTHS, (9, r), mask) for r in (1, 23, 150))])
    np.testing.assert_array_equal(results[1:], [results[0]] * 2)


def test_gain_adds_the_next_layers_term():
    dW, mask = random_update((20, 30), 0.5)
    after, after_mask = random_update((30, 7), 0.3, seed=1)
    for sigma, update, following in itertools.product(
        ("max", "sum"), (dW, np.asfortranarray(dW), csr(dW, mask)), (after, csr(after, after_mask))
    ):
        actual = gain(update, STRENGTHS, sigma, next_update=following, next_strength=0.4)
        assert_near(actual, reference.gain(dW, STRENGTHS, sigma, after, 0.4))


def test_no_strength_no_radius_or_no_change_leaves_the_update_exactly():
    dW, mask = random_update((40, 50), 0.5, np.float32)
    for update in (dW, csr(dW, mask)):
        for result in (gain(update, [0] * 4), spread(update, [0] * 4, (5, 5)), spread(update, STRENGTHS, (0, 0))):
            assert (result != update).sum() == 0
        assert abs(gain(0 * update, STRENGTHS)).sum() == abs(spread(0 * update, STRENGTHS, (5, 5))).sum() == 0


@pytest.mark.parametrize(
    "operator", [gain, lambda dW, strengths: spread(dW, strengths, (7, 4))], ids=["gain", "spread"]
)
def test_signs_and_scales_behave_as_the_presets_promise(operator):
    dW, _ = random_update((40, 50))
    np.testing.assert_array_equal(operator(4 * dW, STRENGTHS), 4 * operator(dW, STRENGTHS))
    np.testing.assert_array_equal(operator(abs(dW), preset("post")), abs(dW))
    assert (operator(dW, preset("post")) <= dW).all()
    for sides in ("pre", "all"):
        np.testing.assert_array_equal(operator(-dW, preset(sides)), -operator(dW, preset(sides)))


def test_gain_only_enlarges_and_ignores_the_order_of_neurons():
    dW, _ = random_update((40, 50))
    U = gain(dW, STRENGTHS)
    ratios = U[dW != 0] / dW[dW != 0]
    assert not U[dW == 0].any() and ratios.min() >= 1 and ratios.max() <= 1.7 + 1e-12
    shuffle = np.ix_(*map(np.random.default_rng(0).permutation, dW.shape))
    assert_near(gain(dW[shuffle], STRENGTHS), U[shuffle])


@pytest.mark.parametrize("reach", [(3, 5), (70, 60)])
def test_huge_changes_leave_no_residue_outside_their_cross(instruction_set, reach):
    dW = np.zeros((200, 200), np.float32)
    dW[20, 30], dW[21, 30], dW[20, 31] = 1e11, -1.1e-3, 0.37
    touched = reference.spread(dW != 0, [1] * 4, reach) != 0
    np.testing.assert_array_equal(spread(dW, STRENGTHS, reach) != 0, touched)
    np.testing.assert_array_equal(spread(csr(dW, np.ones(dW.shape, bool)), STRENGTHS, reach).toarray() != 0, touched)


def test_sharing_conserves_the_total():
    dW, _ = random_update((40, 50))
    a, b, c, d = STRENGTHS
    extra = (a + c) * dW[dW > 0].sum() + (b + d) * dW[dW < 0].sum()
    assert spread(dW, STRENGTHS, (6, 9)).sum() == pytest.approx(dW.sum() + extra, abs=1e-10)


def test_radii_follow_the_fraction():
    assert [radii((784, 500)), radii((500, 10)), radii((500, 10), 0)] == [(50, 78), (1, 50), (0, 0)]


def test_any_layout_gives_the_same_result_and_is_not_written():
    dW, mask = random_update((30, 44), 0.5)
    unaligned = np.frombuffer(b"\0" + dW.tobytes(), offset=1).reshape(dW.shape)
    layouts = (dW.T, dW[::-1, ::2], np.broadcast_to(dW[0], dW.shape), dW.astype(">f8"), unaligned, dW.tolist())
    for update, synapses in zip(
        layouts, (mask.T, mask[::-1, ::2], np.asfortranarray(mask), *[mask * 3] * 3), strict=True
    ):
        before = np.array(update)
        assert_near(
            spread(update, STRENGTHS, (4, 2), synapses), reference.spread(before, STRENGTHS, (4, 2), synapses != 0)
        )
        assert_near(gain(update, STRENGTHS), reference.gain(before, STRENGTHS))
        np.testing.assert_array_equal(update, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_come_back_as_they_came(dtype, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    dW, mask = random_update((30, 44), 0.5)
    dense = torch.tensor(dW, dtype=dtype, device=device, requires_grad=True)
    expected = torch.tensor(reference.spread(dense.double().numpy(force=True), STRENGTHS, (4, 2), mask)).to(dense)
    torch.testing.assert_close(spread(dense, STRENGTHS, (4, 2), torch.tensor(mask, device=device)), expected)
    sparse = spread(torch_csr(csr(dW, mask)).to(device, dtype), STRENGTHS, (4, 2))
    assert sparse.layout == torch.sparse_csr
    torch.testing.assert_close(sparse.to_dense(), expected)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix])
def test_a_csr_result_has_the_same_pattern_in_its_own_memory(kind):
    update = kind(csr(*random_update((30, 44), 0.2)))
    result = spread(update, STRENGTHS, (4, 2))
    assert type(result) is kind
    for part in ("indptr", "indices"):
        np.testing.assert_array_equal(getattr(result, part), getattr(update, part))
        assert not np.shares_memory(getattr(result, part), getattr(update, part))


def test_dense_and_sparse_masks_go_with_either_update():
    (dW, _), (_, mask) = random_update((30, 44), 0.3), random_update((30, 44), 0.4, seed=1)
    expected = reference.spread(dW, STRENGTHS, (4, 2), mask)
    for synapses in (mask, csr(mask, np.ones_like(mask)), torch_csr(scipy.sparse.csr_array(mask))):
        assert_near(spread(dW, STRENGTHS, (4, 2), synapses), expected)
        result = spread(scipy.sparse.csr_array(dW), STRENGTHS, (4, 2), synapses)
        assert_near(result, expected)
        assert result.nnz == mask.sum()


def test_unsorted_and_repeated_entries_mean_what_they_do_in_scipy():
    update = scipy.sparse.csr_array(([1.0, -2, 3, 4, 0], [3, 0, 3, 2, 1], [0, 3, 3, 5]), shape=(3, 4))
    mask = np.array([[1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0]], bool)
    assert_near(spread(update, STRENGTHS, (3, 2)), reference.spread(update.toarray(), STRENGTHS, (3, 2), mask))
    assert update.indices.tolist() == [3, 0, 3, 2, 1]


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_an_empty_matrix_gives_an_empty_result(shape):
    for update in (np.zeros(shape), scipy.sparse.csr_array(shape)):
        assert gain(update, STRENGTHS).shape == spread(update, STRENGTHS, (2, 2), np.ones(shape)).shape == shape


@pytest.mark.parametrize("width", [2**23, 2**30])
def test_far_apart_entries_of_very_long_rows_stay_apart(width):
    rows = 600
    update = scipy.sparse.csr_array(
        (np.ones(2 * rows, np.float32), np.tile([0, width - 1], rows), np.arange(rows + 1) * 2), shape=(rows, width)
    )
    assert (spread(update, (1, 1, 0, 0), (width - 2, 0)).data == 1).all()
    assert (spread(update, (1, 1, 0, 0), (width, 0)).data == 2).all()


@pytest.mark.parametrize("per_row", [5, pytest.param(100, marks=pytest.mark.full)])
def test_a_layer_of_100000_by_100000_costs_only_its_synapses(per_row):
    size, rng = 100_000, np.random.default_rng(0)
    columns = np.arange(per_row) * (size // per_row) + rng.integers(size // per_row, size=(size, per_row))
    values = rng.random(columns.size, np.float32)
    update = scipy.sparse.csr_array((values, columns.ravel(), np.arange(size + 1) * per_row), shape=(size, size))
    tracemalloc.start()
    result = spread(update, (0.5, 0.5, 0, 0), (size, size))
    both = spread(update, preset("all"), radii(update.shape, 2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rows = values.reshape(size, per_row)
    np.testing.assert_allclose(result.data, (rows + (rows.sum(1)[:, None] - rows) / (2 * per_row - 2)).ravel(), 1e-5)
    assert both.data.sum(dtype=float) == pytest.approx(1.2 * values.sum(dtype=float), rel=1e-3)
    assert peak < 50 * update.nnz


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 2e12])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bad_value_is_named(instruction_set, value, dtype):
    dW = np.ones((70, 37), dtype)
    dW[66, 36] = value
    for update in (dW, np.asfortranarray(dW), scipy.sparse.csr_array(dW), torch.tensor(dW)):
        with pytest.raises(ValueError, match=r"dW\[66, 36\] is"):
            gain(update, STRENGTHS)
        with pytest.raises(ValueError, match=r"dW\[66, 36\] is"):
            spread(update, STRENGTHS, (3, 3))


@pytest.mark.parametrize(
    ("part", "content", "message"),
    [
        ("indptr", [1, 2, 2, 4], "row pointers are"),
        ("indptr", [0, 3, 2, 4], "row pointers are"),
        ("indptr", [0, -5, 2, 4], "row pointers are"),
        ("indptr", [0, 2, 2, 2**40], "row pointers are"),
        ("indptr", [0, 2, 2, 3], "row pointers are"),
        ("indptr", [0, 2, 4], "has 3 row pointers"),
        ("indices", [0, 3, 1], "3 column indices"),
        ("indices", [0, 3, 1, 4], "row 2 has column 4"),
        ("indices", [0, -1, 1, 2], "row 0 has column -1"),
        ("indices", [0, 3, 1, 2**32 + 2], "row 2 has column 4294967298"),
        ("indices", [0.0, 3, 1, 2], "expected integers"),
    ],
)
def test_a_malformed_csr_is_refused(part, content, message):
    good, bad = (scipy.sparse.csr_array(([1.0, 2, 3, 4], [0, 3, 1, 2], [0, 2, 2, 4]), shape=(3, 4)) for _ in range(2))
    setattr(bad, part, np.array(content))
    for call in (
        lambda: gain(bad, STRENGTHS),
        lambda: spread(bad, STRENGTHS, (1, 1)),
        lambda: spread(bad, STRENGTHS, (1, 1), good),
        lambda: spread(good, STRENGTHS, (1, 1), bad),
        lambda: gain(np.ones((2, 3)), STRENGTHS, next_update=bad),
    ):
        with pytest.raises(ValueError, match=f"malformed CSR.*{message}"):
            call()


@settings(max_examples=200)
@given(
    starts=st.lists(st.integers(-2, 8), min_size=2, max_size=2),
    indices=st.lists(st.integers(-1, 5) | st.sampled_from([-(2**31), 2**31 - 1]), min_size=6, max_size=6),
)
def test_any_torch_csr_is_refused_or_right(starts, indices):
    raw = scipy.sparse.csr_array((3, 5))
    raw.indptr, raw.indices, raw.data = np.int32([0, *starts, 6]), np.int32(indices), np.arange(1.0, 7)
    if 0 <= starts[0] <= starts[1] <= 6 and all(0 <= index < 5 for index in indices):
        expected = reference.spread(raw.toarray(), STRENGTHS, (2, 1), raw.toarray() != 0)
        assert_near(spread(torch_csr(raw), STRENGTHS, (2, 1)).to_dense().numpy(), expected)
    else:
        with pytest.raises(ValueError, match="malformed CSR"):
            spread(torch_csr(raw), STRENGTHS, (2, 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"strengths": (0.1, -0.1, 0, 0)}, ValueError, "none negative"),
        ({"strengths": (0.1, np.nan, 0, 0)}, ValueError, "none negative"),
        ({"strengths": 0.1}, ValueError, "expected four numbers"),
        ({"radii": (0.2, 0.2)}, ValueError, "two whole numbers"),
        ({"radii": (1, -1)}, ValueError, "two whole numbers"),
        ({"mode": "gain"}, ValueError, "expected one of 'share', 'copy'"),
        ({"mask": np.ones((4, 3))}, ValueError, r"mask has shape \[4, 3\]"),
        ({"dW": np.ones(4)}, ValueError, "expected a matrix"),
        ({"dW": EXAMPLE * 1j}, TypeError, "expected real numbers"),
        ({"dW": scipy.sparse.coo_array(EXAMPLE)}, TypeError, r"call \.tocsr"),
        ({"dW": torch.tensor(EXAMPLE).to_sparse()}, TypeError, r"call \.to_sparse_csr"),
        ({"dW": scipy.sparse.csr_array((1, 2**31))}, ValueError, "at most 1,073,741,824"),
    ],
)
def test_a_bad_argument_says_what_was_expected(change, error, message):
    with pytest.raises(error, match=message):
        spread(**{"dW": EXAMPLE, "strengths": STRENGTHS, "radii": (1, 1)} | change)
