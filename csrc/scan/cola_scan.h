// COLA's delta for a whole sequence. Units never meet in the rule, so each part takes some, with all rows.
#pragma once

#include "scan/backward.h"
#include "scan/job.h"

namespace cola::COLA_ISA::scan {

// What one direction's parts read and write. The matrices hold all units.
template <class Real>
struct ColaCall {
  const cola::scan::Cola& cola;
  std::atomic<bool>& spoilt;  // some delta or statistic is not finite
  Sequence<Real> g;
  Matrix<Real> g_last;            // [B, H]; no data for zeros
  Matrix<Real> stats, new_stats;  // [GAIN, H]
  Matrix<Real> prev, new_prev;    // [PREV B, H]; no data if the caller carries none
};

template <class Real>
class ColaScan : public BackwardBase<Real> {
  using Base = BackwardBase<Real>;
  using Base::cursor_;
  using Base::slice_;
  static constexpr int kGainRows = cola::scan::kGainRows;

 public:
  using Base::gradients;

  ColaScan(Workspace& space, const Slice<Real>& slice, const Gradients<Real>& gradients, const Incoming<Real>& incoming,
           const Operand<Real>& w_hh, const Partials<Real>& fed_back, bool to_first_state, const ColaCall<Real>& call)
      : Base(space, slice, gradients, incoming, w_hh, fed_back, to_first_state),
        call_(call),
        B_(slice.rows.size()),
        stats_(space.matrix<Real>(kGainRows, slice.units)),
        paired_(space.take<Index>(B_)),
        was_scored_(space.take<bool>(B_)) {
    for (Signal<Real>* signal : {&now_, &prev_}) {
      for (Matrix<Real>* m : {&signal->s, &signal->delta, &signal->slope}) *m = space.matrix<Real>(B_, slice.units);
    }
  }

  // Whether the parts must meet between two calls of advance.
  bool meets() const { return gradients.meets(); }

  void start(Range ks) {
    cursor_ = Cursor(slice_.steps, slice_.rows, ks, false);
    gradients.start();
    copy_rows_in(call_.stats.from(0, slice_.first_unit()), kGainRows, slice_.units, stats_);
    for (Index i = 0; i < slice_.units; i += kLanes<Real>) {
      store(stats_[kStatMu] + i, clip(load(stats_[kStatMu] + i), call_.cola.settings.mu_max));
    }
    for (Index b = 0; b < B_; ++b)
      was_scored_[b] = call_.prev.data && *call_.prev[cola::scan::kPrevScored * B_ + b] > 0;
    if (!call_.prev.data) return;
    Index row = 0;
    for (const Matrix<Real>& plane : {prev_.s, prev_.delta, prev_.slope}) {
      copy_rows_in(call_.prev.from(row++ * B_, slice_.first_unit()), B_, slice_.units, plane);
    }
  }

  // Runs at most one block of rows. Returns whether there is more.
  bool advance() {
    gradients.collect();
    if (cursor_.done()) return false;
    while (!cursor_.done() && gradients.fits(cursor_.peek())) step(cursor_.next());
    gradients.flush();
    if (cursor_.done() && call_.cola.track) finish();
    return !cursor_.done() || gradients.pending();
  }

 private:
  void step(const Piece& piece) {
    const Index b = piece.rows.first;
    Flow<Real> flow;
    flow.g[0] = with_last_gradient(piece);
    flow.mu = stats_[kStatMu];
    flow.signal = {now_.s.from(b), now_.delta.from(b), now_.slope.from(b)};
    gradients.enter(piece, flow);
    slice_.kernels.backward(slice_.step(piece), flow);
    if (piece.source == Source::first_state && this->to_first_state_ && slice_.cell.recurrent) {
      this->w_hh_.multiply(flow.d_recurrent, this->own_term(piece), piece.rows.size(), Mode::assign);
    }
    if (piece.ends_step && call_.cola.track) track(piece.k);
  }

  // The gradient of the outputs, with that of the last state where a row ends.
  Matrix<Real> with_last_gradient(const Piece& piece) const {
    const Matrix<Real> g = this->gradient_of(piece, 0), sum = this->gathered_;
    const Range ending = slice_.steps.ending(piece);
    if (!call_.g_last.data || !ending.size()) return g;
    copy_rows_in(g, piece.rows.size(), slice_.units, sum);
    for (Index b = ending.first; b < ending.end; ++b) {
      Real* row = sum[b - piece.rows.first];
      for_vectors(call_.g_last[b] + slice_.first_unit(), slice_.units,
                  [&](Index i, Vec<Real> last) COLA_LAMBDA { store(row + i, load(row + i) + last); });
    }
    return sum;
  }

  // Whether that gradient is other than 0 for any unit, this part's or not. The first unit usually tells.
  bool scored(Index k, Index b) const {
    const Index stride = call_.g.data ? call_.g.column : 0;
    const Real* g = call_.g.data ? call_.g.at(slice_.steps, k, b).data : slice_.zeros().data;
    const Real* last = call_.g_last.data && b >= slice_.steps.live(k + 1) ? call_.g_last[b] : nullptr;
    for (Index i = 0, count = stride || last ? slice_.U : 1; i < count; ++i) {
      if (g[i * stride] + (last ? last[i] : 0) != 0) return true;
    }
    return false;
  }

  void track(Index k) {
    Index count = 0;
    Peak<Real> peak = peak_;
    for (Index b = 0, live = slice_.steps.live(k); b < live; ++b) {
      const bool now = scored(k, b);
      if (now && was_scored_[b]) paired_[count++] = b;
      was_scored_[b] = now;
      for (Index i = 0; i < slice_.units; i += kLanes<Real>) peak.see(load(now_.delta[b] + i));
    }
    peak_ = peak;
    for (Index i = 0; count && i < slice_.units; i += kLanes<Real>) {
      track_loop_gain(stats_.from(0, i), now_.column(i), prev_.column(i), paired_, count, call_.cola.settings);
    }
    std::swap(now_, prev_);
  }

  void finish() {
    const Index first = slice_.first_unit(), units = slice_.units;
    for (int row = 0; row < kGainRows; ++row) peak_.see(stats_[row], units);
    if (!peak_.within(std::numeric_limits<Real>::max())) call_.spoilt = true;
    copy_rows_out(stats_, kGainRows, units, call_.new_stats.from(0, first));
    for (Index b = 0; call_.prev.data && b < B_; ++b) {
      Index row = 0;
      for (const Matrix<Real>& plane : {prev_.s, prev_.delta, prev_.slope}) {
        copy_rows_out(was_scored_[b] ? plane.from(b) : slice_.zeros(), 1, units,
                      call_.new_prev.from(row++ * B_ + b, first));
      }
      std::fill_n(call_.new_prev[cola::scan::kPrevScored * B_ + b] + first, units, Real(was_scored_[b]));
    }
  }

  const ColaCall<Real>& call_;
  const Index B_;
  Matrix<Real> stats_;
  Index* paired_;
  bool* was_scored_;
  Signal<Real> now_, prev_;
  Peak<Real> peak_;
};

}  // namespace cola::COLA_ISA::scan
