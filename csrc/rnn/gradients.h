// The large products that turn a finished delta into gradients. Each thread fills its own part of each result.
#pragma once

#include "rnn/operand.h"
#include "rnn/weight_gradient.h"

namespace cola::COLA_ISA {

template <class Real>
class alignas(64) Gradients {
 public:
  Gradients(Workspace& space, const Seat& seat, const Signals<Real>& signals, bool with_weights)
      : signals_(signals),
        layer_(signals.layer),
        seat_(seat),
        units_(share_of(layer_.H, seat.rank, seat.size)),
        rows_(share_of(layer_.N(), seat.rank, seat.size)),
        w_xh_(space, signals.w_xh, layer_.H, signals.job.input_grad ? layer_.D : 0, false, rows_.size()),
        w_hh_(space, signals.w_hh.from(0, units_.first), layer_.H, signals.job.h_0_grad ? units_.size() : 0, false,
              layer_.B),
        weights_(space, signals, units_, with_weights),
        with_weights_(with_weights),
        block_(space.matrix<Real>(kBlockRows, std::max(layer_.D, units_.size()))) {}

  void run() {
    if (with_weights_) of_weights();
    if (signals_.job.input_grad) of_inputs();
    if (signals_.job.h_0_grad) of_first_state();
  }

 private:
  static constexpr Index kBlockRows = 128;

  void of_weights() {
    const rnn::Steps& steps = signals_.steps;
    for (Index k = 0; k < steps.T; ++k) {
      const Matrix<Real> delta = signals_.delta.from(steps.start(k), units_.first);
      for (Index b = 0; b < steps.live(k); ++b) weights_.add(k, b, delta[b]);
      if (!seat_.watch.go_on(steps.live(k) * weights_.operations_per_row())) return;
    }
    weights_.finish();
  }

  // The second direction adds to what the first has left.
  void of_inputs() {
    const Matrix<Real> grad{signals_.job.input_grad.template at<Real>(), layer_.D};
    project(signals_.delta.from(rows_.first), rows_.size(), w_xh_, grad.from(rows_.first), layer_.D,
            signals_.index == 1);
  }

  void of_first_state() {
    const rnn::Steps& steps = signals_.steps;
    const Matrix<Real> grad = matrix_of<Real>(signals_.job.h_0_grad[signals_.index]).from(0, units_.first);
    for (Index k = 0; k < steps.T; ++k) {
      const Index carried = steps.live(k - 1), joining = steps.live(k) - carried;
      project(signals_.delta.from(steps.start(k) + carried), joining, w_hh_, grad.from(carried), units_.size(), false);
    }
  }

  // out (+)= delta w, for a caller's matrix.
  void project(Matrix<Real> delta, Index rows, Operand<Real>& w, Matrix<Real> out, Index width, bool add) {
    for (Index first = 0; first < rows && seat_.watch.go_on(2.0 * kBlockRows * layer_.H * width); first += kBlockRows) {
      const Index count = std::min(kBlockRows, rows - first);
      for (Index i = 0; i < count; ++i)
        add ? copy_in(out[first + i], width, block_[i]) : fill_padded(block_[i], width, Real(0));
      w.add_product(delta.from(first), block_, count);
      for (Index i = 0; i < count; ++i) copy_out(block_[i], width, out[first + i]);
    }
  }

  const Signals<Real>& signals_;
  const rnn::Layer& layer_;
  Seat seat_;
  Range units_, rows_;
  Operand<Real> w_xh_, w_hh_;
  WeightGradient<Real> weights_;
  bool with_weights_;
  Matrix<Real> block_;
};

}  // namespace cola::COLA_ISA
