// One channel's running level and scale, kept whole through gaps, glitches and a stuck sensor.
#pragma once

#include <cmath>
#include <cstring>

#include "common/simd.h"
#include "forecast/state.h"

namespace cola::COLA_ISA::forecasting {

using namespace forecast;

constexpr double kClip = 5;       // in units of the scale, or of the level's deviation
constexpr double kWild = 20;      // likewise: a sample this far out may be a glitch
constexpr double kPatience = 32;  // steps of a gap or of one value, after which the regressions rest
constexpr double kPowerRate = 0.003, kLevelRate = 0.002;
constexpr double kLeastQuietMoves = 6, kMostQuietMoves = 128;

inline double clamp(double x, double limit) { return std::min(limit, std::max(-limit, x)); }

// `count` is a whole number of vectors.
inline double dot(const double* a, const double* b, Index count) {
  constexpr Index kStep = kLanes<double>;
  Vec<double> even{}, odd{};
  Index j = 0;
  for (; j + kStep < count; j += 2 * kStep) {
    even += load(a + j) * load(b + j);
    odd += load(a + j + kStep) * load(b + j + kStep);
  }
  if (j < count) even += load(a + j) * load(b + j);
  return sum_lanes(even + odd);
}

// Puts a value in front of a list that is kept newest first.
inline void push(double* list, Index count, double value) {
  if (count == 0) return;
  std::memmove(list + 1, list, (count - 1) * sizeof(double));
  list[0] = value;
}

inline bool is_idle(const Channel& channel) { return channel.missing > kPatience || channel.repeats > kPatience; }

// [1, level, changes...] in the channel's units. `count` changes are read, a whole number of vectors.
inline void read_terms(const Channel& channel, const double* changes, Index count, double* terms) {
  const double inverse = channel.power > 0 ? 1 / std::sqrt(channel.power) : 0;
  terms[0] = 1;
  terms[1] = channel.variance > 0 ? clamp((channel.last - channel.mean) / std::sqrt(channel.variance), kClip) : 0;
  for (Index j = 0; j < count; j += kLanes<double>) store(terms + 2 + j, clip(load(changes + j) * inverse, kClip));
}

// True for a wild sample that should count as a gap. If the next sample confirms the jump, that one is taken, and
// later jumps are followed at once until one proves to be a glitch.
inline bool doubts(Channel& channel, double y) {
  const auto beyond = [](double distance, double square) { return distance * distance > kWild * kWild * square; };
  if (channel.jumped) {
    channel.follows_jumps = std::abs(y - channel.jump_to) < std::abs(y - channel.jump_from);
    channel.jumped = false;
  } else if (channel.moves >= 8 && beyond(y - channel.last, channel.power) &&
             beyond(y - channel.mean, channel.variance)) {
    channel.jumped = true;
    channel.jump_from = channel.last;
    channel.jump_to = y;
  }
  return channel.jumped && !channel.follows_jumps;
}

// What has come after an excess, as a share of it: -1 after glitches, 0 after steps, about 0.5 along ramps.
inline double sequel(const Channel& channel) {
  return channel.sequel_sum / (channel.sequel_weight + 100) * channel.excess;
}

inline void track_sequel(Channel& channel, double surprise) {
  if (channel.excess == 0) return;
  const double weight = std::min(channel.excess * channel.excess / channel.power, 1000.0);
  channel.sequel_sum = 0.95 * channel.sequel_sum + weight * clamp(surprise / channel.excess, 1);
  channel.sequel_weight = 0.95 * channel.sequel_weight + weight;
}

// A run of changes far below the scale starts the statistics afresh: they come from a glitch, or from a louder past.
inline void track_scale(Channel& channel, double change) {
  const double square = change * change;
  const bool quiet = kWild * kWild * square < channel.power;
  channel.quiet_moves = quiet ? channel.quiet_moves + 1 : 0;
  channel.quiet_power = quiet ? channel.quiet_power + (square - channel.quiet_power) / channel.quiet_moves : 0;
  const double clipped = channel.power > 0 ? std::min(square, kClip * kClip * channel.power) : square;
  channel.moves += 1;
  channel.power += std::max(kPowerRate, 1 / channel.moves) * (clipped - channel.power);
  if (channel.quiet_moves >= std::clamp(channel.moves / 2, kLeastQuietMoves, kMostQuietMoves)) {
    channel.power = channel.quiet_power;
    channel.moves = channel.quiet_moves;
    channel.quiet_moves = channel.samples = 0;
  }
}

inline void track_level(Channel& channel, double y) {
  channel.samples += 1;
  const double rate = std::max(kLevelRate, 1 / channel.samples);
  double away = y - channel.mean;
  if (channel.power > 0 && channel.samples > 1) away = clamp(away, kWild * std::sqrt(channel.variance + channel.power));
  channel.mean += rate * away;
  channel.variance = (1 - rate) * (channel.variance + rate * away * away);
}

// Moves on by one step, to y or, where that is NaN, by `drift`. `real` is false where y is itself a forecast.
inline void advance(Channel& channel, double* changes, Index count, double y, double drift, bool real) {
  const double change = std::isnan(y) ? drift : channel.samples ? y - channel.last : 0;
  push(changes, count, channel.power > 0 ? clamp(change, kClip * std::sqrt(channel.power)) : change);
  channel.excess = channel.missing ? 0 : change - changes[0];  // what builds up over a gap is no event
  if (std::isnan(y)) {
    channel.last += change;
    channel.missing += 1;
    return;
  }
  if (real) {
    // The scale comes from samples alone, so that stand-ins cannot feed on their own errors.
    if (channel.samples && y != channel.last_sample) {
      track_scale(channel, (y - channel.last_sample) / std::sqrt(1 + channel.missing));
    }
    channel.last_sample = y;
  }
  channel.last = y;
  channel.missing = 0;
  channel.repeats = change == 0 ? channel.repeats + 1 : 0;
  if (!is_idle(channel)) track_level(channel, y);
}

}  // namespace cola::COLA_ISA::forecasting
