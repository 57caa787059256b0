// The event-based GRU. The planes are the output y and the state c; the gates are z, f and n.
#pragma once

#include "cells/cell.h"

namespace cola::COLA_ISA {

struct Egru : BasicCell {
  static constexpr const char* kName = "egru";
  static constexpr int kGates = 3, kState = 1, kSaved = 5, kConstants = 1;
  static constexpr bool kSeparateSums = true;

  enum Saved { kZ, kF, kN, kM, kV };

  template <class V>
  COLA_INLINE static void forward(Unit<V>& u, const ElementOf<V>*) {
    const V threshold = u.p[0];
    const V z = u.saved[kZ] = vsigmoid(u.x[0] + u.recurrent[0]);
    const V f = u.saved[kF] = vsigmoid(u.x[1] + u.recurrent[1]);
    const V m = u.saved[kM] = u.recurrent[2];
    const V n = u.saved[kN] = vtanh(u.x[2] + f * m);
    const V v = u.saved[kV] = n + z * (u.before[1] - n);
    u.after[0] = v > threshold ? v : V{};
    u.after[1] = v > threshold ? v - threshold : v;
  }

  template <class V>
  COLA_INLINE static V slope(const Unit<V>& u, const ElementOf<V>*) {
    const V threshold = u.p[0], v = u.saved[kV];
    const V surrogate = ElementOf<V>(0.7) * vmax(V{}, 1 - vabs(v - threshold));
    return (v > threshold ? V{} + 1 : V{}) + v * surrogate;
  }

  // The reset carries no gradient.
  template <class V>
  COLA_INLINE static void backward(const Unit<V>& u, Gradient<V>& g, const ElementOf<V>*) {
    const V z = u.saved[kZ], f = u.saved[kF], n = u.saved[kN], m = u.saved[kM];
    const V by_v = g.after[0] + g.after[1];
    g.x[0] = g.recurrent[0] = by_v * (u.before[1] - n) * z * (1 - z);
    g.x[2] = by_v * (1 - z) * (1 - n * n);
    g.x[1] = g.recurrent[1] = g.x[2] * m * f * (1 - f);
    g.recurrent[2] = g.x[2] * f;
    g.before[1] = by_v * z;
  }
};

}  // namespace cola::COLA_ISA
