// The working copy of one convolution's weights, which all parts read. Each part writes a gradient of its own, and is
// in charge of some rows of the weights.
#pragma once

#include "conv/convolution.h"

namespace cola::COLA_ISA::conv {

// Rows padded to whole vectors, with no gaps between them.
template <class Real>
Matrix<Real> packed_matrix(Workspace& space, Index rows, Index columns) {
  const Index stride = round_up(columns, kLanes<Real>);
  return {space.take<Real>(rows * stride), stride};
}

template <class Real>
class Kernel {
  using V = Vec<Real>;

 public:
  const Index ins, outs;
  const bool trained;
  const Matrix<Real> weights;  // [9 ins + 1, outs]; the last row is the bias

  // The input channels are those of `first` and then those of `second`. The bias and `second` may be absent.
  Kernel(Workspace& space, const Learnt& first, const Learnt& second, const Learnt& bias, bool trained, int parts)
      : ins(first.weight.shape[3] + second.weight.shape[3]),
        outs(first.weight.shape[0]),
        trained(trained),
        weights(packed_matrix<Real>(space, rows(), outs)),
        first_(first),
        second_(second),
        bias_(bias),
        parts_(parts) {
    if (trained && first.lead) average_ = packed_matrix<Real>(space, rows(), outs);
  }

  Index rows() const { return kTaps * ins + 1; }
  const Real* bias() const { return weights[rows() - 1]; }

  void copy_in(int part) const {
    for_own_rows(part, [&](Index row) {
      Real* w = weights[row];
      const auto [weight, lead] = column_of(row);
      store(w + weights.stride - kLanes<Real>, V{});
      for (Index out = 0; out < outs; ++out) w[out] = weight.data ? *weight[out] : 0;
      if (!average_.data) return;
      COLA_ISA::copy_in(w, weights.stride, average_[row]);
      for (Index out = 0; lead.data && out < outs; ++out) w[out] += *lead[out];
    });
  }

  // weights = shrink weights - steps (the sum of `count` gradients), with a step for each output channel.
  void update(int part, const Matrix<Real>* gradients, Index count, const Real* steps, Real shrink) const {
    for_own_rows(part, [&](Index row) {
      for (Index i = 0; i < outs; i += kLanes<Real>) {
        V sum{};
        for (Index p = 0; p < count; ++p) sum += load(gradients[p][row] + i);
        store(weights[row] + i, shrink * load(weights[row] + i) - load(steps + i) * sum);
      }
    });
  }

  void snapshot(int part, Real share) const {
    for_own_rows(part, [&](Index row) {
      for (Index i = 0; average_.data && i < outs; i += kLanes<Real>) {
        const V average = load(average_[row] + i);
        store(average_[row] + i, average + share * (load(weights[row] + i) - average));
      }
    });
  }

  bool diverged(int part) const {
    Peak<Real> peak;
    for_own_rows(part, [&](Index row) { peak.see(weights[row], outs); });
    return trained && !peak.within(kLimit);
  }

  void copy_out(int part) const {
    for_own_rows(part, [&](Index row) {
      const auto [weight, lead] = column_of(row);
      if (!trained || !weight.data) return;
      const Real *w = weights[row], *average = average_.data ? average_[row] : w;
      for (Index out = 0; out < outs; ++out) *weight[out] = average[out];
      for (Index out = 0; lead.data && out < outs; ++out) *lead[out] = w[out] - average[out];
    });
  }

 private:
  template <class Each>
  COLA_INLINE void for_own_rows(int part, Each each) const {
    const Range own = share_of(rows(), part, parts_);
    for (Index row = own.first; row < own.end; ++row) each(row);
  }

  // Where a row of `weights` lies in the model's weight and in its lead, as matrices of one column.
  std::pair<Matrix<Real>, Matrix<Real>> column_of(Index row) const {
    const Index tap = row / ins, in = row % ins, first_ins = first_.weight.shape[3];
    const Learnt& source = tap == kTaps ? bias_ : in < first_ins ? first_ : second_;
    const auto find = [&](const Array& array) -> Matrix<Real> {
      if (!array) return {};
      Real* top =
          tap == kTaps ? array.at<Real>() : array.at<Real>(0, tap / 3, tap % 3, in < first_ins ? in : in - first_ins);
      return {top, array.stride[0] / Index(sizeof(Real))};
    };
    return {find(source.weight), find(source.lead)};
  }

  Learnt first_, second_, bias_;
  int parts_;
  Matrix<Real> average_;
};

}  // namespace cola::COLA_ISA::conv
