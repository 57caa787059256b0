// The readout and the loss over one window. A part has the columns of its own units of the top layer, and gives a term
// of each output. It then sums the terms of some rows, and compares those with their targets.
#pragma once

#include <optional>

#include "losses/loss.h"
#include "window/parameter.h"
#include "window/window.h"

namespace cola::COLA_ISA::scan {

template <class Real>
struct SharedReadout {
  const LossKernel<Real> loss;
  const Partials<Real> terms;
  const Matrix<Real> e;  // packed: the outputs, and then the gradient by them
};

template <class Real>
class WindowReadout {
 public:
  const Columns<Real> columns;
  const Matrix<Real> g;  // packed and padded: the gradient by this part's outputs of the top layer
  double loss = 0;       // this part's share of the sum of w l

  WindowReadout(Workspace& space, const ModelCall& call, const SharedReadout<Real>& shared, Window<Real>& window,
                int part, Range units)
      : columns{top(call).cell.outputs, top(call).units, units},
        g(space.matrix<Real>(window.most_rows, columns.width())),
        call_(call),
        shared_(shared),
        window_(window),
        part_(part),
        K_(call.design.K),
        kappa_(call.model.settings.readout_decay),
        weight_(space, call, call.design.readout, columns, call.model.settings.readout_lr_ratio),
        flipped_(space, columns.used(), K_),
        r_(space.matrix<Real>(window.most_rows, columns.width())),
        last_r_(space.matrix<Real>(call.batch.B, columns.width())),
        scratch_(space.take<Real>(2 * window.most_rows)) {
    if (part) return;
    const Index H = top(call).outputs();
    bias_.emplace(space, call, call.design.readout, Columns<Real>{1, 0, {H, H + 1}},
                  call.model.settings.readout_lr_ratio);
    bias_row_ = space.take<Real>(round_up(K_, kLanes<Real>));
  }

  void copy_in() {
    for_parameters([](Parameter<Real>& parameter) { parameter.copy_in(); });
    for (Index b = 0; b < call_.batch.B; ++b) {
      for (Index n = 0; n < columns.runs; ++n) {
        window_.feed.read_state(call_.design.L - 1, kStateR, b, columns.first(n), columns.units.size(),
                                last_r_[b] + n * columns.pitch());
      }
    }
    const Range own = share_of(window_.most_rows, part_, shared_.terms.parts());
    clear_rows(shared_.e.from(own.first), own.size(), K_);
  }

  // Whether the outputs are needed in this window.
  bool answers() const { return window_.weight > 0 || call_.results.outputs; }

  void forward(Matrix<Real> h) {
    follow(h);
    if (!answers()) return;
    if (std::exchange(is_stale_, false)) {
      flipped_.read_flipped(weight_.value);
      for (Index k = 0; bias_ && k < K_; ++k) bias_row_[k] = bias_->value.data[k * kLanes<Real>];
    }
    const Range rows = read_rows();
    const Matrix<Real> term = shared_.terms.of(part_, 0).from(rows.first);
    if (bias_) copy_rows_in<Real>({bias_row_, 0}, rows.size(), K_, term);
    flipped_.multiply(r_.from(rows.first), term, rows.size(), bias_ ? Mode::add : Mode::assign);
  }

  // The parts must meet before this and after it.
  void compare() {
    const Range all = read_rows(), share = share_of(all.size(), part_, shared_.terms.parts());
    const Index first = all.first + share.first, count = share.size();
    const Matrix<Real> e = shared_.e.from(first);
    shared_.terms.sum(0, {first, first + count}, {0, K_}, {}, e);
    if (const Array& outputs = call_.results.outputs) {
      for (Index n = 0; n < count; ++n)
        COLA_ISA::copy_out(e[n], K_, outputs.at<Real>() + window_.origin[first + n] * K_);
    }
    if (!(window_.weight > 0)) return;
    Comparison<Real> c;
    c.e = e;
    c.rows = count;
    c.output_size = call_.design.output_size;
    c.scored = window_.scored + first;
    c.w = window_.w + first;
    c.label = window_.label + first;
    c.y = window_.y.from(first);
    c.counted = {0, count};
    c.scratch = scratch_;
    loss += window_.weight * shared_.loss(c).loss;
  }

  // Fills `g` from the window's first read step on, if it is wanted.
  void backward(bool wants_g) const {
    const Range rows = read_rows();
    const Matrix<Real> e = shared_.e.from(rows.first);
    if (weight_.learns()) weight_.gradient.accumulate(transposed(e), r_.from(rows.first), rows.size(), Mode::assign);
    if (bias_ && bias_->learns()) {
      alignas(64) Real one[kLanes<Real>] = {1};
      bias_->gradient.accumulate(transposed(e), {one, 0}, rows.size(), Mode::assign);
    }
    if (!wants_g) return;
    weight_.value.multiply(e, g.from(rows.first), rows.size(), Mode::assign);
    if (kappa_) pass_back_through_r();
  }

  double gradient_power() const { return weight_.gradient_power() + (bias_ ? bias_->gradient_power() : 0); }

  void update(const Optimizer<Real>& optimizer, Real share) {
    for_parameters([&](Parameter<Real>& parameter) { parameter.update(optimizer, share); });
    is_stale_ |= weight_.learns();
  }

  bool is_sound() const { return weight_.is_sound() && (!bias_ || bias_->is_sound()); }

  void copy_out() {
    for_parameters([](Parameter<Real>& parameter) { parameter.copy_out(); });
  }

 private:
  static const LayerSpec& top(const ModelCall& call) { return call.design.layers.back(); }

  template <class Each>
  void for_parameters(Each each) {
    each(weight_);
    if (bias_) each(*bias_);
  }

  Range read_rows() const { return {window_.rows_before(window_.first_read), window_.rows()}; }

  // r = kappa r + (1 - kappa) h. A row that ends leaves it in the results.
  void follow(Matrix<Real> h) const {
    const Steps& steps = window_.steps;
    const Real kappa = kappa_;
    const Index units = columns.units.size();
    for (Index run = 0; run < columns.runs; ++run) {
      const Index given = columns.first(run), own = run * columns.pitch();
      for (Index k = window_.first_read; k < steps.T; ++k) {
        const Index start = steps.start(k);
        for (Index b = 0, live = steps.live(k); b < live; ++b) {
          Real *r = r_[start + b] + own, *last = last_r_[b] + own;
          const Real kept = steps.resets && steps.resets[start + b] ? 0 : kappa;
          for_vectors(h[start + b] + given, units, [&](Index i, Vec<Real> x) COLA_LAMBDA {
            if (kappa) store(last + i, x = kept * load(last + i) + (1 - kappa) * x);
            store(r + i, x);
          });
        }
      }
      for (Index b = window_.ending().first; b < window_.ending().end; ++b) {
        Real* to = call_.results.state.template at<Real>(call_.design.L - 1, kStateR, window_.feed.order[b], given);
        COLA_ISA::copy_out(r_[steps.start(window_.steps_of(b) - 1) + b] + own, units, to);
      }
    }
  }

  void pass_back_through_r() const {
    const Steps& steps = window_.steps;
    const Real kappa = kappa_;
    for (Index k = steps.T - 1; k >= 0; --k) {
      for (Index b = 0; b < steps.live(k); ++b) {
        const bool continues = b < steps.live(k + 1) && !(steps.resets && steps.resets[steps.start(k + 1) + b]);
        Real* row = g[steps.start(k) + b];
        const Real* next = continues ? g[steps.start(k + 1) + b] : nullptr;
        for (Index i = 0; i < columns.width(); i += kLanes<Real>) {
          store(row + i, (1 - kappa) * load(row + i) + (next ? kappa * load(next + i) : Vec<Real>{}));
        }
      }
    }
  }

  const ModelCall& call_;
  const SharedReadout<Real>& shared_;
  Window<Real>& window_;
  const int part_;
  const Index K_;
  const Real kappa_;
  Parameter<Real> weight_;
  std::optional<Parameter<Real>> bias_;  // in the first part
  const Panels<Real> flipped_;
  const Matrix<Real> r_, last_r_;
  Real *scratch_, *bias_row_ = nullptr;
  bool is_stale_ = true;  // flipped_ and bias_row_
};

}  // namespace cola::COLA_ISA::scan
