// One thread's columns of W_hy, stored over the same scale as the synapses, and its own copy of b_y.
#pragma once

#include "online/synapses.h"

namespace cola::COLA_ISA {

template <class Real>
class Readout {
  static constexpr int lanes = kLanes<Real>;

 public:
  Matrix<Real> e;  // the outputs, until a loss turns them into its gradient

  Readout(Workspace& space, const Design& design, const Batch& batch, Range units, double kappa)
      : design_(design), units_(units), K_(design.K), kappa_(kappa) {
    w_ = space.matrix<Real>(K_, units.size());
    bias_ = space.take<Real>(K_);
    for (Matrix<Real>* m : {&e, &terms_[0], &terms_[1]}) *m = space.matrix<Real>(batch.B, K_);
    r_ = space.matrix<Real>(batch.B, units.size());
  }

  // This thread's term of the outputs at step t, which the others read.
  Matrix<Real> term(Index t) const { return terms_[t & 1]; }

  // Takes the lines of step t's term back from the cores that last read them, so that writing it does not stall.
  void reclaim_term(Index t, Index live) const {
    for (Index b = 0; b < live; ++b) {
      for (Index k = 0; k < std::min<Index>(K_, 64); k += Workspace::kLine / sizeof(Real)) {
        __builtin_prefetch(term(t)[b] + k, 1);
        asm("");  // or the compiler drops the loop
      }
    }
  }

  void load_from(const Model& model, Feed<Real>& feed) {
    const Matrix<Real> source = weights_of(model);
    fill_padded(bias_, K_, Real(0));
    for (Index k = 0; k < K_; ++k) {
      copy_in(source[k] + units_.first, units_.size(), w_[k]);
      bias_[k] = source[k][design_.H];
    }
    for (Index b = 0; b < feed.live; ++b) {
      feed.read_state(design_.L - 1, kStateR, b, units_.first, units_.size(), r_[b]);
      for (const Matrix<Real>& m : terms_) store(m[b] + round_up(K_, lanes) - lanes, Vec<Real>{});
    }
  }

  void store_state(Index b, Matrix<Real> state) const { copy_out(r_[b], units_.size(), state[kStateR] + units_.first); }

  // Moves the trace r and forms this thread's term. Without a leak, r is h itself.
  void forward(const Feed<Real>& feed, Matrix<Real> h) {
    if (kappa_ == 0) r_ = h;
    const Matrix<Real> r = r_;
    const Real gain = 1 - kappa_;
    for (Index b = 0; kappa_ != 0 && b < feed.live; ++b) {
      const Real keep = feed.fresh[b] ? 0 : kappa_;
      for (Index i = 0; i < units_.size(); i += lanes) store(r[b] + i, keep * load(r[b] + i) + gain * load(h[b] + i));
    }
    dot_products(r, w_, term(feed.t), feed.live, K_, units_.size(), Mode::assign);
  }

  double power(const Feed<Real>& feed) const { return scored_power(feed, r_, units_.size()); }

  // Adds one thread's term to the outputs. The first also brings in the bias.
  void add_term(Matrix<Real> term, Index first_row, Index end_row, Real scale, bool first) {
    const Matrix<Real> out = e, before = first ? Matrix<Real>{bias_, 0} : e;
    const Index K = K_;
    for (Index b = first_row; b < end_row; ++b) {
      for (Index k = 0; k < K; k += lanes) store(out[b] + k, load(before[b] + k) + scale * load(term[b] + k));
    }
  }

  // g = (1 - kappa) e W_hy.
  void pass_down(Index live, Real scale, Matrix<Real> g) const {
    product(plain(e), w_, g, live, units_.size(), K_, Mode::assign, Real((1 - kappa_) * scale));
  }

  void update(Index live, double step, double scale) {
    product(transposed(e), r_, w_, K_, units_.size(), live, Mode::add, Real(-step / scale));
    for (Index k = 0; k < K_; k += lanes) {
      Vec<Real> sum{};
      for (Index b = 0; b < live; ++b) sum += load(e[b] + k);
      store(bias_ + k, load(bias_ + k) - Real(step) * sum);
    }
  }

  void rescale(Real factor) {
    for (Index k = 0; k < K_; ++k) scale_padded(w_[k], units_.size(), factor);
  }

  void finish(Peak<Real>& scaled, Peak<Real>& unscaled) const {
    for (Index k = 0; k < K_; ++k) scaled.see(w_[k], units_.size());
    unscaled.see(bias_, K_);
  }

  void store_to(const Model& model, Real decay) const {
    const Matrix<Real> target = weights_of(model);
    for (Index k = 0; k < K_; ++k) {
      copy_out_decayed(w_[k], units_.size(), decay, target[k] + units_.first);
      if (units_.first + units_.size() == design_.H) target[k][design_.H] = bias_[k];
    }
  }

 private:
  Matrix<Real> weights_of(const Model& model) const {
    return {static_cast<Real*>(model.weights[design_.L]), design_.H + 1};
  }

  const Design& design_;
  Range units_;
  Index K_;
  double kappa_;
  Matrix<Real> w_, r_, terms_[2];
  Real* bias_;
};

}  // namespace cola::COLA_ISA
