// Reads the caller's batch a step at a time, checking each value as it goes. Every thread has a Feed of its own.
//
// Inside the loop, rows are sorted by falling length, so that those within their length are always the first `live`.
#pragma once

#include <limits>
#include <numeric>

#include "common/rows.h"
#include "common/workspace.h"
#include "losses/loss.h"
#include "online/job.h"

namespace cola::COLA_ISA {

template <class Real>
class Feed {
 public:
  Index t = 0, live, scored_count = 0, paired_count = 0;
  Index* order;  // the caller's row
  Index *length, *token, *label, *paired;
  bool *fresh, *scored;  // `fresh`: a new sequence starts here
  Real *w, *per_w;       // 0 where the row is not scored
  Matrix<Real> y;        // regression targets
  double lr_factor = 1, total_weight = 0;

  Feed(Workspace& space, const Design& design, const Batch& batch) : live(batch.B), design_(design), batch_(batch) {
    for (Index** list : {&order, &length, &token, &label, &paired, &ids_}) *list = space.take<Index>(batch.B);
    for (bool** list : {&fresh, &scored}) *list = space.take<bool>(batch.B);
    for (Real** list : {&w, &per_w, &ramp_}) *list = space.take<Real>(batch.B);
    if (!design.loss.ids && batch.targets) y = space.matrix<Real>(batch.B, design.output_size);
  }

  void start() {
    const Index B = batch_.B;
    std::iota(order, order + B, 0);
    std::fill_n(length, B, batch_.T);
    if (batch_.lengths) {
      read_ids(batch_.lengths, 0, batch_.T, ids_);
      std::sort(order, order + B, [&](Index a, Index b) { return ids_[a] != ids_[b] ? ids_[a] > ids_[b] : a < b; });
      for (Index b = 0; b < B; ++b) length[b] = ids_[order[b]];
    }
    for (Index b = 0; b < B; ++b) {
      fresh[b] = false;
      scored[b] = batch_.state && *batch_.state.template at<Real>(0, kStateScored, order[b]) > 0;
      const bool capped = design_.loss.scores && length[b] > kMostLabelWeight;
      ramp_[b] = 2 / (length[b] + 1.0) * (capped ? kMostLabelWeight / length[b] : 1);
    }
    for (Index step = 0; batch_.schedule && step < batch_.T; ++step) {
      const double factor = batch_.schedule.template get<double>(step);
      bad_ |= !(factor >= 0 && factor <= std::numeric_limits<double>::max());
    }
  }

  // Calls retire(b) for each row that ends before `step`.
  template <class Retire>
  void advance(Index step, Retire retire) {
    t = step;
    while (live && length[live - 1] <= t) retire(--live);
  }

  // All of step t but its inputs, which go straight to where they are used.
  void read_step() {
    for (Index b = 0; batch_.resets && b < live; ++b) {
      fresh[b] = batch_.resets.template get<bool>(t, order[b]);
      scored[b] &= !fresh[b];
    }
    if (design_.tokens) read_ids(batch_.inputs[t], 0, design_.D - 1, token);
    if (!batch_.targets) {
      std::fill_n(scored, live, false);
      return;
    }

    if (batch_.schedule) lr_factor = batch_.schedule.template get<double>(t);
    if (!batch_.per_sequence || t == 0) read_targets(batch_.per_sequence ? batch_.targets : batch_.targets[t]);
    read_weights();
    Index n = 0, pairs = 0;
    double weight = 0;
    for (Index b = 0; b < live; ++b) {
      const bool now = label[b] != kNoClass && w[b] > 0;
      paired[pairs] = b;
      pairs += now & scored[b];
      n += now;
      scored[b] = now;
      per_w[b] = now ? 1 / w[b] : 0;
      w[b] = now ? w[b] : 0;
      weight += w[b];
    }
    scored_count = n;
    paired_count = pairs;
    total_weight += weight;
  }

  // Fills one column range of the live rows of z.
  void read_inputs(Matrix<Real> z) {
    const Array inputs = batch_.inputs[t];
    const Index D = design_.D;
    Peak<Real> peak = peak_;
    for (Index b = 0; b < live; ++b) {
      read_in(inputs, inputs.at<char>(order[b]), D, z[b], [&](Vec<Real> x) COLA_LAMBDA { peak.see(x); });
    }
    peak_ = peak;
  }

  // Copies units [first, first + count) of one plane of the starting state.
  void read_state(Index layer, Index plane, Index b, Index first, Index count, Real* to) {
    const Array& state = batch_.state;
    if (!state) return fill_padded(to, count, Real(0));
    read_in(state, state.at<char>(layer, plane, order[b], first), count, to,
            [&](Vec<Real> x) COLA_LAMBDA { state_peak_.see(x); });
  }

  // This step's targets, for a loss on the outputs `e`.
  Comparison<Real> comparison(Matrix<Real> e, Range counted, Real* scratch) const {
    Comparison<Real> c;
    c.e = e;
    c.rows = live;
    c.output_size = design_.output_size;
    c.scored = scored;
    c.w = w;
    c.label = label;
    c.y = y;
    c.counted = counted;
    c.scratch = scratch;
    return c;
  }

  // For bad input that the caller has found elsewhere.
  void refuse() { bad_ = true; }

  bool bad() const { return bad_ || !peak_.within(kLimit) || !state_peak_.within(std::numeric_limits<Real>::max()); }

 private:
  static constexpr double kMostLabelWeight = 40;

  // An id out of range is replaced, so that it is safe to use until the loop stops.
  void read_ids(const Array& ids, Index low, Index high, Index* to, bool optional = false) {
    visit(ids.type, [&](auto zero) {
      for (Index b = 0; b < live; ++b) {
        const auto id = *ids.at<decltype(zero)>(order[b]);
        const bool good = (id >= low && id <= high) || (optional && id == kNoClass);
        to[b] = good ? Index(id) : low;
        if (!good) bad_ = true;
      }
    });
  }

  // For regression, `label` only says whether the row has a target.
  void read_targets(const Array& targets) {
    const Index count = design_.output_size;
    if (design_.loss.ids) return read_ids(targets, 0, count - 1, label, true);
    const Real low = design_.loss.low, high = design_.loss.high;
    const Vec<Real> refused = splat(std::numeric_limits<Real>::infinity());
    for (Index b = 0; b < live; ++b) {
      read_in(targets, targets.at<char>(order[b]), count, y[b],
              [&](Vec<Real> x) COLA_LAMBDA { peak_.see(((x < low) | (x > high)) ? refused : Vec<Real>{}); });
      label[b] = std::any_of(y[b], y[b] + count, [](Real x) { return x == x; }) ? 0 : kNoClass;
    }
  }

  void read_weights() {
    if (const Array& given = batch_.step_weights) {
      visit(given.type, [&](auto zero) {
        for (Index b = 0; b < live; ++b) {
          w[b] = Real(*given.at<decltype(zero)>(t, order[b]));
          if (!(w[b] >= 0 && w[b] <= Real(kLimit))) bad_ = true;
        }
      });
    } else if (batch_.per_sequence && design_.last_step_only) {
      for (Index b = 0; b < live; ++b) w[b] = t + 1 == length[b];
    } else if (batch_.per_sequence && design_.ramp) {
      for (Index b = 0; b < live; ++b) w[b] = Real(t + 1) * ramp_[b];
    } else {
      std::fill_n(w, live, Real(1));
    }
  }

  const Design& design_;
  const Batch& batch_;
  Index* ids_;
  Real* ramp_;
  Peak<Real> peak_, state_peak_;
  bool bad_ = false;
};

// The sum of |m[b]|^2 over the scored rows of a padded matrix.
template <class Real>
double scored_power(const Feed<Real>& feed, Matrix<Real> m, Index columns) {
  constexpr int lanes = kLanes<Real>;
  Vec<Real> total{};
  for (Index b = 0; b < feed.live; ++b) {
    if (!feed.scored[b]) continue;
    Vec<Real> sum{};
    for (Index i = 0; i < columns; i += lanes) sum += load(m[b] + i) * load(m[b] + i);
    total += sum;
  }
  return sum_lanes(total);
}

}  // namespace cola::COLA_ISA
