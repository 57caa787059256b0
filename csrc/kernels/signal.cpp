// One step of the rule on a caller's tensors. Threads take rows to find delta, and then units to fit the statistics.
#include "online/rule.h"
#include "scan/direction.h"

namespace cola::COLA_ISA::scan {
namespace {

using cola::scan::kGainRows;
using cola::scan::SignalJob;

// A caller's slope may be of any size. This cap on mu times the slope keeps the denominator positive.
constexpr double kMostLoopGain = 0.999;

template <class Real>
Signal<Real> signal_of(const Array& carried) {
  return {matrix_of<Real>(carried[cola::scan::kPrevS]), matrix_of<Real>(carried[cola::scan::kPrevDelta]),
          matrix_of<Real>(carried[cola::scan::kPrevSlope])};
}

template <class Real>
class RuleStep {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  explicit RuleStep(const SignalJob& job)
      : job_(job), now_(signal_of<Real>(job.now)), prev_(signal_of<Real>(job.prev)) {
    paired_ = space_.take<Index>(job.B);
    for (Index b = 0; job.prev && b < job.B; ++b) {
      if (scored(b) && *job.prev.at<Real>(cola::scan::kPrevScored, b) > 0) paired_[count_++] = b;
    }
    if (job.H % lanes) tails_ = space_.take<Real>(6 * job.B * lanes);
  }

  void find_delta(Range rows) const {
    const Real* mu = job_.stats.at<Real>(kStatMu);
    const Matrix<Real> given_s = matrix_of<Real>(job_.s), given_slope = matrix_of<Real>(job_.slope);
    const Matrix<Real> result = matrix_of<Real>(job_.delta), flags = matrix_of<Real>(job_.now[cola::scan::kPrevScored]);
    const Signal<Real> now = now_;
    const Real mu_max = job_.settings.mu_max;
    for (Index b = rows.first, H = job_.H; b < rows.end; ++b) {
      const bool kept = scored(b);
      sweep<Real>(H, [&](Index i, auto access) COLA_LAMBDA {
        const V s = kept ? access.get(given_s[b] + i) : V{}, slope = kept ? access.get(given_slope[b] + i) : V{};
        const V gain = clip(access.get(mu + i), mu_max) * slope;
        const V delta = s / (1 - vmin(splat(Real(kMostLoopGain)), gain));
        access.put(result[b] + i, delta);
        access.put(now.s[b] + i, s);
        access.put(now.delta[b] + i, delta);
        access.put(now.slope[b] + i, slope);
        access.put(flags[b] + i, splat(Real(kept)));
      });
    }
  }

  void track(Range units) const {
    const Matrix<Real> stats = matrix_of<Real>(job_.stats);
    for (Index i = units.first; i < units.end; i += lanes) {
      const Index width = std::min<Index>(lanes, units.end - i);
      Real values[kGainRows * lanes];
      const Matrix<Real> moved{values, lanes};
      for (int row = 0; row < kGainRows; ++row) store(moved[row], load_first(stats[row] + i, width));
      store(moved[kStatMu], clip(load(moved[kStatMu]), job_.settings.mu_max));
      const Signal<Real> now = now_.column(i), prev = prev_.column(i);
      const bool whole = width == lanes || !count_;  // without pairs, nothing is read
      track_loop_gain(moved, whole ? now : padded(now, width, 0), whole ? prev : padded(prev, width, 3), paired_,
                      count_, job_.settings);

      V zero_if_finite{};
      for (int row = 0; row < kGainRows; ++row) zero_if_finite += 0 * load(moved[row]);
      for (int row = 0; row < kGainRows; ++row) {
        store_first(stats[row] + i, zero_if_finite == 0 ? load(moved[row]) : load_first(stats[row] + i, width), width);
      }
    }
  }

 private:
  bool scored(Index b) const { return !job_.scored || *job_.scored.template at<std::uint8_t>(b); }

  // A copy of the last units, as a whole vector. Only one thread has them.
  Signal<Real> padded(Signal<Real> signal, Index width, Index slot) const {
    for (Matrix<Real>* part : {&signal.s, &signal.delta, &signal.slope}) {
      const Matrix<Real> copy{tails_ + slot++ * job_.B * lanes, lanes};
      for (Index b = 0; b < job_.B; ++b) store(copy[b], load_first((*part)[b], width));
      *part = copy;
    }
    return signal;
  }

  const SignalJob& job_;
  Signal<Real> now_, prev_;
  Workspace space_;
  Index *paired_, count_ = 0;
  Real* tails_ = nullptr;
};

template <class Real>
void run(const SignalJob& job, const Runtime& runtime) {
  const RuleStep<Real> step(job);
  const Index vectors = ceil_div(job.H, kLanes<Real>);
  const double work = 20.0 * job.B * vectors;
  Watch watch(runtime);
  const Team by_rows(team_size(work, job.B, runtime), runtime, watch);
  by_rows.each([&](int part) { step.find_delta(share_of(job.B, part, by_rows.parts)); });
  const Team by_units(team_size(work, vectors, runtime), runtime, watch);
  by_units.each([&](int part) { step.track(units_of(job.H, part, by_units.parts, kLanes<Real>)); });
}

}  // namespace
}  // namespace cola::COLA_ISA::scan

template <>
void cola::scan::signal<cola::kIsa>(const SignalJob& job, const Runtime& runtime) {
  using namespace COLA_ISA::scan;
  job.type == Type::f32 ? run<float>(job, runtime) : run<double>(job, runtime);
}
