// COLA's delta for a whole sequence. Units never meet in the rule, so each thread takes some and waits for no other.
// It can form those units' weight gradient on the way, and delta then need not leave its cache.
#pragma once

#include "online/rule.h"
#include "rnn/weight_gradient.h"

namespace cola::COLA_ISA {

// A working copy of one direction's statistics.
template <class Real>
struct Tracked {
  Matrix<Real> stats;
  std::atomic<bool>& spoilt;  // some delta or statistic is not finite
};

template <class Real>
class alignas(64) ColaScan {
 public:
  ColaScan(Workspace& space, const Seat& seat, const Signals<Real>& signals, const Tracked<Real>& tracked,
           bool with_weights)
      : signals_(signals),
        tracked_(tracked),
        seat_(seat),
        units_(units_of(signals.layer.H, seat.rank, seat.size, kLanes<Real>)),
        stats_(space.matrix<Real>(rnn::kGainRows, units_.size())),
        paired_(space.take<Index>(signals.layer.B)),
        was_scored_(space.take<bool>(signals.layer.B)),
        weights_(space, signals, units_, with_weights),
        shares_all_(signals.job.input_grad || (signals.job.wants_weights() && !with_weights)) {
    for (Signal<Real>* signal : {&now_, &prev_}) {
      for (Matrix<Real>* m : {&signal->s, &signal->delta, &signal->slope})
        *m = space.matrix<Real>(signals.layer.B, units_.size());
    }
  }

  void run() {
    const Matrix<Real> given = matrix_of<Real>(signals_.job.stats[signals_.index]).from(0, units_.first);
    for (int row = 0; row < rnn::kGainRows; ++row) copy_in(given[row], units_.size(), stats_[row]);
    std::fill_n(was_scored_, signals_.layer.B, false);
    for (Index k = 0; k < signals_.steps.T; ++k) {
      find_delta(k);
      if (signals_.job.track) track(k);
      pass_on(k);
      std::swap(now_, prev_);
      if (!seat_.watch.go_on(signals_.steps.live(k) * weights_.operations_per_row())) return;
    }
    weights_.finish();
    for (int row = 0; row < rnn::kGainRows; ++row) {
      peak_.see(stats_[row], units_.size());
      copy_out(stats_[row], units_.size(), tracked_.stats[row] + units_.first);
    }
    if (!peak_.within(std::numeric_limits<Real>::max())) tracked_.spoilt = true;
  }

 private:
  void find_delta(Index k) {
    const Real* mu = stats_[kStatMu];
    Peak<Real> peak = peak_;
    for (Index b = 0, live = signals_.steps.live(k); b < live; ++b) {
      Real *s = now_.s[b], *slopes = now_.slope[b], *deltas = now_.delta[b];
      signals_.read_gradient(k, b, units_, s);
      signals_.for_slopes(k, b, units_, [&](Index i, Vec<Real> slope) COLA_LAMBDA {
        const Vec<Real> same_step = slope * load(s + i), delta = teaching_signal(same_step, slope, load(mu + i));
        store(s + i, same_step), store(slopes + i, slope), store(deltas + i, delta);
        peak.see(delta);
      });
    }
    peak_ = peak;
  }

  void track(Index k) {
    Index count = 0;
    for (Index b = 0, live = signals_.steps.live(k); b < live; ++b) {
      const bool scored = signals_.scored(k, b);
      if (scored && was_scored_[b]) paired_[count++] = b;
      was_scored_[b] = scored;
    }
    for (Index i = 0; count && i < units_.size(); i += kLanes<Real>) {
      track_loop_gain(stats_.from(0, i), now_.column(i), prev_.column(i), paired_, count, signals_.job.settings);
    }
  }

  // The gradient of h_0 needs the shared delta of each row's first step.
  void pass_on(Index k) {
    const Matrix<Real> shared = signals_.delta.from(signals_.steps.start(k), units_.first);
    for (Index b = 0, carried = signals_.steps.live(k - 1); b < signals_.steps.live(k); ++b) {
      weights_.add(k, b, now_.delta[b]);
      if (shares_all_ || (b >= carried && signals_.job.h_0_grad)) copy_in(now_.delta[b], units_.size(), shared[b]);
    }
  }

  const Signals<Real>& signals_;
  const Tracked<Real>& tracked_;
  Seat seat_;
  Range units_;
  Matrix<Real> stats_;
  Index* paired_;
  bool* was_scored_;
  WeightGradient<Real> weights_;
  bool shares_all_;
  Signal<Real> now_, prev_;
  Peak<Real> peak_;
};

}  // namespace cola::COLA_ISA
