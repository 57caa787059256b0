// Recursive least squares, which learns from far fewer samples than gradient steps do.
#pragma once

#include "forecast/channel.h"

namespace cola::COLA_ISA::forecasting {

constexpr double kMemory = 0.997;
constexpr double kFullLessons = 2048, kLeastLessonShare = 1.0 / 16;

// A mature regression needs only some of the steps, and no more than its share in the blend. The golden ratio picks
// them, so that no season is in step.
inline bool takes_lesson(double lessons, double share) {
  const double phase = lessons * 0.6180339887498949;
  return phase - std::floor(phase) < std::max({kLeastLessonShare, kFullLessons / lessons, share});
}

// One step, in which an error beyond the usual counts less, as with Huber's loss. `u` may go on past its terms.
// `noise` is the variance of a usual error, and `gain` is scratch.
inline void regress(double* weights, double* covariance, RegressionTotals& totals, Index terms, const double* u,
                    double error, double noise, double* gain) {
  constexpr Index kStep = kLanes<double>;
  const Index width = padded(terms);
  double trace = 0;
  std::fill(gain + terms, gain + width, 0.0);
  for (Index i = 0; i < terms; ++i) {
    gain[i] = dot(covariance + i * width, u, width);
    trace += covariance[i * width + i];
  }
  const double huber = std::max(1.0, std::abs(error) / totals.mean_error);
  const double root = 1 / std::sqrt(noise * huber + std::max(0.0, dot(gain, u, width)));
  totals.mean_error += 0.02 * (std::abs(error) + 1e-6 - totals.mean_error);

  for (Index j = 0; j < width; j += kStep) {
    store(gain + j, root * load(gain + j));
    store(weights + j, load(weights + j) + root * error * load(gain + j));
  }
  // Forgetting pauses at the prior's trace, or directions that the stream never visits would grow without bound.
  const double growth = trace < totals.first_trace ? 1 / kMemory : 1;
  for (Index i = 0; i < terms; ++i) {
    double* row = covariance + i * width;
    const double factor = gain[i];
    // Both factors carry `root`, so that rounding keeps the matrix exactly symmetric.
    for (Index j = 0; j < width; j += kStep) store(row + j, (load(row + j) - factor * load(gain + j)) * growth);
  }
}

}  // namespace cola::COLA_ISA::forecasting
