// The forecaster's fixed recurrent net.
#pragma once

#include "common/math.h"
#include "forecast/state.h"

namespace cola::COLA_ISA::forecasting {

// `row` and `next` point at the first of these vectors of units.
template <int Vectors>
void step_units(const float* row, const forecast::Sizes& sizes, const float* hidden, const float* inputs, float* next) {
  const Index width = sizes.hidden_width();
  Vec<float> sums[Vectors] = {};
  const auto add = [&](const float* values, Index count) COLA_LAMBDA {
    for (Index i = 0; i < count; ++i, row += width) {
      unroll<Vectors>([&](auto v) COLA_LAMBDA { sums[v()] += values[i] * load(row + v() * kLanes<float>); });
    }
  };
  add(hidden, sizes.hidden);
  add(inputs, sizes.channels * forecast::kFeatures + 1);
  for (int v = 0; v < Vectors; ++v) store(next + v * kLanes<float>, vtanh(sums[v]));
}

// next = tanh(W [hidden, inputs]). The last input is the bias's 1.
inline void step_net(const float* weights, const forecast::Sizes& sizes, const float* hidden, const float* inputs,
                     float* next) {
  constexpr int kVectors = 6;
  Index first = 0;
  for (; first + kVectors * kLanes<float> <= sizes.hidden_width(); first += kVectors * kLanes<float>) {
    step_units<kVectors>(weights + first, sizes, hidden, inputs, next + first);
  }
  for (; first < sizes.hidden_width(); first += kLanes<float>) {
    step_units<1>(weights + first, sizes, hidden, inputs, next + first);
  }
}

}  // namespace cola::COLA_ISA::forecasting
