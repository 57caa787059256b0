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

  V S{}, Q{};
  for (Index i = 0; i < count; ++i) {
    const V delta = load(now.delta[paired[i]]), delta_prev = load(prev.delta[paired[i]]);
    S += delta * delta_prev;
    Q += delta_prev * delta_prev;
  }
  S = average(kStatS, S, settings.rho_alpha);
  Q = average(kStatQ, Q, settings.rho_alpha);
  const V alpha = clip(S / (Q + Real(kEps)), settings.alpha_max);
  store(stats[kStatAlpha], alpha);

  V SAC{}, SAA{};
  for (Index i = 0; i < count; ++i) {
    const Index b = paired[i];
    const V s = load(now.s[b]), carried = alpha * load(prev.s[b]);
    const V A = load(now.slope[b]) * carried - load(prev.slope[b]) * s;
    const V C = carried - s;
    SAC += A * C;
    SAA += A * A;
  }
  SAC = average(kStatSAC, SAC, settings.rho_mu);
  SAA = average(kStatSAA, SAA, settings.rho_mu);
  store(stats[kStatMu], clip(SAC / (SAA + Real(kEps)), settings.mu_max));
}

}  // namespace cola::COLA_ISA
