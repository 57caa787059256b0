// The cells, on one vector of units. Each turns its summed input x into an output h and a slope.
#pragma once

#include "common/math.h"

namespace cola::COLA_ISA {

template <class V>
struct Activation {
  V h, slope;
};

template <class V>
COLA_INLINE Activation<V> tanh_cell(V x) {
  const V h = vtanh(x);
  return {h, 1 - h * h};
}

template <class V>
struct Neurons {
  V lam, beta, a, b;
};

// RLIF and RadLIF. Moves the potential v and the adaptation w. A change of x changes v by 1 - lam times as much.
template <class V>
COLA_INLINE Activation<V> lif_cell(V x, V h_prev, V& v, V& w, const Neurons<V>& neurons) {
  const auto& [lam, beta, a, b] = neurons;
  w = beta * w + a * v + b * h_prev;
  v = lam * (v - h_prev) + (1 - lam) * (x - w);
  return {v > 1 ? V{} + 1 : V{}, vmax(V{}, 1 - vabs(v - 1))};
}

}  // namespace cola::COLA_ISA
