// COLA's teaching signal and its running statistics, on one vector of units. Compare reference/rule.py.
#pragma once

#include "common/workspace.h"
#include "online/job.h"

namespace cola::COLA_ISA {

constexpr double kEps = 1e-30;

// One step's s, delta and slope: [rows, units].
template <class Real>
struct Signal {
  Matrix<Real> s, delta, slope;

  Signal column(Index unit) const { return {s.from(0, unit), delta.from(0, unit), slope.from(0, unit)}; }
};

template <class V>
COLA_INLINE V teaching_signal(V s, V slope, V mu) {
  return s / (1 - mu * slope);
}

// Calls add(b, first, second) for each listed row, and returns the two sums. Odd and even rows have sums of their own,
// so that one addition need not wait for the last.
template <class V, class Rows, class Add>
COLA_INLINE std::pair<V, V> sum_over(Rows rows, Index count, Add add) {
  V first{}, second{}, odd_first{}, odd_second{};
  for (Index i = 1; i < count; i += 2) {
    add(rows[i - 1], first, second);
    add(rows[i], odd_first, odd_second);
  }
  if (count % 2) add(rows[count - 1], first, second);
  return {first + odd_first, second + odd_second};
}

// Fits alpha, then mu, for the first vector of units in `stats` ([StatRow, units]), `now` and `prev`. `paired` lists
// the `count` rows that are scored at this step and at the one before.
template <class Real, class Rows>
COLA_INLINE void track_loop_gain(Matrix<Real> stats, const Signal<Real>& now, const Signal<Real>& prev, Rows paired,
                                 Index count, const Settings& settings) {
  using V = Vec<Real>;
  if (!count) return;
  const Real per_row = Real(1) / count;
  const auto average = [&](StatRow row, V sum, double rho) COLA_LAMBDA {
    const V value = load(stats[row]) + Real(1 - rho) * (sum * per_row - load(stats[row]));
    store(stats[row], value);
    return value;
  };

  auto [S, Q] = sum_over<V>(paired, count, [&](Index b, V& S, V& Q) COLA_LAMBDA {
    const V delta = load(now.delta[b]), delta_prev = load(prev.delta[b]);
    S += delta * delta_prev;
    Q += delta_prev * delta_prev;
  });
  S = average(kStatS, S, settings.rho_alpha);
  Q = average(kStatQ, Q, settings.rho_alpha);
  const V alpha = clip(S / (Q + Real(kEps)), settings.alpha_max);
  store(stats[kStatAlpha], alpha);

  auto [SAC, SAA] = sum_over<V>(paired, count, [&](Index b, V& SAC, V& SAA) COLA_LAMBDA {
    const V s = load(now.s[b]), carried = alpha * load(prev.s[b]);
    const V A = load(now.slope[b]) * carried - load(prev.slope[b]) * s;
    const V C = carried - s;
    SAC += A * C;
    SAA += A * A;
  });
  SAC = average(kStatSAC, SAC, settings.rho_mu);
  SAA = average(kStatSAA, SAA, settings.rho_mu);
  store(stats[kStatMu], clip(SAC / (SAA + Real(kEps)), settings.mu_max));
}

}  // namespace cola::COLA_ISA
