// A fixed net of resonators whose units are pooled over time. reference/pooled.py has the equations.
#pragma once

#include "common/array.h"
#include "common/isa.h"
#include "common/team.h"

namespace cola::pooled {

constexpr int kMixtures = 4;  // of the channels, for each bank; resonator j reads mixture j % kMixtures
constexpr int kTaps = 3;      // steps that a bank's filter reads
constexpr int kSources = 4;   // outputs that a unit reads
enum Pool { kCount, kRises, kMaximum, kPools };

// All arrays are contiguous. The fields of spec/pooled.py have the same names.
struct Job {
  Index rows, steps, channels, banks, resonators, units;  // resonators and units are per bank
  const float *mixtures, *filters, *constants;
  const std::int32_t* sources;
  const float *weights, *thresholds;
  const float* inputs;  // [rows, kTaps - 1 + steps, channels]
  const std::int64_t* lengths;
  float* state;  // [rows, banks, 2 * resonators]
  float* pools;  // [rows, banks, kPools, units]
};

template <Isa>
void run(const Job& job, const Runtime& runtime, Watch& watch);

}  // namespace cola::pooled
