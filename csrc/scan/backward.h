// Backpropagation through the steps of one slice.
#pragma once

#include "scan/gradients.h"

namespace cola::COLA_ISA::scan {

// The gradient by a slice's outputs.
template <class Real>
struct Incoming {
  Sequence<Real> g;  // from the slice's first unit
  Index plane;       // columns from one output to the next
};

// What the exact scan and COLA's have in common.
template <class Real>
class BackwardBase {
 public:
  Gradients<Real> gradients;
  // The gradient by the planes, from the slice's first row. The owner fills in that of the last state, and the scan
  // leaves that of the first, through the units alone.
  const Matrix<Real> carry;

  // The gradient by the first state's plane n. Its paths through W_hh need `to_first_state`, and the parts to have met.
  void write_state_gradient(int n, Matrix<Real> to) const {
    const Steps& steps = slice_.steps;
    const Index offset = slice_.rows.first;
    to = to.from(offset, slice_.first_unit());
    if (n || !slice_.cell.recurrent) {
      return copy_rows_out(carry.from(0, n * slice_.pitch), slice_.rows.size(), slice_.units, to);
    }
    for (Index k = 0; k < steps.T && steps.live(k - 1) < slice_.rows.end; ++k) {
      const Range own{steps.held(k - 1, slice_.rows).end - offset, steps.held(k, slice_.rows).end - offset};
      if (own.size() > 0) fed_back_.sum(k, own, slice_.gates.units, carry.from(own.first), to.from(own.first));
    }
  }

 protected:
  // `fed_back` is [rows, H]. Parts that have their rows alone need it only with `to_first_state`.
  BackwardBase(Workspace& space, const Slice<Real>& slice, const Gradients<Real>& gradients,
               const Incoming<Real>& incoming, const Operand<Real>& w_hh, const Partials<Real>& fed_back,
               bool to_first_state)
      : gradients(gradients),
        carry(space.matrix<Real>(slice.rows.size(), slice.cell.planes() * slice.pitch)),
        slice_(slice),
        incoming_(incoming),
        w_hh_(w_hh),
        fed_back_(fed_back),
        to_first_state_(to_first_state),
        gathered_(space.matrix<Real>(slice.most_piece(), slice.cell.outputs * slice.pitch)) {}

  COLA_INLINE Matrix<Real> gradient_of(const Piece& piece, int output) const {
    const Sequence<Real> g = incoming_.g.from_column(output * incoming_.plane);
    if (!g.data) return slice_.zeros();
    if (g.column == 1) return g.at(slice_.steps, piece.k, piece.rows.first);
    g.gather(slice_.steps, piece, slice_.units, gathered_.from(0, output * slice_.pitch));
    return gathered_.from(0, output * slice_.pitch);
  }

  // This part's term of W_hh^T d.
  Matrix<Real> own_term(const Piece& piece) const {
    return fed_back_.of(gradients.peer, piece.k).from(piece.rows.first - slice_.rows.first);
  }

  const Slice<Real>& slice_;
  const Incoming<Real> incoming_;
  Operand<Real> w_hh_;
  const Partials<Real> fed_back_;
  const bool to_first_state_;
  const Matrix<Real> gathered_;
  Cursor cursor_;
};

template <class Real>
class BackwardScan : public BackwardBase<Real> {
  using Base = BackwardBase<Real>;
  using Base::cursor_;
  using Base::slice_;

 public:
  using Base::carry;
  using Base::gradients;

  BackwardScan(Workspace& space, const Slice<Real>& slice, const Gradients<Real>& gradients,
               const Incoming<Real>& incoming, const Operand<Real>& w_hh, const Partials<Real>& fed_back,
               bool to_first_state)
      : Base(space, slice, gradients, incoming, w_hh, fed_back, to_first_state) {}

  // Whether the parts must meet between two calls of advance.
  bool meets() const { return exchanges() || gradients.meets(); }

  void start(Range ks) {
    cursor_ = Cursor(slice_.steps, slice_.rows, ks, true);
    gradients.start();
  }

  // Runs at most one block of rows, and at most one step if the parts exchange sums. Returns whether there is more.
  bool advance() {
    if (gradients.pending()) {
      gradients.collect();
      if (cursor_.done()) return false;
    }
    while (!cursor_.done() && gradients.fits(cursor_.peek())) {
      const Piece piece = cursor_.next();
      step(piece);
      if (piece.ends_step && exchanges() && !cursor_.done()) return true;
    }
    gradients.flush();
    return !cursor_.done() || gradients.pending();
  }

 private:
  bool exchanges() const { return slice_.shares_rows && slice_.cell.recurrent; }

  void step(const Piece& piece) {
    const Index count = piece.rows.size();
    Flow<Real> flow;
    flow.carry = carry.from(piece.rows.first - slice_.rows.first);
    for (int n = 0; n < slice_.cell.outputs; ++n) flow.g[n] = this->gradient_of(piece, n);
    gradients.enter(piece, flow);
    if (exchanges()) {
      const Range continued = slice_.steps.held(piece.k + 1, piece.rows);
      this->fed_back_.sum(piece.k + 1, continued, slice_.gates.units, flow.carry, flow.carry);
    }
    slice_.kernels.backward(slice_.step(piece), flow);

    if (piece.source == Source::reset) {
      clear_rows(flow.carry, count, slice_.cell.planes() * slice_.pitch);
      if (exchanges()) clear_rows(this->own_term(piece), count, slice_.U);
    } else if (slice_.cell.recurrent && (piece.source == Source::previous_step || this->to_first_state_)) {
      const bool alone = !exchanges() && piece.source == Source::previous_step;
      this->w_hh_.multiply(flow.d_recurrent, alone ? flow.carry : this->own_term(piece), count,
                           alone ? Mode::add : Mode::assign);
    }
  }
};

}  // namespace cola::COLA_ISA::scan
