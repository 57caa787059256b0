// The outputs are the logits of classes that exclude each other.
#pragma once

#include <cmath>
#include <limits>

#include "losses/loss.h"

namespace cola::COLA_ISA {

struct CrossEntropy {
  static constexpr const char* kName = "cross_entropy";
  static constexpr bool kIds = true;
  static constexpr int kOutputs = 1;

  // Each stage is a loop of its own over the rows, so that the processor overlaps their long chains of dependent
  // operations.
  template <class Real>
  static Score compare(const Comparison<Real>& c) {
    using V = Vec<Real>;
    constexpr int lanes = kLanes<Real>;
    const Matrix<Real> e = c.e;
    const Index rows = c.rows, last = round_up(c.output_size, lanes) - lanes;
    const auto in_last = lane_index<Real>() < Bits<Real>(c.output_size - last);
    const V lowest = splat(std::numeric_limits<Real>::lowest());
    Real *top = c.scratch, *total = c.scratch + rows;

    for (Index b = 0; b < rows; ++b) {
      V most = in_last ? load(e[b] + last) : lowest;
      for (Index k = 0; k < last; k += lanes) most = vmax(most, load(e[b] + k));
      top[b] = max_lanes(most);
    }
    double loss = 0;
    for (Index b = c.counted.first; b < c.counted.end; ++b) {
      if (c.scored[b]) loss += double(c.w[b]) * (top[b] - e[b][c.label[b]]);
    }
    for (Index b = 0; b < rows; ++b) {
      V sum = in_last ? vexp(load(e[b] + last) - top[b]) : V{};
      store(e[b] + last, sum);
      for (Index k = 0; k < last; k += lanes) {
        const V p = vexp(load(e[b] + k) - top[b]);
        store(e[b] + k, p);
        sum += p;
      }
      total[b] = sum_lanes(sum);
    }
    V power{};
    for (Index b = 0; b < rows; ++b) {
      const Real w = c.w[b], per_total = c.scored[b] ? 1 / total[b] : 0;
      const Bits<Real> label = c.scored[b] ? c.label[b] : -1;
      for (Index k = 0; k <= last; k += lanes) {
        const V p = load(e[b] + k) * per_total, error = lane_index<Real>() == Bits<Real>(label - k) ? p - 1 : p;
        store(e[b] + k, w * error);
        power += error * error;
      }
    }
    for (Index b = c.counted.first; b < c.counted.end; ++b) loss += double(c.w[b]) * std::log(total[b]);
    return {loss, sum_lanes(power)};
  }
};

}  // namespace cola::COLA_ISA
