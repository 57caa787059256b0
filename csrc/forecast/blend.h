// Weighs several forecasts of one value by their recent errors, and calibrates the intervals around the result.
#pragma once

#include "forecast/channel.h"

namespace cola::COLA_ISA::forecasting {

constexpr double kDisagreement = 8;  // in typical errors: forecasts this far apart announce an event
constexpr double kStepCalmShare = 0.2, kBandCalmShare = 0.02;
constexpr double kStepDecay = 0.98;   // of the errors one step ahead
constexpr double kEventDecay = 0.99;  // of the errors in events further ahead
constexpr double kBandMemory = 1500;  // steps
constexpr double kTypicalRate = 0.01, kLeastError = 1e-6;
constexpr double kStepWidthRate = 0.03, kBandWidthRate = 0.1;  // a band has far fewer lessons

inline int band_of(Index ahead) {
  int band = 0;
  while (band + 1 < kBands && ahead > kBandEnds[band]) ++band;
  return band;
}

// The first forecast is always "no change".
struct Panel {
  double values[kExperts], shares[kExperts];
  double present[kExperts];  // 1 or 0; an absent one's value is that of the first
  Regime regime;

  // An event is where an expert is far from the best one, even allowing for how much worse it usually is.
  Regime calm_or_event(const double* calm, double typical_error) const {
    int best = 1;
    for (int i = 2; i < kExperts; ++i) {
      if (present[i] && (!present[best] || calm[i] < calm[best])) best = i;
    }
    const double limit = kDisagreement * typical_error;
    bool event = false;
    for (int i = 1; i < kExperts; ++i) {
      const double distance = present[i] * (values[i] - values[best]);
      event |= distance * distance * (calm[best] + 1e-9) > limit * limit * (calm[i] + 1e-9);
    }
    return event ? kEvent : kCalm;
  }

  // Shares go with the recent error to the power -16. In an event, `calm_share` of the calm errors is added, to stand
  // in until there have been some events. `stretch` multiplies the errors.
  double blend(const double* recent, const double* calm, double calm_share, const double* stretch) {
    if (regime != kEvent) calm_share = 0;
    double errors[kExperts], best = INFINITY, total = 0, sum = 0;
    for (int i = 0; i < kExperts; ++i) {
      errors[i] = (recent[i] + calm_share * calm[i]) * stretch[i] + 1e-9;
      errors[i] = present[i] ? errors[i] : INFINITY;
      best = std::min(best, errors[i]);
    }
    for (int i = 0; i < kExperts; ++i) {
      double ratio = best / errors[i];
      for (int doubling = 0; doubling < 4; ++doubling) ratio *= ratio;
      shares[i] = ratio;
    }
    for (int i = 0; i < kExperts; ++i) {
      total += shares[i];
      sum += shares[i] * (values[i] - values[0]);
    }
    for (double& share : shares) share /= total;
    return values[0] + sum / total;
  }

  // The least error and each one's excess over it are clipped apart, so a glitch cannot hide who foresaw an event.
  void score(double* recent, double y, double scale, double decay, bool squared) const {
    double errors[kExperts];
    for (int i = 0; i < kExperts; ++i) errors[i] = std::abs(y - values[i]) / scale;
    const double best = *std::min_element(errors, errors + kExperts);
    for (int i = 0; i < kExperts; ++i) {
      const double loss = std::min(best, kClip) + std::min(errors[i] - best, kClip);
      recent[i] = decay * recent[i] + (squared ? loss * loss : loss);
    }
  }
};

inline void read_reaches(const Band& band, double* reaches) {
  for (int level = 0; level < kLevels; ++level) reaches[level] = band.widths[level] * band.typical_error;
}

// Adaptive conformal intervals: a miss widens an interval and a hit narrows it, in balance at its miss rate. `pace`
// is the share of an independent lesson that this one is. `reaches` are the half widths when the forecast was made.
inline void calibrate(Band& band, const double* reaches, double error, double pace, double width_rate,
                      double typical_rate) {
  band.lessons += pace;
  const double rate = pace * std::max(width_rate, 1 / (4 + band.lessons));
  for (int level = 0; level < kLevels; ++level) {
    const bool missed = error > reaches[level];
    band.widths[level] = std::clamp(band.widths[level] * (1 + rate * (missed - kMissRates[level])), 0.01, 100.0);
  }
  const double clipped = std::min(error, 2 * kClip * band.typical_error) + kLeastError;
  band.typical_error += pace * std::max(typical_rate, 1 / (1 + band.lessons)) * (clipped - band.typical_error);
}

}  // namespace cola::COLA_ISA::forecasting
