// Runs a level model: a baseline, plus an autoregression of the deviations from it. Python fits them.
#pragma once

#include "forecast/channel.h"

namespace cola::COLA_ISA::forecasting {

// A count from the state, within [0, most] whatever the state holds.
inline Index count_within(double count, Index most) { return count > 0 ? Index(std::min<double>(count, most)) : 0; }

inline double to_model(const LevelModel& model, double y) {
  return model.rooted ? std::copysign(std::sqrt(std::abs(y)), y) : y;
}

inline double from_model(const LevelModel& model, double z) { return model.rooted ? z * std::abs(z) : z; }

// The median of the samples whole periods before the one `ahead` steps after the first `seen`. Where their number is
// even, the stream's centre breaks the tie. NaN where there are none.
inline double seasonal_baseline(const LevelModel& model, const double* history, Index seen, Index ahead) {
  const Index period = std::max<Index>(1, count_within(model.period, kHistory));
  const Index oldest = std::max<Index>(0, seen + kRehearsed - kHistory);
  double sorted[kMostCycles + 1];
  int count = 0;
  const auto insert = [&](double value) {
    for (int i = 0; i < count; ++i) {
      const double lower = std::min(sorted[i], value);
      value = std::max(sorted[i], value);
      sorted[i] = lower;
    }
    sorted[count++] = value;
  };
  Index t = seen + (ahead - 1) % period - period;
  for (int cycle = 0; cycle < kMostCycles && t >= oldest; ++cycle, t -= period) {
    if (!std::isnan(history[t % kHistory])) insert(history[t % kHistory]);
  }
  if (count == 0) return NAN;
  if (count % 2 == 0) insert(model.centre);
  return to_model(model, sorted[count / 2]) + (ahead - 1) / period * model.drift;
}

// `weights` are for 1, the channel's own last values, and each outside input's last values.
inline double outside_baseline(const LevelModel& model, const double* weights, const Channel* inputs, Index count) {
  double sum = *weights++;
  for (const double value : model.recent) sum += *weights++ * value;
  for (Index e = 0; e < count; ++e) {
    for (const double value : inputs[e].recent) sum += *weights++ * value;
  }
  return sum;
}

struct LevelGuess {
  double baseline, deviation;
};

inline double next_deviation(const LevelModel& model) {
  return dot(model.weights, model.deviations, padded(count_within(model.order, kMostOrder)));
}

// In a gap, and for a deviation beyond the model's bounds, the model goes on from its own guess.
inline void advance(LevelModel& model, LevelGuess guess, double y) {
  double deviation = to_model(model, y) - guess.baseline;
  const bool within = deviation >= model.low && deviation <= model.high;
  if (!std::isnan(y)) model.strays = within ? 0 : model.strays + 1;
  if (!within) deviation = guess.deviation;
  push(model.deviations, count_within(model.order, kMostOrder), deviation);
  if (within && (model.guessed == 1 || model.guessed == 2) && model.order > 3) {
    // A short gap is bridged as in the fit. Guesses left in it could drift, where they are never put to the test.
    const int steps = model.guessed + 1;
    for (int i = 1; i < steps; ++i) model.deviations[i] = deviation + (model.deviations[steps] - deviation) * i / steps;
  }
  model.guessed = within ? 0 : model.guessed + 1;
  model.recent[1] = model.recent[0];
  model.recent[0] = guess.baseline + deviation;
}

}  // namespace cola::COLA_ISA::forecasting
