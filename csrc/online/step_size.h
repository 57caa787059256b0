// The step sizes of both updates. Compare reference/step_size.py. Every thread works out the same values.
#pragma once

#include <cmath>

#include "online/rule.h"

namespace cola::COLA_ISA {

constexpr double kNormDecay = 0.99;
constexpr double kQuietPower = 0.01;
constexpr double kSurgeShare = 0.5;

template <class Value, class Real = Value>
COLA_INLINE Value move_norm(Value norm, Value value) {
  return norm + Real(1 - kNormDecay) * (value - norm);
}

// The step of each unit in one layer.
template <class Real>
struct UnitSteps {
  bool normalized;
  Real common, per_row, per_mass;

  // `power` is the sum of (d / w)^2 over the scored rows; `norm` points to its running average.
  COLA_INLINE Vec<Real> operator()(Real* norm, Vec<Real> power) const {
    if (!normalized) return splat(common);
    const Vec<Real> signal = move_norm<Vec<Real>, Real>(load(norm), power * per_row);
    store(norm, signal);
    return common / vsqrt(signal * per_mass + Real(kEps));
  }
};

// Made at each step with n > 0 scored rows and K outputs. Each `power` is a sum over those rows. Moves `norms`.
class StepSize {
 public:
  StepSize(bool normalized, Index K, double* norms, double lr, Index n, double error_power)
      : normalized_(normalized), norms_(norms), per_row_(1.0 / n), rate_(lr) {
    if (!normalized_) return;
    norms[kNormMass] = move_norm(norms[kNormMass], 1.0);
    norms[kNormError] = move_norm(norms[kNormError], error_power * per_row_ / K);
    per_mass_ = 1 / norms[kNormMass];
    v_o_ = norms[kNormError] * per_mass_;
    rate_ = lr * std::sqrt(K * v_o_ / (K * v_o_ + kQuietPower));
  }

  double rate() const { return rate_; }

  double readout(double post_power) const {
    return normalized_ ? over_power(kNormReadout, post_power) / std::sqrt(v_o_ + kEps) : rate_ * per_row_;
  }

  template <class Real>
  UnitSteps<Real> units(Index layer, double pre_power, double factor) const {
    const double common = normalized_ ? over_power(kNormPre + layer, pre_power) : rate_ * per_row_;
    return {normalized_, Real(factor * common), Real(per_row_), Real(per_mass_)};
  }

 private:
  double over_power(Index entry, double power) const {
    norms_[entry] = move_norm(norms_[entry], power * per_row_);
    return rate_ * std::sqrt(per_row_) / std::max(norms_[entry] * per_mass_, kSurgeShare * power * per_row_);
  }

  bool normalized_;
  double* norms_;
  double per_row_, rate_, per_mass_ = 0, v_o_ = 0;
};

}  // namespace cola::COLA_ISA
