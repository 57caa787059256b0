// The readout of inference with many outputs. Each thread forms some of the outputs whole, from all of h. Summing every
// thread's term of every output, as Readout does, would move more memory than the product reads.
#pragma once

#include "online/feed.h"
#include "scan/operand.h"

namespace cola::COLA_ISA {

template <class Real>
class WideReadout {
 public:
  static bool pays(const ModelCall& call) {
    const bool reads_h = !call.learning() && call.results.outputs && call.model.settings.readout_decay == 0;
    return reads_h && call.design.K >= 256 && call.batch.T * call.batch.B >= 64;
  }

  WideReadout() = default;
  WideReadout(Workspace& space, const ModelCall& call, Range own) : own_(own), H_(call.design.layers.back().outputs()) {
    h_ = space.matrix<Real>(call.batch.B, H_ + kLanes<Real>);
    if (!own.size()) return;
    const Matrix<Real> weight{call.model.at<Real>(call.design.readout.weight), H_ + 1};
    weight_ = {space, weight, {1, call.design.K, own}, true, call.batch.T * call.batch.B};
    outputs_ = space.matrix<Real>(call.batch.B, own.size());
  }

  explicit operator bool() const { return h_.data; }

  // Where the caller puts the top layer's h before `write`.
  Matrix<Real> h() const { return h_; }

  void write(const Feed<Real>& feed, const Array& outputs) {
    if (!own_.size()) return;
    for (Index b = 0; b < feed.live; ++b) store(h_[b] + H_, Vec<Real>{1});
    weight_.multiply(h_, outputs_, feed.live, Mode::assign);
    for (Index b = 0; b < feed.live; ++b) {
      copy_out(outputs_[b], own_.size(), outputs.at<Real>(feed.t, feed.order[b], own_.first));
    }
  }

 private:
  Range own_;
  Index H_ = 0;
  scan::Operand<Real> weight_;
  Matrix<Real> h_, outputs_;
};

}  // namespace cola::COLA_ISA
