// One channel's running level and scale, kept whole through gaps, glitches and a stuck sensor.
#pragma once

#include <cmath>

#include "common/simd.h"
#include "forecast/job.h"

namespace cola::COLA_ISA::forecasting {

constexpr double kClip = 5;       // in units of the scale, or of the level's deviation
constexpr double kWild = 20;      // likewise: a sample this far out may be a glitch
constexpr double kPatience = 32;  // steps of a gap or of one value, after which the last value is simply held
constexpr double kPowerRate = 0.003, kLevelRate = 0.002, kFastRate = 0.02;
constexpr double kMostPowerRatio = 30;  // of the slow average to the fast one
constexpr double kFullLessons = 2048, kLeastLessonShare = 1.0 / 16;

inline double clamp(double x, double limit) { return std::min(limit, std::max(-limit, x)); }

// Counts and flags are doubles too, since the state is one array.
struct Channel {
  double last;                      // the last sample or, in a gap, its stand-in
  double samples, mean, variance;   // of the level
  double moves, power, fast_power;  // of the changes that were not 0
  double missing, repeats;          // the length of the present run of each
  double jumped, jump_from, jump_to, follows_jumps;
  double lessons;    // steps with a target
  double errors[4];  // recent squared errors of no change and of the autoregressions
  double net_error;
  double excess;  // the part of the last change that was clipped, and so is hidden from the net and the regressions
  double sequel_sum, sequel_weight;

  bool idle() const { return missing > kPatience || repeats > kPatience; }

  double level() const { return variance > 0 ? clamp((last - mean) / std::sqrt(variance), kClip) : 0; }

  // True for a wild sample that should count as a gap. If the next sample confirms the jump, that one is taken, and
  // later jumps are followed at once until one proves to be a glitch.
  bool doubts(double y) {
    const auto beyond = [](double distance, double square) { return distance * distance > kWild * kWild * square; };
    const bool second = jumped;
    if (second) follows_jumps = std::abs(y - jump_to) < std::abs(y - jump_from);
    jumped = !second && moves >= 8 && beyond(y - last, power) && beyond(y - mean, variance);
    if (jumped) jump_from = last, jump_to = y;
    return jumped && !follows_jumps;
  }

  // What has come after an excess, as a share of it: -1 after glitches, 0 after steps, about 0.5 along ramps.
  double sequel() const { return sequel_sum / (sequel_weight + 100) * excess; }

  void track_sequel(double surprise) {
    if (excess == 0) return;
    const double weight = std::min(excess * excess / power, 1000.0);
    sequel_sum = 0.95 * sequel_sum + weight * clamp(surprise / excess, 1);
    sequel_weight = 0.95 * sequel_weight + weight;
  }

  // A mature regression needs only some of the steps. The golden ratio picks them, so that no season is in step.
  bool regressions_learn() const {
    const double phase = lessons * 0.6180339887498949;
    return phase - std::floor(phase) < std::max(kLeastLessonShare, kFullLessons / lessons);
  }

  // Moves on by one step, to the sample y or, in a gap, by `change`.
  void advance(double y, double change, bool learn) {
    if (std::isnan(y)) {
      last += change, ++missing;
      return;
    }
    last = y, missing = 0, repeats = change == 0 ? repeats + 1 : 0;
    if (learn) track_scale(change);
    if (!idle()) track_level(y);
  }

  void track_scale(double change) {
    if (change == 0) return;
    const double square = power > 0 ? std::min(change * change, kClip * kClip * power) : change * change;
    const double first = 1 / ++moves;
    power += std::max(kPowerRate, first) * (square - power);
    fast_power += std::max(kFastRate, first) * (square - fast_power);
    // The stream has become far quieter, so the level's statistics are out of date as well.
    if (power > kMostPowerRatio * fast_power) {
      power = kMostPowerRatio * fast_power;
      samples = std::min(samples, 1 / kFastRate);
    }
  }

  void track_level(double y) {
    const double rate = std::max(kLevelRate, 1 / ++samples);
    const double away = power > 0 ? clamp(y - mean, kWild * std::sqrt(variance + power)) : y - mean;
    mean += rate * away;
    variance = (1 - rate) * (variance + rate * away * away);
  }
};
static_assert(sizeof(Channel) <= forecast::Layout::changes * sizeof(double));

}  // namespace cola::COLA_ISA::forecasting
