// The constants of one slice's units, and how those that have a rate learn.
#pragma once

#include "scan/slice.h"
#include "window/optimizer.h"

namespace cola::COLA_ISA::scan {

template <class Real>
class Constants {
  using V = Vec<Real>;

 public:
  Matrix<Real> gradient;  // no data unless they learn

  Constants(Workspace& space, const ModelCall& call, Index layer, const Slice<Real>& slice)
      : slice_(slice), count_(slice.constant_count()), ratio_(call.model.layer_lr_ratios[layer]) {
    const Design& design = call.design;
    if (!count_) return;
    const Index offset = layer * design.constant_rows * design.width + slice.first_unit();
    stored_ = {call.model.at<Real>(design.neurons) + offset, design.width};
    if (!ratio_ || !design.layers[layer].learns_constants) return;
    const auto alike = [&] { return Matrix<Real>{space.take<Real>(count_ * slice.pitch), slice.pitch}; };
    gradient = alike();
    for (int n = 0; n < 2; ++n) {
      moments_[n] = alike();
      if (Real* all = call.model.at<Real>(design.neurons_moments)) {
        stored_moments_[n] = {all + n * design.tensors[design.neurons].size + offset, design.width};
      }
    }
  }

  // Returns whether all are within their ranges.
  bool copy_in() const {
    copy_rows_in(stored_, count_, slice_.units, slice_.constants);
    for (int n = 0; stored_moments_[0].data && n < 2; ++n) {
      copy_rows_in(stored_moments_[n], count_, slice_.units, moments_[n]);
    }
    slice_.derive_constants();
    return is_sound();
  }

  bool is_sound() const {
    Bits<Real> outside = 0;
    for (Index c = 0; c < count_; ++c) {
      const Real low = slice_.cell.constants[c].low, high = slice_.cell.constants[c].high, *row = slice_.constants[c];
      for (Index i = 0; i < slice_.units; ++i) outside |= !((row[i] >= low) & (row[i] <= high));
    }
    return !outside;
  }

  // Turns the gradient into that by what is learnt, and returns its squared norm.
  double finish_gradient() const {
    double power = 0;
    for_learnt([&](Index c, const ConstantSpec& spec) {
      for (Index i = 0; spec.logit && i < slice_.units; i += kLanes<Real>) {
        const V value = load(slice_.constants[c] + i);
        store(gradient[c] + i, load(gradient[c] + i) * value * (1 - value));
      }
      power += power_of(gradient[c], slice_.pitch);
    });
    return power;
  }

  __attribute__((noinline)) void update(const Optimizer<Real>& optimizer) const {
    for_learnt([&](Index c, const ConstantSpec& spec) {
      const Real rate = optimizer.lr * ratio_ * spec.lr_ratio;
      for (Index i = 0; i < slice_.units; i += kLanes<Real>) {
        const V step = rate * optimizer.direction(load(gradient[c] + i), moments_[0][c] + i, moments_[1][c] + i);
        store(slice_.constants[c] + i, optimizer.moved(spec, load(slice_.constants[c] + i), step));
      }
    });
    if (gradient.data) slice_.derive_constants();
  }

  void copy_out() const {
    if (gradient.data) copy_rows_out(slice_.constants, count_, slice_.units, stored_);
    for (int n = 0; stored_moments_[0].data && n < 2; ++n) {
      copy_rows_out(moments_[n], count_, slice_.units, stored_moments_[n]);
    }
  }

 private:
  template <class Each>
  COLA_INLINE void for_learnt(Each each) const {
    for (Index c = 0; gradient.data && c < count_; ++c) {
      if (slice_.cell.constants[c].lr_ratio) each(c, slice_.cell.constants[c]);
    }
  }

  const Slice<Real>& slice_;
  const Index count_;
  const double ratio_;
  Matrix<Real> stored_, stored_moments_[2];  // in the model
  Matrix<Real> moments_[2];
};

}  // namespace cola::COLA_ISA::scan
