// One step of learning, and one step of a forecast of many.
#pragma once

#include "forecast/blend.h"
#include "forecast/level_model.h"
#include "forecast/net.h"
#include "forecast/regression.h"

namespace cola::COLA_ISA::forecasting {

constexpr double kLevelWeight = 2;  // of the level against a change, among the net's inputs
constexpr double kLeastNetError = 0.02;
constexpr double kShortHistory = 256;
constexpr double kLargest = 1e102;  // of a level model's forecast: beyond any sample, and its square is finite
constexpr int kNet = kRegressions - 1, kFirstModel = 1 + kRegressions;

// One channel's forecasts of its next sample.
struct Guess {
  Panel panel;
  double scale, forecast;
  double changes[kRegressions];  // in units of the scale, before clipping
  LevelGuess levels[kLevelModels];
};

class Stepper {
 public:
  explicit Stepper(const Call& call) : state_(call.state), sizes_(call.state.sizes) {
    Cursor cursor(call.scratch);
    linear_ = cursor.take<double>(sizes_.changes() + 8);
    readout_ = cursor.take<double>(kDirectTerms + sizes_.hidden_width());
    gain_ = cursor.take<double>(sizes_.changes() + sizes_.hidden_width() + 16);
    inputs_ = cursor.take<float>(8 * padded(sizes_.channels, 16));
    next_hidden_ = cursor.take<float>(sizes_.hidden_width());
    std::fill_n(linear_, sizes_.changes() + 8, 0.0);
    spare_view = cursor.take<char>(0);
  }

  char* spare_view;

  // Copies the live view, as the origin of a forecast of many steps.
  void branch(char* to, bool blind) const {
    std::memcpy(to, state_.views, state_.view_bytes);
    double* reaches = View(to, sizes_).reaches;
    for (Index c = 0; c < sizes_.outputs; ++c) {
      for (int index = 0; index < kBands; ++index, reaches += kLevels) read_reaches(band(c, blind, index), reaches);
    }
  }

  void learn_step(const View& view, Index seen, const double* samples, double net_rate, double* forecasts) {
    run_net(view);
    for (Index c = 0; c < sizes_.outputs; ++c) {
      const Guess guess = guess_next(view, c, seen, 1);
      forecasts[c] = guess.forecast;
      learn(view, c, guess, samples[c], net_rate);
    }
    advance_outside(view, samples + sizes_.outputs, true, true);
    for (Index c = 0; c < sizes_.channels; ++c) state_.history[c * kHistory + seen % kHistory] = samples[c];
  }

  // One step of a forecast from the first `seen` samples. A rehearsal has the `truth`, and is scored. A prediction has
  // `forecasts` and, beyond the rehearsed steps, `growth`.
  struct Rollout {
    Index seen, ahead;
    const double *outside, *truth, *growth;
    Index growth_steps;
    double* forecasts;
  };

  void rollout_step(const View& view, const Rollout& step) {
    run_net(view);
    for (Index c = 0; c < sizes_.outputs; ++c) {
      const Guess guess = guess_next(view, c, step.seen, step.ahead);
      const double forecast = step.ahead == 1 ? guess.forecast : blend_paths(view, c, guess, step);
      if (step.forecasts) step.forecasts[c] = forecast;
      advance_models(view, c, guess, NAN);
      advance(view.channels[c], changes(view, c), sizes_.changes(), guess.forecast, 0, false);
    }
    advance_outside(view, step.outside, false, step.truth);
  }

 private:
  double* changes(const View& view, Index c) const { return view.changes + c * sizes_.changes(); }
  Band& band(Index c, bool blind, int index) const { return state_.bands[(2 * c + blind) * kBands + index]; }
  const double* terms(int regression) const {
    return regression == kNet ? readout_ : regression == 1 ? curved_ : linear_;
  }
  bool runs(int regression) const { return regression == kNet || sizes_.lags; }

  void run_net(const View& view) {
    for (Index c = 0; c < sizes_.channels; ++c) {
      read_terms(view.channels[c], changes(view, c), padded(kNetLags), linear_);
      inputs_[c * kFeatures] = kLevelWeight * linear_[1];
      std::copy_n(linear_ + 2, kNetLags, inputs_ + c * kFeatures + 1);
    }
    inputs_[sizes_.channels * kFeatures] = 1;
    step_net(state_.net, sizes_, view.hidden, inputs_, next_hidden_);
    std::copy_n(next_hidden_, sizes_.hidden_width(), view.hidden);
    std::copy_n(next_hidden_, sizes_.hidden_width(), readout_ + kDirectTerms);
  }

  // Leaves the regressions' terms in the scratch, for `learn`.
  Guess guess_next(const View& view, Index c, Index seen, Index ahead) {
    const Channel& channel = view.channels[c];
    read_terms(channel, changes(view, c), sizes_.changes(), linear_);
    std::copy_n(linear_, kDirectTerms, readout_);
    double* product = std::copy_n(linear_, 1 + kCurvedFactors, curved_);
    for (int i = 1; i <= kCurvedFactors; ++i) {
      for (int j = 1; j <= i; ++j) *product++ = linear_[i] * linear_[j];
    }

    Guess guess;
    Panel& panel = guess.panel;
    guess.scale = std::sqrt(channel.power);
    const double base = channel.last + sequel(channel), reach = is_idle(channel) ? 0 : guess.scale;
    panel.values[0] = base;
    panel.present[0] = 1;
    for (int i = 0; i < kRegressions; ++i) {
      const Index width = padded(sizes_.terms(i));
      guess.changes[i] = dot(view.weights[i] + c * width, terms(i), width);
      panel.values[1 + i] = base + reach * clamp(guess.changes[i], kClip);
      panel.present[1 + i] = runs(i);
    }
    for (int kind = 0; kind < kLevelModels; ++kind) {
      const LevelModel& model = view.models[c * kLevelModels + kind];
      panel.present[kFirstModel + kind] = 0;
      panel.values[kFirstModel + kind] = base;
      if (!model.fitted) continue;
      double baseline = model.mean;
      if (kind == kSeasonal) baseline += seasonal_baseline(model, state_.history + c * kHistory, seen, ahead);
      if (kind == kOutside) {
        const double* weights = view.outside_weights + c * sizes_.outside_width();
        baseline += outside_baseline(model, weights, view.channels + sizes_.outputs, sizes_.outside());
      }
      guess.levels[kind] = {baseline, next_deviation(model)};
      const double value = from_model(model, baseline + guess.levels[kind].deviation);
      if (model.strays < 2 && std::abs(value) < kLargest) {
        panel.values[kFirstModel + kind] = value;
        panel.present[kFirstModel + kind] = 1;
      }
    }
    const Band& record = band(c, false, 0);
    panel.regime =
        is_idle(channel) ? kIdle : panel.calm_or_event(record.errors[kCalm], guess.scale * channel.typical_error);
    // On a short history, a model of the channel's own level does well one step ahead only by luck.
    double stretch[kExperts];
    std::fill_n(stretch, kExperts, 1.0);
    const double shortness = kShortHistory / (1 + seen);
    stretch[kFirstModel + kPlain] = stretch[kFirstModel + kSeasonal] = 1 + shortness * shortness;
    guess.forecast =
        floored(channel, panel.blend(record.errors[panel.regime], record.errors[kCalm], kStepCalmShare, stretch));
    return guess;
  }

  static double floored(const Channel& channel, double y) { return channel.nonnegative ? std::max(0.0, y) : y; }

  // The blend of the last sample, the one-step blend fed back on itself, and the level models.
  double blend_paths(const View& view, Index c, const Guess& guess, const Rollout& step) {
    const Channel& channel = view.channels[c];
    const LevelModel* models = view.models + c * kLevelModels;
    Panel panel = guess.panel;
    for (int i = 1; i < kFirstModel; ++i) panel.present[i] = i == 1;
    for (int i = 0; i < kExperts; ++i) panel.values[i] = i && panel.present[i] ? panel.values[i] : channel.last_sample;
    panel.values[1] = guess.forecast;

    // Beyond the rehearsals, each error grows as its model's impulse response says.
    double stretch[kExperts];
    std::fill_n(stretch, kExperts, 1.0);
    const bool far = step.ahead > kRehearsed;
    for (int i = 0; far && i < kExperts; ++i) {
      const double* growth = step.growth + (c * kLevelModels + std::max(0, i - kFirstModel)) * step.growth_steps;
      stretch[i] = growth[step.ahead - 1] / growth[kRehearsed - 1];
    }
    const int index = band_of(step.ahead);
    const double pace = 1.0 / (kBandEnds[index] - kBandEnds[index - 1]), rate = kStride / kBandMemory;
    const bool blind = sizes_.outside() && !step.outside;
    Band& record = band(c, blind, index);
    const double scale = guess.scale * models[kPlain].growth[std::min<Index>(step.ahead, kRehearsed) - 1];
    panel.regime = panel.calm_or_event(record.errors[kCalm], scale * channel.typical_error * record.typical_error);
    // Events are rare, so all bands beyond the first share one record of them.
    const bool event = panel.regime == kEvent;
    double* recent = event ? band(c, blind, 1).errors[kEvent] : record.errors[kCalm];
    const double forecast = floored(channel, panel.blend(recent, record.errors[kCalm], pace * kBandCalmShare, stretch));

    if (step.truth && !std::isnan(step.truth[c]) && scale > 0) {
      panel.score(recent, step.truth[c], scale, event ? kEventDecay : 1 - pace * rate, false);
      const double error = std::abs(step.truth[c] - forecast) / (scale * channel.typical_error);
      if (step.truth[c] != channel.last_sample || !is_idle(channel))
        calibrate(record, view.reaches + (c * kBands + index) * kLevels, error, std::sqrt(pace), kBandWidthRate, rate);
    }
    return forecast;
  }

  void learn(const View& view, Index c, const Guess& guess, double y, double net_rate) {
    Channel& channel = view.channels[c];
    const Panel& panel = guess.panel;
    const bool idle = is_idle(channel);
    if (!std::isnan(y) && guess.scale > 0) {
      Band& record = band(c, false, 0);
      panel.score(record.errors[panel.regime], y, guess.scale, kStepDecay, true);
      double reaches[kLevels];
      read_reaches(record, reaches);
      if (!idle)
        calibrate(record, reaches, std::abs(y - guess.forecast) / guess.scale, 1, kStepWidthRate, kTypicalRate);
      channel.typical_error = record.typical_error;
    }
    advance_models(view, c, guess, y);

    // The autoregressions follow their own blend through a gap or a doubted sample.
    double total = 1e-300, drift = 0;
    for (int i = 0; i < 1 + kNet; ++i) {
      total += panel.shares[i];
      drift += panel.shares[i] * (panel.values[i] - panel.values[0]);
    }
    drift /= total;
    if (!std::isnan(y) && doubts(channel, y)) y = NAN;
    if (y < 0) channel.nonnegative = false;
    const double gap_drift = sequel(channel) + drift;
    if (!std::isnan(y) && guess.scale > 0 && !idle) {
      channel.lessons += 1;
      fit_regressions(view, c, guess, clamp((y - channel.last) / guess.scale, kClip), net_rate);
      track_sequel(channel, y - channel.last - drift);
    }
    advance(channel, changes(view, c), sizes_.changes(), y, gap_drift, true);
  }

  void fit_regressions(const View& view, Index c, const Guess& guess, double target, double net_rate) {
    for (int i = 0; i < kRegressions; ++i) {
      const bool net = i == kNet;
      // With regular gaps, a net that learnt from stand-ins would never learn the steps that follow a sample.
      if (!runs(i) || (net && (net_rate == 0 || view.channels[c].missing))) continue;
      if (!takes_lesson(view.channels[c].lessons, net ? guess.panel.shares[1 + kNet] : 0)) continue;
      const Index count = sizes_.terms(i), width = padded(count);
      RegressionTotals& totals = state_.totals[c * kRegressions + i];
      const double usual = std::max(totals.mean_error, kLeastNetError);
      regress(view.weights[i] + c * width, state_.covariances[i] + c * count * width, totals, count, terms(i),
              target - guess.changes[i], net ? usual * usual / net_rate : 1, gain_);
    }
  }

  void advance_models(const View& view, Index c, const Guess& guess, double y) {
    for (int kind = 0; kind < kLevelModels; ++kind) {
      LevelModel& model = view.models[c * kLevelModels + kind];
      if (model.fitted) advance(model, guess.levels[kind], y);
    }
  }

  // A gap holds the last value. With `bounded`, so does a value beyond the input's bounds.
  void advance_outside(const View& view, const double* values, bool real, bool bounded) {
    for (Index e = 0; e < sizes_.outside(); ++e) {
      Channel& channel = view.channels[sizes_.outputs + e];
      double x = values ? values[e] : NAN;
      const bool beyond = bounded && channel.low < channel.high && (x < channel.low || x > channel.high);
      push(channel.recent, kOutsideLags, std::isnan(x) || beyond ? channel.recent[0] : x);
      if (real && !std::isnan(x) && doubts(channel, x)) x = NAN;
      advance(channel, changes(view, sizes_.outputs + e), sizes_.changes(), x, 0, real);
    }
  }

  const State& state_;
  const Sizes sizes_;
  double *linear_, *readout_, *gain_;
  double curved_[padded(kCurvedTerms)] = {};
  float *inputs_, *next_hidden_;
};

}  // namespace cola::COLA_ISA::forecasting
