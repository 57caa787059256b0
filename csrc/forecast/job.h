// What surrounds the net in cola_learn.Forecaster. `encode` turns raw samples into the net's inputs and targets, and
// makes the linear forecasts; `blend` mixes the net's outputs with those. Each step needs the one before it.
#pragma once

#include <algorithm>

#include "common/array.h"
#include "common/isa.h"

namespace cola::forecast {

constexpr int kNetLags = 6;
constexpr int kFeatures = 1 + kNetLags;  // per channel: the level, then the latest changes

// The short autoregression reads 1, the level and two changes. The curved one reads 1, the level, three changes and
// the ten products of those four.
constexpr int kShortTerms = 4, kCurvedFactors = 4, kCurvedTerms = 15;

// All that a channel remembers is one row of doubles that starts as zeros: a Channel, its latest changes (newest
// first), and the short, the curved and the long autoregression.
struct Layout {
  Index lags;  // of the long autoregression; 0 turns all three off

  // Whole vectors of every instruction set, so that a saved state suits any machine.
  static constexpr Index padded(Index count) { return (count + 7) / 8 * 8; }
  // A few numbers, the weights and their covariance.
  static constexpr Index regression(Index terms) { return 8 + (1 + terms) * padded(terms); }

  static constexpr Index changes = 24;
  Index history() const { return padded(std::max<Index>(lags, kNetLags)); }
  Index long_terms() const { return 2 + lags; }
  Index short_fit() const { return changes + history(); }
  Index curved_fit() const { return short_fit() + regression(kShortTerms); }
  Index long_fit() const { return curved_fit() + regression(kCurvedTerms); }
  Index size() const { return long_fit() + regression(long_terms()); }
  Index scratch() const { return 2 * (history() + 16); }
};

// One channel's forecast before the net has had its say. All but `base` and `scale` are in units of `scale`.
struct Draft {
  double base, scale;
  double change;      // the blend of no change and the autoregressions
  double best_error;  // the least recent error among those
  double weight;      // the sum of their weights, the best one's being 1
  double target;      // NaN where there is nothing to learn
};

struct Job {
  Layout layout;
  Index steps, channels, forecast;  // the first `forecast` channels are forecast; the rest are outside inputs
  bool learn;                       // false where the samples are themselves forecasts
  double* state;                    // [channels, layout.size()]
  Draft* drafts;                    // [steps, forecast]
};

struct Encoded {
  float* inputs;   // [steps, channels, kFeatures]: what was known before each step
  float* targets;  // [steps, forecast]
  float* rates;    // [steps]: lr as a share of the first
};

// `samples` is [steps, channels], with NaN for a gap. `scratch` is layout.scratch() zeros.
template <Isa>
void encode(const Job& job, const double* samples, const Encoded& out, double* scratch);

// `outputs` and `forecasts` are [steps, forecast].
template <Isa>
void blend(const Job& job, const float* outputs, double* forecasts);

}  // namespace cola::forecast
