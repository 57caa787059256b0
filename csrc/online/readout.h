// One thread's columns of W_hy, and its own copy of b_y.
#pragma once

#include "common/product.h"
#include "online/feed.h"
#include "online/working_copy.h"

namespace cola::COLA_ISA {

template <class Real>
class Readout {
  static constexpr int lanes = kLanes<Real>;

 public:
  Matrix<Real> e;  // the outputs, until a loss turns them into its gradient
  const bool trained;

  // `units` are those of the top layer.
  Readout(Workspace& space, const ModelCall& call, Range units)
      : trained(call.learning() && call.model.settings.readout_lr_ratio > 0),
        design_(call.design),
        units_(units),
        K_(design_.K),
        kappa_(call.model.settings.readout_decay) {
    const LayerSpec& top = design_.layers.back();
    all_.weight = call.model.at<Real>(design_.readout.weight);
    all_.lead = trained ? call.model.at<Real>(design_.readout.lead) : nullptr;
    all_.rows = K_;
    all_.row_stride = top.outputs() + 1;
    all_.planes = top.cell.outputs;
    all_.plane_stride = top.units;
    all_.width = units.size();
    width_ = all_.planes * all_.pitch();
    const Matrix<Real> w = space.matrix<Real>(K_, width_);
    copy_ = {all_.from(units.first), w, all_.lead ? space.matrix<Real>(K_, width_) : Matrix<Real>{}};
    bias_ = space.take<Real>(K_);
    average_bias_ = space.take<Real>(K_);
    for (Matrix<Real>* m : {&e, &terms_[0], &terms_[1]}) *m = space.matrix<Real>(call.batch.B, K_);
    r_ = space.matrix<Real>(call.batch.B, width_);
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

  void copy_in() {
    copy_.copy_in();
    fill_padded(bias_, K_, Real(0));
    for (Index k = 0; k < K_; ++k) {
      average_bias_[k] = bias_[k] = all_.weight[bias_at(k)];
      if (all_.lead) bias_[k] += all_.lead[bias_at(k)];
    }
  }

  void start(Feed<Real>& feed) {
    for (Index b = 0; b < feed.live; ++b) {
      for_planes([&](Index own, Index column) {
        feed.read_state(design_.L - 1, kStateR, b, column, units_.size(), r_[b] + own);
      });
      for (const Matrix<Real>& m : terms_) store(m[b] + round_up(K_, lanes) - lanes, Vec<Real>{});
    }
  }

  void store_state(Index b, Matrix<Real> state) const {
    for_planes([&](Index own, Index column) { copy_out(r_[b] + own, units_.size(), state[kStateR] + column); });
  }

  // Moves the trace r. Without a leak, r is h itself.
  void follow(const Feed<Real>& feed, Matrix<Real> h) {
    if (kappa_ == 0) r_ = h;
    const Matrix<Real> r = r_;
    const Real gain = 1 - kappa_;
    for (Index b = 0; kappa_ != 0 && b < feed.live; ++b) {
      const Real keep = feed.fresh[b] ? 0 : kappa_;
      for (Index i = 0; i < width_; i += lanes) store(r[b] + i, keep * load(r[b] + i) + gain * load(h[b] + i));
    }
  }

  void form_term(const Feed<Real>& feed) {
    dot_products(r_, copy_.w, term(feed.t), feed.live, K_, width_, Mode::assign);
  }

  double power(const Feed<Real>& feed) const { return scored_power(feed, r_, width_); }

  // Adds one thread's term to the outputs. The first also brings in the bias.
  void add_term(Matrix<Real> term, Range rows, bool first) {
    const Matrix<Real> out = e, before = first ? Matrix<Real>{bias_, 0} : e;
    const Index K = K_;
    const Real scale = scale_;
    for (Index b = rows.first; b < rows.end; ++b) {
      for (Index k = 0; k < K; k += lanes) store(out[b] + k, load(before[b] + k) + scale * load(term[b] + k));
    }
  }

  // g = (1 - kappa) e W_hy.
  void pass_down(Index live, Matrix<Real> g) const {
    product(plain(e), copy_.w, g, live, width_, K_, Mode::assign, Real((1 - kappa_) * Real(scale_)));
  }

  // `decay` multiplies W_hy, but not b_y.
  void update(Index live, double decay, double step) {
    scale_ *= decay;
    if (!(scale_ > 0.5)) copy_.rescale(std::exchange(scale_, 1));
    product(transposed(e), r_, copy_.w, K_, width_, live, Mode::add, Real(-step / scale_));
    for (Index k = 0; k < K_; k += lanes) {
      Vec<Real> sum{};
      for (Index b = 0; b < live; ++b) sum += load(e[b] + k);
      store(bias_ + k, load(bias_ + k) - Real(step) * sum);
    }
  }

  void snapshot(Real share) {
    copy_.snapshot(scale_, share);
    for (Index k = 0; k < K_; ++k) average_bias_[k] += share * (bias_[k] - average_bias_[k]);
  }

  bool diverged() const {
    Peak<Real> weights, bias;
    copy_.show(weights);
    bias.see(bias_, K_);
    return !weights.within(kLimit / scale_) || !bias.within(kLimit);
  }

  void store_model() const {
    copy_.copy_out(scale_ - 1);
    for (Index k = 0; units_.end == all_.plane_stride && k < K_; ++k) {
      all_.weight[bias_at(k)] = all_.lead ? average_bias_[k] : bias_[k];
      if (all_.lead) all_.lead[bias_at(k)] = bias_[k] - average_bias_[k];
    }
  }

 private:
  Index bias_at(Index k) const { return (k + 1) * all_.row_stride - 1; }

  template <class Each>
  void for_planes(Each each) const {
    for (Index plane = 0; plane < all_.planes; ++plane)
      each(plane * all_.pitch(), plane * all_.plane_stride + units_.first);
  }

  const Design& design_;
  Range units_;
  Index K_, width_;
  double kappa_, scale_ = 1;
  WeightColumns<Real> all_;  // points at the model's first column, and not at this thread's
  WorkingCopy<Real> copy_;
  Matrix<Real> r_, terms_[2];
  Real *bias_, *average_bias_;
};

}  // namespace cola::COLA_ISA
