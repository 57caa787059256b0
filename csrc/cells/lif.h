// RLIF, and with adaptation RadLIF. The planes are the spike, the potential v and the adaptation w.
#pragma once

#include <cmath>

#include "cells/cell.h"

namespace cola::COLA_ISA {

template <bool Adaptive>
struct Lif : BasicCell {
  static constexpr const char* kName = "lif";
  static constexpr int kState = Adaptive ? 2 : 1, kSaved = 1, kConstants = 4;
  static constexpr bool kSteadyGain = true;

  enum Option { kThreshold, kResetsToZero, kSurrogate, kPerWidth };
  enum Surrogate { kTriangle, kBoxcar, kFastSigmoid, kArctan };

  static void read_options(const CellSpec& spec, double* options) {
    options[kThreshold] = spec.option("threshold");
    options[kResetsToZero] = spec.option("reset");
    options[kSurrogate] = spec.option("surrogate");
    options[kPerWidth] = 1 / spec.option("surrogate_width");
  }

  template <class V>
  COLA_INLINE static void forward(Unit<V>& u, const ElementOf<V>* options) {
    const V lam = u.p[0], beta = u.p[1], a = u.p[2], b = u.p[3];
    const V spike = u.before[0], v_prev = u.before[1];
    V current = u.x[0];
    if constexpr (Adaptive) {
      u.after[2] = beta * u.before[2] + a * v_prev + b * spike;
      current -= u.after[2];
    }
    const V kept = v_prev - (options[kResetsToZero] ? v_prev : splat(options[kThreshold])) * spike;
    const V v = lam * kept + (1 - lam) * current;
    u.after[0] = v > options[kThreshold] ? V{} + 1 : V{};
    u.after[1] = v;
    u.saved[0] = kept - current;
  }

  template <class V>
  COLA_INLINE static V slope(const Unit<V>& u, const ElementOf<V>* options) {
    using Real = ElementOf<V>;
    const V distance = vabs(u.after[1] - options[kThreshold]) * options[kPerWidth];
    if (options[kSurrogate] == kTriangle) return vmax(V{}, 1 - distance);
    if (options[kSurrogate] == kBoxcar) return distance < Real(0.5) ? V{} + 1 : V{};
    if (options[kSurrogate] == kFastSigmoid) return 1 / ((1 + 2 * distance) * (1 + 2 * distance));
    return 1 / (1 + Real(M_PI * M_PI) * distance * distance);
  }

  // The unit's own last spike carries no gradient.
  template <class V>
  COLA_INLINE static void backward(const Unit<V>& u, Gradient<V>& g, const ElementOf<V>* options) {
    const V lam = u.p[0], beta = u.p[1], a = u.p[2];
    const V spike = u.before[0], by_v = g.after[0] + g.after[1];
    g.x[0] = (1 - lam) * by_v;
    g.p[0] = by_v * u.saved[0];
    g.before[1] = lam * by_v * (1 - options[kResetsToZero] * spike);
    if constexpr (Adaptive) {
      const V by_w = g.after[2] - g.x[0];
      g.before[1] += a * by_w;
      g.before[2] = beta * by_w;
      g.p[1] = by_w * u.before[2];
      g.p[2] = by_w * u.before[1];
      g.p[3] = by_w * spike;
    }
  }
};

}  // namespace cola::COLA_ISA
