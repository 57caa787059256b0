// One part's share of a layer over some steps: a range of rows and a range of units. The autograd layers and the
// windows of an online net both describe their work like this, and run the same scans on it.
//
// Parts that share the rows have different units. They exchange h going forward, and partial sums going back. A part
// touches only its own units' weights, gradients and traces.
#pragma once

#include "scan/cell_kernels.h"
#include "scan/panels.h"
#include "scan/steps.h"

namespace cola::COLA_ISA::scan {

using cola::scan::Cursor;
using cola::scan::kMostRows;
using cola::scan::Piece;
using cola::scan::Source;
using cola::scan::Steps;

// A sequence of rows with any strides, which are in elements. Without data it stands for zeros.
template <class Real>
struct Sequence {
  Real* data = nullptr;
  Index row = 0, column = 1;
  Index time = -1;  // -1 if it is packed

  static Sequence packed(Matrix<Real> rows) { return {rows.data, rows.stride}; }

  Sequence from_column(Index first) const { return {data ? data + first * column : nullptr, row, column, time}; }

  Matrix<Real> at(const Steps& steps, Index k, Index b) const {
    return {data + (time < 0 ? steps.start(k) * row : steps.time(k) * time) + b * row, row};
  }

  // Copies a piece's first `count` columns to padded rows.
  __attribute__((noinline)) void gather(const Steps& steps, const Piece& piece, Index count, Matrix<Real> to) const {
    const Matrix<Real> from = at(steps, piece.k, piece.rows.first);
    for (Index b = 0; b < piece.rows.size(); ++b) {
      if (column == 1) {
        copy_in(from[b], count, to[b]);
      } else if (column == 0) {  // as the gradient of a sum has
        fill_padded(to[b], count, *from[b]);
        copy_in(to[b], count, to[b]);
      } else {
        for (Index i = 0; i < count; ++i) to[b][i] = from[b][i * column];
        copy_in(to[b], count, to[b]);
      }
    }
  }
};

template <class Real>
__attribute__((noinline)) void copy_rows_in(Matrix<Real> from, Index rows, Index count, Matrix<Real> to) {
  for (Index b = 0; b < rows; ++b) copy_in(from[b], count, to[b]);
}

template <class Real>
__attribute__((noinline)) void copy_rows_out(Matrix<Real> from, Index rows, Index count, Matrix<Real> to) {
  for (Index b = 0; b < rows; ++b) {
    sweep<Real>(count, [&](Index i, auto access) COLA_LAMBDA { access.put(to[b] + i, access.get(from[b] + i)); });
  }
}

template <class Real>
__attribute__((noinline)) void clear_rows(Matrix<Real> padded, Index rows, Index count) {
  for (Index b = 0; b < rows; ++b) fill_padded(padded[b], count, Real(0));
}

// What all parts of a layer have in common.
template <class Real>
struct Shape {
  const CellSpec& cell;
  CellKernels<Real> kernels;
  Index D, U;
  bool tokens, sparse_inputs;

  Index H() const { return cell.outputs * U; }
  Index recurrent_rows() const { return cell.recurrent ? U : 0; }
  Index Z() const { return recurrent_rows() + D + 1; }
  int tape_planes() const { return cell.state + kernels.saved; }
};

template <class Real>
struct Slice : Shape<Real> {
  const Steps& steps;
  const Range rows;
  const Columns<Real> gates;
  const Index units, pitch, most_rows;  // the last counts rows over all steps
  const bool shares_rows;               // with other parts

  // The owner fills these.
  Sequence<Real> inputs;
  const Index* token = nullptr;  // packed
  Matrix<Real> h;                // packed, with all units
  // Packed, from this part's first unit: the private planes, then what the cell saves. Only a backward pass or traces
  // need it.
  Matrix<Real> tape;
  Index tape_pitch = 0;
  Matrix<Real> first[kMostPlanes], last[kMostPlanes];  // the state, [B, U]; the first has no data for zeros
  Matrix<Real> constants;                              // padded, from this part's first unit
  Real* bias;                                          // padded

  Slice(Workspace& space, const Shape<Real>& shape, const Steps& steps, Range rows, Range units, Index most_rows)
      : Shape<Real>(shape),
        steps(steps),
        rows(rows),
        gates{shape.cell.gates, shape.U, units},
        units(units.size()),
        pitch(gates.pitch()),
        most_rows(most_rows),
        shares_rows(units.size() < shape.U),
        constants{space.take<Real>(kMostConstants * pitch), pitch},
        bias(space.take<Real>(gates.width())),
        zeros_(space.take<Real>(std::max(gates.width(), round_up(shape.U, kLanes<Real>)))),
        unwanted_(space.take<Real>(pitch)) {
    fill_padded(zeros_, std::max(gates.width(), shape.U), Real(0));
  }

  Matrix<Real> zeros() const { return {zeros_, 0}; }
  Index first_unit() const { return gates.units.first; }
  Index constant_count() const { return this->cell.constants.size(); }
  Index most_piece() const { return std::min(kMostRows, rows.size()); }

  // Call this once the constants are in place.
  void derive_constants() const {
    const Index count = constant_count(), derived = this->kernels.derived;
    clear_rows(constants.from(count), derived, pitch);
    for (Index i = 0; derived && i < units; ++i) {
      double p[kMostConstants];
      for (Index c = 0; c < count; ++c) p[c] = constants[c][i];
      this->kernels.derive(p);
      for (Index c = count; c < count + derived; ++c) constants[c][i] = p[c];
    }
  }

  // All units' outputs before a piece. It has no data where they are 0.
  Matrix<Real> h_before(const Piece& piece) const {
    if (piece.source == Source::previous_step) return h.from(steps.start(piece.k - 1) + piece.rows.first);
    return piece.source == Source::first_state && first[0].data ? first[0].from(piece.rows.first) : Matrix<Real>{};
  }

  COLA_INLINE Step<Real> step(const Piece& piece) const {
    const Index b = piece.rows.first;
    Step<Real> step;
    step.rows = piece.rows.size();
    step.units = units;
    step.pitch = pitch;
    for (int n = 0; n < this->cell.planes(); ++n) {
      step.after[n] = plane(n, piece.k, b);
      if (piece.source == Source::previous_step) {
        step.before[n] = plane(n, piece.k - 1, b);
      } else {
        const bool given = piece.source == Source::first_state && first[n].data;
        step.before[n] = given ? first[n].from(b, first_unit()) : zeros();
      }
    }
    step.saved =
        tape.data ? tape.from(steps.start(piece.k) + b, this->cell.state * tape_pitch) : Matrix<Real>{unwanted_};
    step.saved_pitch = tape.data ? tape_pitch : 0;
    step.constants = constants.data;
    step.options = this->kernels.options;
    return step;
  }

  // Copies a piece's [h_prev] and [u 1] to padded rows. Tokens leave the second alone.
  __attribute__((noinline)) void gather_z(const Piece& piece, Matrix<Real> z_h, Matrix<Real> z_u) const {
    const Index count = piece.rows.size();
    if (this->cell.recurrent) {
      const Matrix<Real> given = h_before(piece);
      copy_rows_in(given.data ? given : zeros(), count, this->U, z_h);
    }
    if (this->tokens) return;
    if (this->D % kLanes<Real> == 0) clear_rows(z_u.from(0, this->D), count, 1);
    inputs.gather(steps, piece, this->D, z_u);
    for (Index b = 0; b < count; ++b) z_u[b][this->D] = 1;
  }

 private:
  // Without a tape, the private planes move in place in the last state.
  COLA_INLINE Matrix<Real> plane(int n, Index k, Index b) const {
    const int outputs = this->cell.outputs;
    if (n < outputs) return h.from(steps.start(k) + b, n * this->U + first_unit());
    return tape.data ? tape.from(steps.start(k) + b, (n - outputs) * tape_pitch) : last[n].from(b, first_unit());
  }

  Real *zeros_, *unwanted_;
};

// Where the parts that share rows leave their terms of a sum. Rounds alternate between two sets of buffers, so that a
// part can fill the next while others still read the last.
template <class Real>
class Partials {
 public:
  Partials() = default;
  Partials(Workspace& space, int parts, Index rows, Index columns, int sets = 2)
      : all_(space.matrix<Real>(sets * parts * rows, columns)), rows_(rows), parts_(parts) {}

  int parts() const { return parts_; }
  Matrix<Real> of(int part, Index round) const { return all_.from((round % 2 * parts_ + part) * rows_); }

  // to = (start +) the sum over the parts, for some rows and columns. `start` and `to` begin at the first of them.
  __attribute__((noinline)) void sum(Index round, Range rows, Range columns, Matrix<Real> start,
                                     Matrix<Real> to) const {
    const Matrix<Real> terms = of(0, round).from(rows.first, columns.first);
    const Index apart = rows_ * all_.stride, parts = parts_;
    for (Index b = 0; b < rows.size(); ++b) {
      sweep<Real>(columns.size(), [&](Index i, auto access) COLA_LAMBDA {
        Vec<Real> total = start.data ? access.get(start[b] + i) : Vec<Real>{};
#pragma GCC unroll 1
        for (Index part = 0; part < parts; ++part) total += load(terms[b] + part * apart + i);
        access.put(to[b] + i, total);
      });
    }
  }

 private:
  Matrix<Real> all_;
  Index rows_ = 0;
  int parts_ = 0;
};

}  // namespace cola::COLA_ISA::scan
