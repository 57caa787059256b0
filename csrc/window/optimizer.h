// The update that ends a window: Adam with decoupled weight decay, or a plain step. Compare reference/optimizer.py.
#pragma once

#include <cmath>

#include "common/math.h"
#include "common/rows.h"
#include "online/job.h"

namespace cola::COLA_ISA::scan {

// The sum of squares of a padded row.
template <class Real>
__attribute__((noinline)) double power_of(const Real* values, Index count) {
  constexpr int lanes = kLanes<Real>;
  const auto sum = [&](Real scale) COLA_LAMBDA {
    Vec<Real> sums[4] = {};
    Index i = 0;
    const auto add = [&](auto n) COLA_LAMBDA {
      const Vec<Real> x = scale * load(values + i + n() * lanes);
      sums[n()] += x * x;
    };
    for (; i + 4 * lanes <= count; i += 4 * lanes) unroll<4>(add);
    for (; i < count; i += lanes) unroll<1>(add);
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) / (double(scale) * scale);
  };
  const double power = sum(1);
  return std::isinf(power) ? sum(0x1p-70) : power;  // the squares may overflow where their root does not
}

// What one update has in common for all that learns.
template <class Real>
class Optimizer {
  using V = Vec<Real>;

 public:
  const double lr, weight_decay;
  const bool adam;

  // `power` is the whole gradient's squared norm, and `age` counts the updates before this one.
  Optimizer(const ModelCall& call, double lr, double power, double age)
      : lr(lr),
        weight_decay(call.model.settings.weight_decay),
        adam(call.design.update == Update::adam),
        clip_(std::min(1.0, kMostNorm / (std::sqrt(power) + kClipEps))),
        m_unbias_(1 / (1 - std::pow(kBetaM, age + 1))),
        v_unbias_(1 / (1 - std::pow(kBetaV, age + 1))) {}

  // Moves the two moments, and returns the step over the rate.
  COLA_INLINE V direction(V gradient, Real* m, Real* v) const {
    if (!adam) return gradient;
    const V g = clip_ * gradient;
    const V new_m = load(m) + Real(1 - kBetaM) * (g - load(m)), new_v = load(v) + Real(1 - kBetaV) * (g * g - load(v));
    store(m, new_m);
    store(v, new_v);
    return m_unbias_ * new_m / (vsqrt(v_unbias_ * new_v) + Real(kAdamEps));
  }

  // A constant after a step. One that is learnt as sigmoid(p) takes the step on p.
  COLA_INLINE static V moved(const ConstantSpec& spec, V value, V step) {
    const V stepped = spec.logit ? value / (value + (1 - value) * vexp(clip(step, kMostLogitStep))) : value - step;
    return vmin(splat(Real(spec.high)), vmax(splat(Real(spec.low)), stepped));
  }

 private:
  static constexpr double kBetaM = 0.9, kBetaV = 0.99, kAdamEps = 1e-8, kMostNorm = 1, kClipEps = 1e-6;
  static constexpr Real kMostLogitStep = 30;

  const Real clip_, m_unbias_, v_unbias_;
};

}  // namespace cola::COLA_ISA::scan
