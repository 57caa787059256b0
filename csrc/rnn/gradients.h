// The large products that turn a finished delta into gradients. Each thread fills its own part of each result.
#pragma once

#include "rnn/operand.h"
#include "rnn/signals.h"

namespace cola::COLA_ISA {

template <class Real>
class Gradients {
 public:
  Gradients(Workspace& space, const Seat& seat, const Signals<Real>& signals)
      : signals_(signals),
        layer_(signals.layer),
        seat_(seat),
        units_(layer_.H, seat.rank, seat.size),
        rows_(layer_.N(), seat.rank, seat.size),
        w_xh_(space, signals.w_xh, layer_.H, signals.job.input_grad ? layer_.D : 0, false, rows_.size),
        w_hh_(space, signals.w_hh.from(0, units_.first), layer_.H, signals.job.h_0_grad ? units_.size : 0, false,
              layer_.B),
        block_(space.matrix<Real>(kBlockRows, layer_.H + layer_.D + 1 + kLanes<Real>)) {
    if (signals.job.weight_grads[0].xh) sum_ = space.matrix<Real>(units_.size, layer_.H + layer_.D + 1);
  }

  void run() {
    if (sum_.data) of_weights();
    if (signals_.job.input_grad) of_inputs();
    if (signals_.job.h_0_grad) of_first_state();
  }

 private:
  static constexpr Index kBlockRows = 128;

  // delta^T [h_prev u 1], over blocks of rows in the order in which they are stored.
  void of_weights() {
    const rnn::Steps& steps = signals_.steps;
    const Index H = layer_.H, D = layer_.D, width = H + D + 1;
    Index done = 0, held = 0;
    for (Index t = 0; t < steps.T; ++t) {
      const Index k = steps.time(t), carried = steps.live(k - 1);
      for (Index b = 0, live = steps.live(k); b < live; ++b) {
        Real* z = block_[held++];
        if (b < carried || signals_.h_0.data) {
          copy_in(b < carried ? signals_.h[steps.start(k - 1) + b] : signals_.h_0[b], H, z);
        } else {
          fill_padded(z, H, Real(0));
        }
        gather(layer_.inputs, steps.row<Real>(layer_.inputs, k, b), 0, D, z + H);
        z[H + D] = 1;
        if (held < kBlockRows && done + held < layer_.N()) continue;
        const Left<Real> delta = transposed(signals_.delta.from(done, units_.first));
        product(delta, block_, sum_, units_.size, width, held, done ? Mode::add : Mode::assign);
        if (!seat_.go_on(2.0 * held * width * units_.size)) return;
        done += std::exchange(held, 0);
      }
    }
    const auto& grads = signals_.job.weight_grads[signals_.index];
    for (Index i = 0; i < units_.size; ++i) {
      std::copy_n(sum_[i], H, grads.hh.template at<Real>(units_.first + i));
      std::copy_n(sum_[i] + H, D, grads.xh.template at<Real>(units_.first + i));
      *grads.bias.template at<Real>(units_.first + i) = sum_[i][H + D];
    }
  }

  // The second direction adds to what the first has left.
  void of_inputs() {
    const Matrix<Real> grad{signals_.job.input_grad.template at<Real>(), layer_.D};
    project(signals_.delta.from(rows_.first), rows_.size, w_xh_, grad.from(rows_.first), layer_.D, signals_.index == 1);
  }

  void of_first_state() {
    const rnn::Steps& steps = signals_.steps;
    const Matrix<Real> grad = matrix_of<Real>(signals_.job.h_0_grad[signals_.index]).from(0, units_.first);
    for (Index k = 0; k < steps.T; ++k) {
      const Index carried = steps.live(k - 1), joining = steps.live(k) - carried;
      project(signals_.delta.from(steps.start(k) + carried), joining, w_hh_, grad.from(carried), units_.size, false);
    }
  }

  // out (+)= delta w, for a caller's matrix.
  void project(Matrix<Real> delta, Index rows, Operand<Real>& w, Matrix<Real> out, Index width, bool add) {
    for (Index first = 0; first < rows && seat_.go_on(2.0 * kBlockRows * layer_.H * width); first += kBlockRows) {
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
  Share units_, rows_;
  Operand<Real> w_xh_, w_hh_;
  Matrix<Real> block_, sum_;
};

}  // namespace cola::COLA_ISA
