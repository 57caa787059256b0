// A loss's entry, as the bindings read it from cola_kernels/spec/losses.py.
#pragma once

#include <string>

#include "common/array.h"

namespace cola {

constexpr double kLimit = 1e12;
constexpr Index kNoClass = -100;

struct LossSpec {
  std::string name;
  bool ids, scores;
  int outputs_per_target;
  double low, high;
};

}  // namespace cola
