// When the average of the weights takes a snapshot. Compare reference/averaging.py.
#pragma once

#include <algorithm>

#include "online/job.h"

namespace cola::COLA_ISA {

// Counts one update in the norms. Returns how far the average now moves to the weights that learn: mostly 0.
inline double snapshot_share(double* norms) {
  constexpr double kSpanShare = 1.0 / 8, kMostSpan = 10000, kMostAge = 80000, kWaitGrowth = 64, kMostWait = 61;
  const double age = norms[kNormAge] = std::min(norms[kNormAge] + 1, kMostAge);
  const double waited = ++norms[kNormWaited];
  if (waited < std::min<double>(1 + Index(age / kWaitGrowth), kMostWait)) return 0;
  norms[kNormWaited] = 0;
  return std::min(1.0, waited / std::clamp(kSpanShare * age, 1.0, kMostSpan));
}

}  // namespace cola::COLA_ISA
