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

// The rule's two fits, each as sums over rows and as what it makes of them. All work on the first vector of units in
// `stats` ([StatRow, units]), `now` and `prev`. `paired` lists `count` rows that are scored at this step and the last.

template <class Real>
COLA_INLINE Vec<Real> move_stat(Real* stat, Vec<Real> sum, Index count, double rho) {
  const Vec<Real> value = load(stat) + Real(1 - rho) * (sum * (Real(1) / count) - load(stat));
  store(stat, value);
  return value;
}

// The sums for S and Q.
template <class Real, class Rows>
COLA_INLINE auto persistence_sums(const Signal<Real>& now, const Signal<Real>& prev, Rows paired, Index count) {
  using V = Vec<Real>;
  return sum_over<V>(paired, count, [&](Index b, V& S, V& Q) COLA_LAMBDA {
    const V delta = load(now.delta[b]), delta_prev = load(prev.delta[b]);
    S += delta * delta_prev;
    Q += delta_prev * delta_prev;
  });
}

template <class Real>
COLA_INLINE Vec<Real> fit_alpha(Matrix<Real> stats, Vec<Real> S, Vec<Real> Q, Index count, const Settings& settings) {
  S = move_stat(stats[kStatS], S, count, settings.rho_alpha);
  Q = move_stat(stats[kStatQ], Q, count, settings.rho_alpha);
  const Vec<Real> alpha = clip(S / (Q + Real(kEps)), settings.alpha_max);
  store(stats[kStatAlpha], alpha);
  return alpha;
}

// The sums for SAC and SAA.
template <class Real, class Rows>
COLA_INLINE auto gain_sums(Vec<Real> alpha, const Signal<Real>& now, const Signal<Real>& prev, Rows paired,
                           Index count) {
  using V = Vec<Real>;
  return sum_over<V>(paired, count, [&](Index b, V& SAC, V& SAA) COLA_LAMBDA {
    const V s = load(now.s[b]), carried = alpha * load(prev.s[b]);
    const V A = load(now.slope[b]) * carried - load(prev.slope[b]) * s;
    const V C = carried - s;
    SAC += A * C;
    SAA += A * A;
  });
}

template <class Real>
COLA_INLINE void fit_mu(Matrix<Real> stats, Vec<Real> SAC, Vec<Real> SAA, Index count, const Settings& settings) {
  SAC = move_stat(stats[kStatSAC], SAC, count, settings.rho_mu);
  SAA = move_stat(stats[kStatSAA], SAA, count, settings.rho_mu);
  store(stats[kStatMu], clip(SAC / (SAA + Real(kEps)), settings.mu_max));
}

// Fits alpha, then mu, where one thread has all the rows.
template <class Real, class Rows>
COLA_INLINE void track_loop_gain(Matrix<Real> stats, const Signal<Real>& now, const Signal<Real>& prev, Rows paired,
                                 Index count, const Settings& settings) {
  if (!count) return;
  const auto [S, Q] = persistence_sums(now, prev, paired, count);
  const Vec<Real> alpha = fit_alpha(stats, S, Q, count, settings);
  const auto [SAC, SAA] = gain_sums(alpha, now, prev, paired, count);
  fit_mu(stats, SAC, SAA, count, settings);
}

}  // namespace cola::COLA_ISA
