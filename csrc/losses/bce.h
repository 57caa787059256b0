// The outputs are the logits of independent labels, and the targets their probabilities.
#pragma once

#include "losses/loss.h"

namespace cola::COLA_ISA {

struct Bce : LossOfValues<Bce> {
  static constexpr const char* kName = "bce";
  static constexpr int kOutputs = 1;

  template <class V>
  COLA_INLINE static V of_values(V* o, V y) {
    const V logit = o[0], odds = vexp(-vabs(logit));
    o[0] = (logit > 0 ? V{} + 1 : odds) / (1 + odds) - y;
    return vmax(V{}, logit) - y * logit + log_one_plus(odds);
  }

  // For x from 0 to 1, by the series of 2 atanh(x / (2 + x)).
  template <class V>
  COLA_INLINE static V log_one_plus(V x) {
    using Real = ElementOf<V>;
    const V s = x / (2 + x);
    V sum{};
    for (int power = sizeof(Real) == 4 ? 13 : 33; power > 0; power -= 2) sum = sum * s * s + Real(2.0 / power);
    return s * sum;
  }
};

}  // namespace cola::COLA_ISA
