// h = max(x, 0).
#pragma once

#include "cells/cell.h"

namespace cola::COLA_ISA {

struct Relu : BasicCell {
  static constexpr const char* kName = "relu";
  static constexpr bool kSteadyGain = true;

  template <class V>
  COLA_INLINE static void forward(Unit<V>& u, const ElementOf<V>*) {
    u.after[0] = vmax(V{}, u.x[0]);
  }

  template <class V>
  COLA_INLINE static V slope(const Unit<V>& u, const ElementOf<V>*) {
    return u.after[0] > 0 ? V{} + 1 : V{};
  }

  template <class V>
  COLA_INLINE static void backward(const Unit<V>&, Gradient<V>& g, const ElementOf<V>*) {
    g.x[0] = g.after[0];
  }
};

}  // namespace cola::COLA_ISA
