// nn.LSTM's step. The planes are h and c; the gates are i, f, g and o.
#pragma once

#include "cells/cell.h"

namespace cola::COLA_ISA {

struct Lstm : BasicCell {
  static constexpr const char* kName = "lstm";
  static constexpr int kGates = 4, kState = 1, kSaved = 5, kTracedGates = 3;

  enum Saved { kI, kF, kG, kO, kTanhC };

  template <class V>
  COLA_INLINE static void forward(Unit<V>& u, const ElementOf<V>*) {
    const V i = u.saved[kI] = vsigmoid(u.x[0]);
    const V f = u.saved[kF] = vsigmoid(u.x[1]);
    const V candidate = u.saved[kG] = vtanh(u.x[2]);
    const V o = u.saved[kO] = vsigmoid(u.x[3]);
    u.after[1] = f * u.before[1] + i * candidate;
    u.saved[kTanhC] = vtanh(u.after[1]);
    u.after[0] = o * u.saved[kTanhC];
  }

  template <class V>
  COLA_INLINE static void backward(const Unit<V>& u, Gradient<V>& g, const ElementOf<V>*) {
    const V i = u.saved[kI], f = u.saved[kF], candidate = u.saved[kG], o = u.saved[kO], tanh_c = u.saved[kTanhC];
    const V by_c = g.after[1] + g.after[0] * o * (1 - tanh_c * tanh_c);
    g.x[0] = by_c * candidate * i * (1 - i);
    g.x[1] = by_c * u.before[1] * f * (1 - f);
    g.x[2] = by_c * i * (1 - candidate * candidate);
    g.x[3] = g.after[0] * tanh_c * o * (1 - o);
    g.before[1] = by_c * f;
  }
};

}  // namespace cola::COLA_ISA
