// The losses. Each turns the outputs in the live rows of `e` into w times the loss's gradient, in place. Rows are
// padded to whole vectors, and the padding ends as 0. Compare reference/losses.py.
#pragma once

#include <cmath>

#include "common/math.h"
#include "online/feed.h"

namespace cola::COLA_ISA {

struct Score {
  double loss;         // the sum of w l over the rows in `counted`
  double error_power;  // the sum of (e / w)^2 over all scored rows
};

// Each stage is a loop of its own over the rows, so that the processor overlaps their long chains of dependent
// operations. `scratch` holds 2 B values.
template <class Real>
Score cross_entropy(const Feed<Real>& feed, Matrix<Real> e, Index K, Range counted, Real* scratch) {
  using V = Vec<Real>;
  constexpr int lanes = kLanes<Real>;
  const Index live = feed.live, last = round_up(K, lanes) - lanes;
  const auto in_last = lane_index<Real>() < Bits<Real>(K - last);
  const V lowest = splat(std::numeric_limits<Real>::lowest());
  Real *top = scratch, *total = scratch + live;

  for (Index b = 0; b < live; ++b) {
    V most = in_last ? load(e[b] + last) : lowest;
    for (Index k = 0; k < last; k += lanes) most = vmax(most, load(e[b] + k));
    top[b] = max_lanes(most);
  }
  double loss = 0;
  for (Index b = counted.first; b < counted.end; ++b) {
    if (feed.scored[b]) loss += double(feed.w[b]) * (top[b] - e[b][feed.label[b]]);
  }
  for (Index b = 0; b < live; ++b) {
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
  for (Index b = 0; b < live; ++b) {
    const Real w = feed.w[b], per_total = feed.scored[b] ? 1 / total[b] : 0;
    const Bits<Real> label = feed.scored[b] ? feed.label[b] : -1;
    for (Index k = 0; k <= last; k += lanes) {
      const V p = load(e[b] + k) * per_total, error = lane_index<Real>() == Bits<Real>(label - k) ? p - 1 : p;
      store(e[b] + k, w * error);
      power += error * error;
    }
  }
  for (Index b = counted.first; b < counted.end; ++b) loss += double(feed.w[b]) * std::log(total[b]);
  return {loss, sum_lanes(power)};
}

template <class Real>
Score squared_error(const Feed<Real>& feed, Matrix<Real> e, Index K, Range counted) {
  using V = Vec<Real>;
  V loss{}, power{};
  for (Index b = 0; b < feed.live; ++b) {
    V squares{};
    for (Index k = 0; k < K; k += kLanes<Real>) {
      const V y = load(feed.y[b] + k), error = !feed.scored[b] ? V{} : y == y ? load(e[b] + k) - y : V{};
      store(e[b] + k, feed.w[b] * error);
      squares += error * error;
    }
    power += squares;
    if (b >= counted.first && b < counted.end) loss += feed.w[b] * squares;
  }
  return {sum_lanes(loss) / 2.0, sum_lanes(power)};
}

}  // namespace cola::COLA_ISA
