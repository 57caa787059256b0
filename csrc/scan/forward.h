// The forward scan of one slice.
#pragma once

#include "scan/operand.h"
#include "scan/slice.h"

namespace cola::COLA_ISA::scan {

template <class Real>
class ForwardScan {
 public:
  ForwardScan(Workspace& space, const Slice<Real>& slice, const Operand<Real>& w_xh, const Operand<Real>& w_hh)
      : slice_(slice),
        w_xh_(w_xh),
        w_hh_(w_hh),
        capacity_(std::min(slice.most_rows, std::max(kLeastBlock, slice.most_piece()))),
        x_(space.matrix<Real>(capacity_, slice.gates.width() + kOverhang)) {
    if (!slice.tokens) u_ = space.matrix<Real>(capacity_, slice.D);
    if (slice.sparse_inputs) input_events_ = Events<Real>(space, capacity_, slice.D);
    if (!slice.cell.recurrent) return;
    recurrent_ = space.matrix<Real>(slice.most_piece(), slice.gates.width() + kOverhang);
    if (!slice.cell.sparse) return;
    h_ = space.matrix<Real>(slice.most_piece(), slice.U);
    events_ = Events<Real>(space, slice.most_piece(), slice.U);
  }

  // Whether the parts must meet between two calls of advance.
  bool meets() const { return slice_.shares_rows && slice_.cell.recurrent; }

  void start(Range ks) { cursor_ = Cursor(slice_.steps, slice_.rows, ks, false); }

  // Runs at most one block of rows, and at most one step if the parts meet. Returns whether there is more.
  bool advance() {
    if (cursor_.done()) return false;
    if (taken_ == projected_) project_inputs();
    while (taken_ < projected_) {
      const Piece piece = cursor_.next();
      step(piece);
      if (piece.ends_step && meets()) break;
    }
    return !cursor_.done();
  }

 private:
  static constexpr Index kLeastBlock = 48;
  static constexpr Index kOverhang = kLanes<Real> < 4 ? 2 : 0;  // dot_products writes four columns at a time

  // x = W_xh u, for as many pieces as fit.
  void project_inputs() {
    const Steps& steps = slice_.steps;
    taken_ = projected_ = 0;
    const Piece first = cursor_.peek();
    if (2 * first.rows.size() > capacity_ && slice_.inputs.column == 1 && !slice_.tokens && !slice_.sparse_inputs) {
      projected_ = first.rows.size();  // enough rows for a product, which reads them where they are
      return w_xh_.multiply(slice_.inputs.at(steps, first.k, first.rows.first), x_, projected_, Mode::assign);
    }
    for (Cursor ahead = cursor_; !ahead.done();) {
      const Piece piece = ahead.next();
      if (projected_ + piece.rows.size() > capacity_) break;
      if (slice_.tokens) {
        w_xh_.pick(slice_.token + steps.start(piece.k) + piece.rows.first, x_.from(projected_), piece.rows.size());
      } else {
        slice_.inputs.gather(steps, piece, slice_.D, u_.from(projected_));
      }
      projected_ += piece.rows.size();
    }
    if (slice_.sparse_inputs) {
      w_xh_.multiply_sparse(input_events_, u_, x_, projected_);
    } else if (!slice_.tokens) {
      w_xh_.multiply(u_, x_, projected_, Mode::assign);
    }
  }

  // W_hh h.
  Matrix<Real> feed_back(const Piece& piece) {
    const Matrix<Real> h = slice_.h_before(piece);
    if (!slice_.cell.recurrent || !h.data) return slice_.zeros();
    if (slice_.cell.sparse) {
      copy_rows_in(h, piece.rows.size(), slice_.U, h_);
      w_hh_.multiply_sparse(events_, h_, recurrent_, piece.rows.size());
    } else {
      w_hh_.multiply(h, recurrent_, piece.rows.size(), Mode::assign);
    }
    return recurrent_;
  }

  void step(const Piece& piece) {
    const Step<Real> step = slice_.step(piece);
    slice_.kernels.forward(step, {x_.from(taken_), feed_back(piece), slice_.bias});
    taken_ += step.rows;

    const Range ending = slice_.steps.ending(piece);
    for (int n = 0; ending.size() && n < slice_.cell.planes(); ++n) {
      copy_rows_out(step.after[n].from(ending.first - piece.rows.first), ending.size(), slice_.units,
                    slice_.last[n].from(ending.first, slice_.first_unit()));
    }
  }

  const Slice<Real>& slice_;
  Operand<Real> w_xh_, w_hh_;
  const Index capacity_;
  Matrix<Real> x_, u_, recurrent_, h_;
  Events<Real> input_events_, events_;
  Cursor cursor_;
  Index projected_ = 0, taken_ = 0;  // rows of x_
};

}  // namespace cola::COLA_ISA::scan
