// The forecaster's two passes, one channel at a time.
#include <cmath>
#include <cstring>

#include "common/team.h"
#include "forecast/channel.h"
#include "forecast/regression.h"

namespace cola::COLA_ISA::forecasting {

using namespace forecast;

constexpr double kLevelWeight = 2;  // of the level against a change, among the net's inputs
constexpr double kRateSteps = 300, kLeastRate = 0.125;

// Forecasts are weighted by their recent squared error to the power -16.
inline double relative_weight(double best_error, double error) {
  double ratio = (best_error + 1e-9) / (error + 1e-9);
  for (int i = 0; i < 4; ++i) ratio *= ratio;
  return ratio;
}

inline void track_error(double& recent, double error) { recent = 0.98 * recent + error * error; }

// No change, and the autoregressions. All is in units of the channel's scale.
class Experts {
 public:
  // `linear` is [1, level, changes...]; `gain` is as long.
  Experts(double* state, Layout layout, const double* linear, double* gain)
      : errors_(reinterpret_cast<Channel*>(state)->errors),
        count_(layout.lags ? 4 : 1),
        gain_(gain),
        terms_{linear, curved_, linear},
        fits_{{state + layout.short_fit(), kShortTerms, [](Index i) { return i ? 0.5 : 0.1; }},
              {state + layout.curved_fit(), kCurvedTerms, [](Index i) { return i == 1 ? 0.4 : 0.1; }},
              {state + layout.long_fit(), layout.long_terms(), [](Index i) { return i == 1 || i > 14 ? 0.02 : 0.1; }}} {
  }

  Draft predict(double base, double scale) {
    const double* linear = terms_[0];
    double* product = std::copy_n(linear, 1 + kCurvedFactors, curved_);
    for (int i = 1; i <= kCurvedFactors; ++i) {
      for (int j = 1; j <= i; ++j) *product++ = linear[i] * linear[j];
    }
    Draft draft{base, scale, 0, *std::min_element(errors_, errors_ + count_), 0, NAN};
    for (int i = 0; i < count_; ++i) {
      const double weight = relative_weight(draft.best_error, errors_[i]);
      if (i) guesses_[i] = fits_[i - 1].predict(terms_[i - 1]);
      draft.change += weight * clamp(guesses_[i], kClip), draft.weight += weight;
    }
    draft.change /= draft.weight;
    return draft;
  }

  void learn(double target, bool refit) {
    for (int i = 0; i < count_; ++i) {
      track_error(errors_[i], target - clamp(guesses_[i], kClip));
      if (i && refit) fits_[i - 1].learn(terms_[i - 1], target - guesses_[i], gain_);
    }
  }

 private:
  double* const errors_;
  const int count_;
  double* const gain_;
  double curved_[Layout::padded(kCurvedTerms)] = {}, guesses_[4] = {};
  const double* const terms_[3];
  Regression fits_[3];
};

void encode_channel(const Job& job, Index c, const double* samples, const Encoded& out, double* u) {
  double *state = job.state + c * job.layout.size(), *changes = state + Layout::changes;
  const Index history = job.layout.history();
  Channel& channel = *reinterpret_cast<Channel*>(state);
  Experts experts(state, job.layout, u, u + job.layout.scratch() / 2);

  for (Index t = 0; t < job.steps; ++t) {
    const double scale = std::sqrt(channel.power), inverse = scale > 0 ? 1 / scale : 0;
    u[0] = 1, u[1] = channel.level();
    for (Index j = 0; j < history; j += kLanes<double>) store(u + 2 + j, clip(load(changes + j) * inverse, kClip));
    float* inputs = out.inputs + (t * job.channels + c) * kFeatures;
    inputs[0] = kLevelWeight * u[1];
    for (int lag = 0; lag < kNetLags; ++lag) inputs[1 + lag] = u[2 + lag];

    double y = samples[t * job.channels + c];
    if (job.learn && !std::isnan(y) && channel.doubts(y)) y = NAN;
    double change = !std::isnan(y) && channel.samples ? y - channel.last : 0;

    if (c < job.forecast) {
      const double sequel = channel.sequel();
      Draft draft = experts.predict(channel.last + sequel, channel.idle() ? 0 : scale);
      out.rates[t] = std::max<float>(out.rates[t], channel.lessons);
      if (std::isnan(y)) {
        change = sequel + draft.scale * draft.change;
      } else if (job.learn && draft.scale > 0) {
        ++channel.lessons;
        draft.target = clamp(change * inverse, kClip);
        experts.learn(draft.target, channel.regressions_learn());
        channel.track_sequel(change - scale * draft.change);
      }
      job.drafts[t * job.forecast + c] = draft;
      out.targets[t * job.forecast + c] = draft.target;
    }

    std::memmove(changes + 1, changes, (history - 1) * sizeof(double));
    changes[0] = scale > 0 ? clamp(change, kClip * scale) : change;
    channel.excess = channel.missing ? 0 : change - changes[0];  // what builds up over a gap is no event
    channel.advance(y, change, job.learn);
  }
}

}  // namespace cola::COLA_ISA::forecasting

namespace cola::forecast {

using namespace COLA_ISA::forecasting;

template <>
void encode<kIsa>(const Job& job, const double* samples, const Encoded& out, double* scratch) {
  const FlushDenormals flush;
  // The channels leave the most lessons that any of them has had in `rates`.
  std::fill_n(out.rates, job.steps, 0.f);
  for (Index c = 0; c < job.channels; ++c) encode_channel(job, c, samples, out, scratch);
  for (Index t = 0; t < job.steps; ++t)
    out.rates[t] = std::max(kLeastRate, 1 / std::sqrt(1 + out.rates[t] / kRateSteps));
}

template <>
void blend<kIsa>(const Job& job, const float* outputs, double* forecasts) {
  const FlushDenormals flush;
  for (Index c = 0; c < job.forecast; ++c) {
    double& net_error = reinterpret_cast<Channel*>(job.state + c * job.layout.size())->net_error;
    for (Index at = c; at < job.steps * job.forecast; at += job.forecast) {
      const Draft& draft = job.drafts[at];
      const double guess = clamp(outputs[at], kClip);
      const double share = 1 / (1 + draft.weight * relative_weight(net_error, draft.best_error));
      forecasts[at] = draft.base + draft.scale * (draft.change + share * (guess - draft.change));
      if (!std::isnan(draft.target)) track_error(net_error, draft.target - guess);
    }
  }
}

}  // namespace cola::forecast
