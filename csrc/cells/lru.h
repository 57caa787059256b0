// A resonator: c = lam c_prev + sqrt(1 - |lam|^2) x, with lam = exp(-exp(nu) + i theta). The planes are Re c and Im c.
#pragma once

#include <cmath>

#include "cells/cell.h"

namespace cola::COLA_ISA {

struct Lru : BasicCell {
  static constexpr const char* kName = "lru";
  static constexpr int kOutputs = 2, kSaved = 1, kConstants = 2, kDerived = 5;
  static constexpr bool kSteadyGain = true;

  enum Constant { kNu, kTheta, kRe, kIm, kGain, kDamping, kGainByNu };

  static void derive(double* p) {
    p[kDamping] = std::exp(p[kNu]);
    const double radius = std::exp(-p[kDamping]);
    p[kRe] = radius * std::cos(p[kTheta]);
    p[kIm] = radius * std::sin(p[kTheta]);
    p[kGain] = std::sqrt(1 - radius * radius);
    p[kGainByNu] = p[kDamping] * radius * radius / p[kGain];
  }

  template <class V>
  COLA_INLINE static void forward(Unit<V>& u, const ElementOf<V>*) {
    u.after[0] = u.p[kRe] * u.before[0] - u.p[kIm] * u.before[1] + u.p[kGain] * u.x[0];
    u.after[1] = u.p[kIm] * u.before[0] + u.p[kRe] * u.before[1];
    u.saved[0] = u.x[0];
  }

  template <class V>
  COLA_INLINE static void backward(const Unit<V>& u, Gradient<V>& g, const ElementOf<V>*) {
    g.x[0] = u.p[kGain] * g.after[0];
    g.before[0] = u.p[kRe] * g.after[0] + u.p[kIm] * g.after[1];
    g.before[1] = u.p[kRe] * g.after[1] - u.p[kIm] * g.after[0];
    const V along = g.before[0] * u.before[0] + g.before[1] * u.before[1];
    g.p[kNu] = u.p[kGainByNu] * u.saved[0] * g.after[0] - u.p[kDamping] * along;
    g.p[kTheta] = g.before[1] * u.before[0] - g.before[0] * u.before[1];
  }
};

}  // namespace cola::COLA_ISA
