// Half the squared error.
#pragma once

#include "losses/loss.h"

namespace cola::COLA_ISA {

struct Mse : LossOfValues<Mse> {
  static constexpr const char* kName = "mse";
  static constexpr int kOutputs = 1;

  template <class V>
  COLA_INLINE static V of_values(V* o, V y) {
    o[0] -= y;
    return o[0] * o[0] / 2;
  }
};

}  // namespace cola::COLA_ISA
