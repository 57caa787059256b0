// The outputs are the targets' means, then their log variances.
#pragma once

#include "losses/loss.h"

namespace cola::COLA_ISA {

struct Gaussian : LossOfValues<Gaussian> {
  static constexpr const char* kName = "gaussian";
  static constexpr int kOutputs = 2;
  static constexpr double kMostLogVariance = 14;

  // A log variance past the clip gets only a gradient that brings it back.
  template <class V>
  COLA_INLINE static V of_values(V* o, V y) {
    const V error = o[0] - y, log_variance = clip(o[1], kMostLogVariance);
    const auto [power, even, odd] = split_exp(-log_variance);
    o[0] = error * power * (even + odd) / (even - odd);
    const V surprise = error * o[0], by_log_variance = (1 - surprise) / 2;
    o[1] = (o[1] - log_variance) * by_log_variance < 0 ? V{} : by_log_variance;
    return (log_variance + surprise) / 2;
  }
};

}  // namespace cola::COLA_ISA
