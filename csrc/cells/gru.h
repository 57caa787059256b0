// nn.GRU's step. The gates are r, z and n, and the constant is b_hn.
#pragma once

#include "cells/cell.h"

namespace cola::COLA_ISA {

struct Gru : BasicCell {
  static constexpr const char* kName = "gru";
  static constexpr int kGates = 3, kSaved = 4, kConstants = 1;
  static constexpr bool kSeparateSums = true;

  enum Saved { kR, kZ, kN, kM };

  template <class V>
  COLA_INLINE static void forward(Unit<V>& u, const ElementOf<V>*) {
    const V r = u.saved[kR] = vsigmoid(u.x[0] + u.recurrent[0]);
    const V z = u.saved[kZ] = vsigmoid(u.x[1] + u.recurrent[1]);
    const V m = u.saved[kM] = u.recurrent[2] + u.p[0];
    const V n = u.saved[kN] = vtanh(u.x[2] + r * m);
    u.after[0] = n + z * (u.before[0] - n);
  }

  template <class V>
  COLA_INLINE static void backward(const Unit<V>& u, Gradient<V>& g, const ElementOf<V>*) {
    const V r = u.saved[kR], z = u.saved[kZ], n = u.saved[kN], m = u.saved[kM];
    const V by_h = g.after[0];
    g.x[1] = g.recurrent[1] = by_h * (u.before[0] - n) * z * (1 - z);
    g.x[2] = by_h * (1 - z) * (1 - n * n);
    g.x[0] = g.recurrent[0] = g.x[2] * m * r * (1 - r);
    g.recurrent[2] = g.p[0] = g.x[2] * r;
    g.before[0] = by_h * z;
  }
};

}  // namespace cola::COLA_ISA
