// An autoregression by recursive least squares, which learns from far fewer samples than gradient steps do.
#pragma once

#include <cmath>

#include "common/simd.h"
#include "forecast/job.h"

namespace cola::COLA_ISA::forecasting {

// A view of part of a channel's state. Its inputs `u` may go on past its own terms.
class Regression {
 public:
  // prior(i) is the variance of weight i before any data.
  Regression(double* state, Index terms, double (*prior)(Index))
      : terms_(terms),
        width_(forecast::Layout::padded(terms)),
        mean_error_(state[0]),
        first_trace_(state[1]),
        weights_(state + 8),
        covariance_(weights_ + width_) {
    if (first_trace_ > 0) return;
    mean_error_ = 1;
    for (Index i = 0; i < terms_; ++i) first_trace_ += row(i)[i] = prior(i);
  }

  double predict(const double* u) const { return dot(weights_, u); }

  // `gain` is scratch. An error beyond the usual counts less, as with Huber's loss.
  void learn(const double* u, double error, double* gain) {
    for (Index j = 0; j < width_; j += kStep) {
      Vec<double> even{}, odd{};
      for (Index i = 0; i + 1 < terms_; i += 2) even += u[i] * load(row(i) + j), odd += u[i + 1] * load(row(i + 1) + j);
      if (terms_ % 2) even += u[terms_ - 1] * load(row(terms_ - 1) + j);
      store(gain + j, even + odd);
    }
    const double root = 1 / std::sqrt(std::max(1.0, std::abs(error) / mean_error_) + dot(gain, u));
    mean_error_ += 0.02 * (std::abs(error) + 1e-6 - mean_error_);

    // Forgetting pauses at the prior's trace, or directions that the stream never visits would grow without bound.
    double trace = 0;
    for (Index i = 0; i < terms_; ++i) trace += row(i)[i];
    const double growth = trace < first_trace_ ? 1 / kMemory : 1;
    for (Index j = 0; j < width_; j += kStep) store(gain + j, root * load(gain + j));
    for (Index j = 0; j < width_; j += kStep) {
      const Vec<double> part = load(gain + j);
      store(weights_ + j, load(weights_ + j) + root * error * part);
      // Both factors carry `root`, so that rounding keeps the matrix exactly symmetric.
      for (Index i = 0; i < terms_; ++i) store(row(i) + j, (load(row(i) + j) - gain[i] * part) * growth);
    }
  }

 private:
  static constexpr Index kStep = kLanes<double>;
  static constexpr double kMemory = 0.997;

  double* row(Index i) const { return covariance_ + i * width_; }

  double dot(const double* a, const double* b) const {
    Vec<double> sum{};
    for (Index j = 0; j < width_; j += kStep) sum += load(a + j) * load(b + j);
    return sum_lanes(sum);
  }

  const Index terms_, width_;
  double &mean_error_, &first_trace_;
  double *const weights_, *const covariance_;
};

}  // namespace cola::COLA_ISA::forecasting
