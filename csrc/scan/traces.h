// E-prop's traces of one slice: E, the derivative of each unit's traced planes by its own parameters. Over a stretch
// of steps, E <- F E + sum_t (F_t X_t) z_t^T, so that E is touched once for all of them. Compare reference/window.py.
//
// The cell's backward step gives F and F_t X_t, when it runs on a gradient of 1 by one traced plane and on no other.
#pragma once

#include "scan/gradients.h"

namespace cola::COLA_ISA::scan {

// Where traces lie. Strides are in elements; entry z G + g belongs to gate g's weight from z, and the constants follow.
template <class Real>
struct TraceView {
  Real* data = nullptr;  // the slice's first unit
  Index row = 0, plane = 0, entry = 0;
  const Index* order = nullptr;  // the row here of each of the slice's, unless they are the same

  Real* at(Index b) const { return data + (order ? order[b] : b) * row; }
};

template <class Real>
class Traces {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>, kMostTraced = 2;
  static constexpr Index kMostSteps = 64, kTileRows = 6;

 public:
  Peak<Real> peak;  // of the traces that were read

  // `sums` is where credit goes.
  Traces(Workspace& space, const Slice<Real>& slice, Index most_steps, const ParameterGradients<Real>& sums)
      : slice_(slice), S_(slice.cell.traced.size()), width_(slice.kernels.traced_gates * slice.pitch) {
    const Index steps = std::min(kMostSteps, most_steps);
    z_h_ = space.matrix<Real>(steps, slice.recurrent_rows());
    z_u_ = space.matrix<Real>(steps, slice.D + 1);
    for (int s = 0; s < S_; ++s) {
      F_[s] = space.take<Real>(slice.cell.planes() * slice.pitch);
      by_constants_[s] = space.take<Real>(slice.constant_count() * slice.pitch);
      FX_[s] = space.matrix<Real>(steps, slice.gates.width());
      FX_recurrent_[s] = slice.cell.separate_sums ? space.matrix<Real>(steps, slice.gates.width()) : FX_[s];
      tile_[s] = space.matrix<Real>(kTileRows, width_);
    }
    sums_ = space.take<Matrix<Real>>((slice.gates.width() + slice.pitch) / lanes);
    std::fill_n(sums_, (slice.gates.width() + slice.pitch) / lanes, Matrix<Real>{});
    sums.weight.for_vectors(slice.gates, [&](Index column, Range, Matrix<Real> own) { sums_[column / lanes] = own; });
    for (Index i = 0; sums.constants.data && i < slice.pitch; i += lanes) {
      sums_[(slice.gates.width() + i) / lanes] = sums.constants.from(0, i);
    }
  }

  double operations_per_row(Index steps) const { return 2.0 * S_ * slice_.Z() * width_ * (steps + 4); }

  // Moves row b's traces over its `steps` first steps, unless `to` has no data. Given the row's `carry` after a
  // backward scan, adds the credit for everything before those steps.
  void run(Index b, Index steps, TraceView<Real> from, const TraceView<Real>& to, const Real* carry) {
    Index k = 0;
    do {
      const Range ks{k, to.data ? std::min(steps, k + kMostSteps) : steps};
      if (to.data) look_back(b, ks);
      const Pass pass{from, to, b, ks.size(), k ? nullptr : carry};
      S_ == 1 ? sweep_all<1>(pass) : sweep_all<2>(pass);
      from = to;
      k = ks.end;
    } while (k < steps);
  }

 private:
  struct Pass {
    TraceView<Real> from, to;
    Index b, steps;
    const Real* carry;
  };

  // Finds z, F X and F for one row.
  void look_back(Index b, Range ks) {
    const Index pitch = slice_.pitch, planes = slice_.cell.planes();
    for (int s = 0; s < S_; ++s) {
      fill_padded(F_[s], planes * pitch, Real(0));
      fill_padded(F_[s] + slice_.cell.traced[s] * pitch, pitch, Real(1));
      fill_padded(by_constants_[s], slice_.constant_count() * pitch, Real(0));
    }
    Flow<Real> flow;
    for (Matrix<Real>& g : flow.g) g = slice_.zeros();
    for (Index k = ks.end - 1; k >= ks.first; --k) {
      const Piece piece = slice_.steps.piece(k, {b, b + 1});
      const Step<Real> step = slice_.step(piece);
      const Index t = k - ks.first;
      slice_.gather_z(piece, z_h_.from(t), z_u_.from(t));
      if (slice_.tokens) {
        fill_padded(z_u_[t], slice_.D, Real(0));
        z_u_[t][slice_.token[slice_.steps.start(k) + b]] = z_u_[t][slice_.D] = 1;
      }
      for (int s = 0; s < S_; ++s) {
        flow.carry = {F_[s], 0};
        flow.d = FX_[s].from(t);
        flow.d_recurrent = FX_recurrent_[s].from(t);
        flow.constants = {by_constants_[s], 0};
        slice_.kernels.backward(step, flow);
        if (piece.source == Source::reset) fill_padded(F_[s], planes * pitch, Real(0));
      }
    }
  }

  // The new terms are formed for a few rows of the weight at a time, and meet E while they are in the cache.
  template <int S>
  __attribute__((noinline)) void sweep_all(const Pass& pass) {
    const Index split = slice_.recurrent_rows(), Z = slice_.Z(), G = slice_.cell.gates, pitch = slice_.pitch;
    const bool moves = pass.to.data;
    for (Index top = 0, end; top < Z; top = end) {
      const bool recurrent = top < split;
      end = std::min(top + kTileRows, recurrent ? split : Z);
      const Left<Real> z = transposed(recurrent ? z_h_.from(0, top) : z_u_.from(0, top - split));
      for (int s = 0; moves && s < S; ++s) {
        product(z, (recurrent ? FX_recurrent_ : FX_)[s], tile_[s], end - top, width_, pass.steps, Mode::assign);
      }
      for (Index gate = 0; gate < slice_.kernels.traced_gates; ++gate) {
        Matrix<Real> added[S];
        for (int s = 0; s < S; ++s) added[s] = tile_[s].from(0, gate * pitch);
        sweep_entries<S>(pass, {top, end}, gate, G, added, sums_ + gate * pitch / lanes);
      }
    }
    Matrix<Real> added[S];
    for (int s = 0; s < S; ++s) added[s] = {by_constants_[s], pitch};
    sweep_entries<S>(pass, {0, slice_.constant_count()}, Z * G, 1, added, sums_ + G * pitch / lanes);

    for (Index gate = slice_.kernels.traced_gates; moves && pass.to.data != pass.from.data && gate < G; ++gate) {
      for (int s = 0; s < S; ++s) {
        Real* first = pass.to.at(pass.b) + s * pass.to.plane + gate * pass.to.entry;
        copy_rows_out<Real>(slice_.zeros(), Z, slice_.units, {first, G * pass.to.entry});
      }
    }
  }

  // Entry first + z * apart, for each z of `rows`. `sums` has the gradient's matrix for each vector of units.
  template <int S>
  __attribute__((noinline)) void sweep_entries(const Pass& pass, Range rows, Index first, Index apart,
                                               const Matrix<Real>* added, const Matrix<Real>* sums) {
    const TraceView<Real> from = pass.from, to = pass.to;
    const bool moves = to.data, credits = pass.carry && sums[0].data;
    const Real *F[S][S], *carry[S], *old_row = from.at(pass.b);
    for (int s = 0; s < S; ++s) {
      const Index column = slice_.cell.traced[s] * slice_.pitch;
      for (int after = 0; after < S; ++after) F[after][s] = F_[after] + column;
      carry[s] = credits ? pass.carry + column : nullptr;
    }
    const Index ahead = kTileRows * apart * from.entry;
    Peak<Real> seen = peak;
    for (Index z = rows.first; z < rows.end; ++z) {
      const Real *old = old_row + (first + z * apart) * from.entry, *terms[S];
      Real* moved = moves ? to.at(pass.b) + (first + z * apart) * to.entry : nullptr;
      for (int s = 0; s < S; ++s) terms[s] = added[s][z - rows.first];
      const Matrix<Real>* sum = sums;
      sweep<Real>(slice_.units, [&](Index i, auto access) COLA_LAMBDA {
        V E[S];
        for (int s = 0; s < S; ++s) {
          __builtin_prefetch(old + s * from.plane + i + ahead, 0, 2);
          E[s] = access.get(old + s * from.plane + i);
          seen.see(E[s]);
        }
        if (credits) {
          Real* at = (*sum++)[z];
          V total = load(at);
          for (int s = 0; s < S; ++s) total += load(carry[s] + i) * E[s];
          store(at, total);
        }
        for (int after = 0; moves && after < S; ++after) {
          V next = load(terms[after] + i);
          for (int s = 0; s < S; ++s) next += load(F[after][s] + i) * E[s];
          access.put(moved + after * to.plane + i, next);
        }
      });
    }
    peak = seen;
  }

  const Slice<Real>& slice_;
  const int S_;
  const Index width_;       // of the gates that reach a traced plane; the others' traces are 0
  Matrix<Real> z_h_, z_u_;  // by step
  // One of each for each traced plane after the last step: its derivative by the planes before the first step, by the
  // constants, and by each step's sums.
  Real *F_[kMostTraced], *by_constants_[kMostTraced];
  Matrix<Real> FX_[kMostTraced], FX_recurrent_[kMostTraced], tile_[kMostTraced];
  Matrix<Real>* sums_;  // for each vector of the gates' columns, and then of the constants'
};

}  // namespace cola::COLA_ISA::scan
