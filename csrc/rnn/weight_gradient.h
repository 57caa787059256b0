// Some units' part of the sum of delta [h_prev u 1]^T, taken in blocks of rows that stay in the cache.
#pragma once

#include "common/product.h"
#include "rnn/signals.h"

namespace cola::COLA_ISA {

template <class Real>
class WeightGradient {
 public:
  // Does nothing unless `wanted`.
  WeightGradient(Workspace& space, const Signals<Real>& signals, Range units, bool wanted)
      : signals_(signals), units_(units), H_(signals.layer.H), D_(signals.layer.D) {
    if (!wanted) return;
    z_ = space.matrix<Real>(kBlockRows, H_ + D_ + kLanes<Real>);
    delta_ = space.matrix<Real>(kBlockRows, units.size());
    sum_ = space.matrix<Real>(units.size(), H_ + D_ + 1);
  }

  // Adds row b of step k. `delta` begins at the first of the units.
  COLA_INLINE void add(Index k, Index b, const Real* delta) {
    if (!sum_.data) return;
    if (held_ == kBlockRows) add_held();
    const rnn::Steps& steps = signals_.steps;
    copy_in(delta, units_.size(), delta_[held_]);
    Real* z = z_[held_++];
    if (const bool carried = b < steps.live(k - 1); carried || signals_.h_0.data) {
      copy_in(carried ? signals_.h[steps.start(k - 1) + b] : signals_.h_0[b], H_, z);
    } else {
      fill_padded(z, H_, Real(0));
    }
    gather(signals_.layer.inputs, steps.row<Real>(signals_.layer.inputs, k, b), 0, D_, z + H_);
    z[H_ + D_] = 1;
  }

  void finish() {
    if (!sum_.data) return;
    add_held();
    const auto& grads = signals_.job.weight_grads[signals_.index];
    for (Index i = 0; i < units_.size(); ++i) {
      copy_out(sum_[i], H_, grads.hh.template at<Real>(units_.first + i));
      std::copy_n(sum_[i] + H_, D_, grads.xh.template at<Real>(units_.first + i));
      *grads.bias.template at<Real>(units_.first + i) = sum_[i][H_ + D_];
    }
  }

  double operations_per_row() const { return 2.0 * (H_ + D_) * units_.size(); }

 private:
  static constexpr Index kBlockRows = 128;

  void add_held() {
    product(transposed(delta_), z_, sum_, units_.size(), H_ + D_ + 1, std::exchange(held_, 0),
            std::exchange(mode_, Mode::add));
  }

  const Signals<Real>& signals_;
  Range units_;
  Index H_, D_, held_ = 0;
  Mode mode_ = Mode::assign;
  Matrix<Real> z_, delta_, sum_;
};

}  // namespace cola::COLA_ISA
