"""SLP as numba loops: prefix sums along rows, and running sums down columns. They check nothing."""

import numpy as np
from numba import float32, njit

jit = njit(fastmath=True, error_model="numpy")


@jit
def gain(dW, strengths):
    a, b, c, d = strengths
    m, n = dW.shape
    row_up, row_down = np.empty(m, np.float32), np.empty(m, np.float32)
    column_up, column_down = np.zeros(n, np.float32), np.zeros(n, np.float32)
    for i in range(m):
        ups = downs = float32(0)
        for j in range(n):
            up = max(dW[i, j], float32(0))
            down = up - dW[i, j]
            ups += up
            downs += down
            column_up[j] += up
            column_down[j] += down
        row_up[i], row_down[i] = ups, downs
    for sums, strength in ((row_up, a), (row_down, b), (column_up, c), (column_down, d)):
        sums *= float32(strength / max(sums.max(), 1e-30))
    U = np.empty_like(dW)
    for i in range(m):
        ups, downs = float32(1) + row_up[i], float32(1) + row_down[i]
        for j in range(n):
            up, down = ups + column_up[j], downs + column_down[j]
            U[i, j] = dW[i, j] * (up if dW[i, j] > 0 else down)
    return U


@jit
def _shares(length, radius):
    shares = np.empty(length, np.float32)
    for k in range(length):
        shares[k] = 1 / max(min(k, radius) + min(length - 1 - k, radius), 1)
    return shares


@jit
def _add_row(total, row, ltp, ltd):
    for j in range(len(row)):
        total[j] += row[j] * (ltp if row[j] > 0 else ltd)


@jit
def spread(dW, strengths, radii):
    a, b, c, d = float32(strengths[0]), float32(strengths[1]), float32(strengths[2]), float32(strengths[3])
    (r, s), (m, n) = radii, dW.shape
    across, down = _shares(n, r), _shares(m, s)
    U, A = np.empty_like(dW), np.empty(n, np.float32)
    prefix, running = np.zeros(n + 2 * r + 1, np.float32), np.zeros(n, np.float32)
    inner, high = prefix[r + 1 :], prefix[2 * r + 1 :]
    for i in range(-s, m):
        if i + s < m:
            _add_row(running, dW[i + s], c * down[i + s], d * down[i + s])
        if i > s:
            _add_row(running, dW[i - s - 1], -c * down[i - s - 1], -d * down[i - s - 1])
        if i < 0:
            continue
        row, out, ltp, ltd = dW[i], U[i], c * down[i], d * down[i]
        for j in range(n):
            A[j] = row[j] * (a if row[j] > 0 else b) * across[j]
        total = float32(0)
        for j in range(n):
            total += A[j]
            inner[j] = total
        inner[n:] = total
        for j in range(n):
            out[j] = row[j] + high[j] - prefix[j] - A[j] + running[j] - row[j] * (ltp if row[j] > 0 else ltd)
    return U


@jit
def spread_csr(starts, columns, values, n, strengths, radii):
    """Returns the values alone. Like ours, it counts the siblings in each call."""
    (a, b, c, d), (r, s), m = strengths, radii, len(starts) - 1
    U, B = np.empty_like(values), np.empty_like(values)
    prefix, lows, highs = np.zeros(n + 1), np.empty(n, np.uint32), np.empty(n, np.uint32)
    counts, running = np.zeros(n, np.int32), np.zeros(n)
    for i in range(m):
        row, x, out = columns[starts[i] : starts[i + 1]], values[starts[i] : starts[i + 1]], U[starts[i] :]
        low = high = 0
        for e in range(len(row)):
            while row[low] < row[e] - r:
                low += 1
            while high < len(row) and row[high] <= row[e] + r:
                high += 1
            lows[e], highs[e] = low, high
            prefix[e + 1] = prefix[e] + x[e] * (a if x[e] > 0 else b) / max(high - low - 1, 1)
        for e in range(len(row)):
            out[e] = x[e] + (prefix[highs[e]] - prefix[e + 1]) + (prefix[e] - prefix[lows[e]])
    places, bounds = columns.view(np.uint32), starts.view(np.uint32)  # unsigned: no test for negative indices
    for i in range(-s, m):
        if i + s < m:
            for e in range(bounds[i + s], bounds[i + s + 1]):
                counts[places[e]] += 1
        if i > s:
            for e in range(bounds[i - s - 1], bounds[i - s]):
                counts[places[e]] -= 1
        if i >= 0:
            for e in range(bounds[i], bounds[i + 1]):
                B[e] = values[e] * (c if values[e] > 0 else d) / max(counts[places[e]] - 1, 1)
    for i in range(-s, m):
        if i + s < m:
            for e in range(bounds[i + s], bounds[i + s + 1]):
                running[places[e]] += B[e]
        if i > s:
            for e in range(bounds[i - s - 1], bounds[i - s]):
                running[places[e]] -= B[e]
        if i >= 0:
            for e in range(bounds[i], bounds[i + 1]):
                U[e] += running[places[e]] - B[e]
    return U
