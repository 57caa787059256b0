// All that a forecaster remembers, as one buffer. cola_kernels/spec/forecast.py lays out the same fields, and says what
// each one holds. Counts and flags are doubles too.
#pragma once

#include <algorithm>

#include "common/array.h"
#include "common/isa.h"

namespace cola::forecast {

constexpr int kNetLags = 6, kFeatures = 1 + kNetLags;
constexpr int kShortTerms = 4, kCurvedFactors = 4, kCurvedTerms = 15, kDirectTerms = 1 + kFeatures;
constexpr int kOutsideLags = 3, kOwnLags = 2;
constexpr int kRegressions = 4, kLevelModels = 3, kExperts = 1 + kRegressions + kLevelModels;
constexpr int kMostOrder = 400, kMostCycles = 7;
constexpr Index kHistory = 1 << 15;
constexpr int kRehearsals = 3, kStride = 23, kRehearsed = kRehearsals * kStride;
constexpr int kBands = 12, kBandEnds[kBands] = {1, 2, 3, 4, 6, 9, 13, 19, 27, 39, 54, kRehearsed};
constexpr int kLevels = 8;
constexpr double kMissRates[kLevels] = {0.5, 0.32, 0.2, 0.1, 0.05, 0.02, 0.01, 0.002};

enum Regime { kCalm, kEvent, kIdle, kRegimes };
enum LevelKind { kPlain, kSeasonal, kOutside };

// Whole vectors of every instruction set, so that a saved state suits any machine.
constexpr Index padded(Index count, Index unit = 8) { return (count + unit - 1) / unit * unit; }

struct Channel {
  double last, samples, mean, variance;
  double moves, power, quiet_moves, quiet_power;
  double missing, repeats;
  double jumped, jump_from, jump_to, follows_jumps;
  double excess, sequel_sum, sequel_weight;
  double lessons, nonnegative, last_sample, typical_error;
  double low, high, recent[kOutsideLags];
  double unused[6];
};

struct LevelModel {
  double weights[kMostOrder], deviations[kMostOrder];
  double growth[kRehearsed];
  double fitted, order, mean, low, high, rooted, period, centre, drift, strays, guessed, recent[kOwnLags];
  double unused[6];
};

struct Band {
  double errors[kRegimes][kExperts];
  double widths[kLevels];
  double lessons, typical_error;
  double unused[6];
};

struct Sizes {
  Index channels, outputs, lags, hidden;

  Index outside() const { return channels - outputs; }
  Index changes() const { return padded(std::max<Index>(lags, kNetLags)); }
  Index hidden_width() const { return padded(hidden, 16); }
  Index outside_width() const { return padded(1 + kOwnLags + kOutsideLags * outside()); }
  Index views() const { return 1 + kRehearsals * (outside() ? 2 : 1); }
  Index terms(int regression) const {
    const Index each[kRegressions] = {kShortTerms, kCurvedTerms, 2 + lags, kDirectTerms + hidden};
    return each[regression];
  }
};

// Hands out consecutive parts of a buffer.
class Cursor {
 public:
  explicit Cursor(char* start) : start_(start) {}

  template <class Item>
  Item* take(Index count) {
    Item* part = start_ ? reinterpret_cast<Item*>(start_ + bytes_) : nullptr;
    bytes_ += count * sizeof(Item);
    return part;
  }

  Index bytes() const { return bytes_; }

 private:
  char* start_;
  Index bytes_ = 0;
};

// All that a forecast starts from. A rehearsal or a prediction runs on a copy.
struct View {
  float* hidden;                  // [hidden_width]
  Channel* channels;              // [channels]
  double* changes;                // [channels, changes]
  double* weights[kRegressions];  // each [outputs, padded(terms)]
  LevelModel* models;             // [outputs, kLevelModels]
  double* outside_weights;        // [outputs, outside_width]
  double* reaches;                // [outputs, kBands, kLevels]
  Index bytes;

  View(char* start, const Sizes& sizes) {
    Cursor cursor(start);
    hidden = cursor.take<float>(sizes.hidden_width());
    channels = cursor.take<Channel>(sizes.channels);
    changes = cursor.take<double>(sizes.channels * sizes.changes());
    for (int i = 0; i < kRegressions; ++i) weights[i] = cursor.take<double>(sizes.outputs * padded(sizes.terms(i)));
    models = cursor.take<LevelModel>(sizes.outputs * kLevelModels);
    outside_weights = cursor.take<double>(sizes.outputs * sizes.outside_width());
    reaches = cursor.take<double>(sizes.outputs * kBands * kLevels);
    bytes = cursor.bytes();
  }
};

struct RegressionTotals {
  double mean_error, first_trace;
};

struct State {
  Sizes sizes;
  float* net;                         // [hidden + channels * kFeatures + 1, hidden_width]
  char* views;                        // the live one, then the rehearsals
  double* covariances[kRegressions];  // each [outputs, terms, padded(terms)]
  RegressionTotals* totals;           // [outputs, kRegressions]
  Band* bands;                        // [outputs, 2, kBands]: with and without the outside inputs' future
  double* history;                    // [channels, kHistory]: sample t lies at t % kHistory
  Index view_bytes, bytes;

  // With a null `start`, it only counts the bytes.
  State(char* start, const Sizes& sizes) : sizes(sizes), view_bytes(View(nullptr, sizes).bytes) {
    Cursor cursor(start);
    net = cursor.take<float>((sizes.hidden + sizes.channels * kFeatures + 1) * sizes.hidden_width());
    views = cursor.take<char>(sizes.views() * view_bytes);
    for (int i = 0; i < kRegressions; ++i) {
      covariances[i] = cursor.take<double>(sizes.outputs * sizes.terms(i) * padded(sizes.terms(i)));
    }
    totals = cursor.take<RegressionTotals>(sizes.outputs * kRegressions);
    bands = cursor.take<Band>(sizes.outputs * 2 * kBands);
    history = cursor.take<double>(sizes.channels * kHistory);
    bytes = cursor.bytes();
  }
};

struct Call {
  State state;
  Index seen, steps;  // the stream's steps before this call, and in it
  double* forecasts;  // [steps, outputs]
  char* scratch;      // scratch_bytes() of any content, on a cache line's start

  Index scratch_bytes(bool predicts) const {
    const Sizes& sizes = state.sizes;
    const Index doubles = 2 * (sizes.changes() + sizes.hidden_width() + 16) + 4 * padded(sizes.channels, 16);
    return 8 * doubles + 4 * sizes.hidden_width() + (predicts ? state.view_bytes : 0);
  }
};

// Forecasts each sample, then learns it. `samples` is [steps, channels], with NaN for a gap. `net_rate` is the weight
// of a sample in the net's readout.
template <Isa>
void update(const Call& call, const double* samples, double net_rate);

// Forecasts the next steps, and writes nothing to the state. `outside` is [steps, outside] or null. `growth` is
// [outputs, kLevelModels, steps], and may be null up to kRehearsed steps.
template <Isa>
void predict(const Call& call, const double* outside, const double* growth);

}  // namespace cola::forecast
