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
  static constexpr Index kMostSteps = 64, kTileRows = 12;

 public:
  Peak<Real> peak;  // of the traces that were read

  Traces(Workspace& space, const Slice<Real>& slice, Index most_steps)
      : slice_(slice), S_(slice.cell.traced.size()), width_(slice.gates.width()) {
    const Index steps = std::min(kMostSteps, most_steps);
    z_h_ = space.matrix<Real>(steps, slice.recurrent_rows());
    z_u_ = space.matrix<Real>(steps, slice.D + 1);
    for (int s = 0; s < S_; ++s) {
      F_[s] = space.take<Real>(slice.cell.planes() * slice.pitch);
      by_constants_[s] = space.take<Real>(slice.constant_count() * slice.pitch);
      FX_[s] = space.matrix<Real>(steps, width_);
      FX_recurrent_[s] = slice.cell.separate_sums ? space.matrix<Real>(steps, width_) : FX_[s];
      tile_[s] = space.matrix<Real>(kTileRows, kTileVectors * lanes);
    }
    layout_ = Panels<Real>(space, 0, width_);
  }

  double operations_per_row(Index steps) const { return 2.0 * S_ * slice_.Z() * width_ * (steps + 4); }

  // Moves row b's traces over its `steps` first steps, unless `to` has no data. Given the row's `carry` after a
  // backward scan, adds the credit for everything before those steps to `sums`.
  void run(Index b, Index steps, TraceView<Real> from, const TraceView<Real>& to, const Real* carry,
           const ParameterGradients<Real>& sums) {
    Index k = 0;
    do {
      const Range ks{k, to.data ? std::min(steps, k + kMostSteps) : steps};
      if (to.data) look_back(b, ks);
      const Pass pass{from, to, b, ks.size(), k ? nullptr : carry, sums};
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
    const ParameterGradients<Real>& sums;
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

  template <int S>
  void sweep_all(const Pass& pass) {
    const Index split = slice_.recurrent_rows(), Z = slice_.Z();
    for (Index top = 0; top < Z;) {
      const bool recurrent = top < split;
      const Range tile{top, std::min(top + kTileRows, recurrent ? split : Z)};
      sweep_tile<S>(pass, tile, recurrent ? z_h_.from(0, top) : z_u_.from(0, top - split),
                    recurrent ? FX_recurrent_ : FX_);
      top = tile.end;
    }
    for (Index i = 0; slice_.constant_count() && i < slice_.units; i += lanes) {
      Matrix<Real> added[S];
      for (int s = 0; s < S; ++s) added[s] = {by_constants_[s] + i, slice_.pitch};
      const Matrix<Real> sum = pass.sums.constants.data ? pass.sums.constants.from(0, i) : Matrix<Real>{};
      sweep_column<S>(pass, Z * slice_.cell.gates, 1, slice_.constant_count(), i, added, sum);
    }
  }

  // Some rows of the weight. The new terms are formed a panel at a time, and meet E while they are in the cache.
  template <int S>
  COLA_INLINE void sweep_tile(const Pass& pass, Range tile, Matrix<Real> z, const Matrix<Real>* FX) {
    const Index G = slice_.cell.gates;
    Index gate = 0, i = 0;
    (pass.carry ? pass.sums.weight.rows(tile) : layout_).for_panels([&](Index first, Matrix<Real> sum) COLA_LAMBDA {
      for (int s = 0; pass.to.data && s < S; ++s) {
        product(transposed(z), FX[s].from(0, first), tile_[s], tile.size(), sum.stride, pass.steps, Mode::assign);
      }
      for (Index j = 0; j < sum.stride; j += lanes) {
        Matrix<Real> added[S];
        for (int s = 0; s < S; ++s) added[s] = tile_[s].from(0, j);
        sweep_column<S>(pass, tile.first * G + gate, G, tile.size(), i, added, sum.from(0, j));
        i = (i + lanes < slice_.pitch) * (i + lanes);
        gate += i == 0;
      }
    });
  }

  // The vector of units from i on, in `count` entries that lie `apart`.
  template <int S>
  __attribute__((noinline)) void sweep_column(const Pass& pass, Index entry, Index apart, Index count, Index i,
                                              const Matrix<Real>* given_added, Matrix<Real> sum) {
    const TraceView<Real> from = pass.from, to = pass.to;
    const bool moves = to.data, credits = pass.carry && sum.data;
    V F[S][S] = {}, carry[S] = {};
    Matrix<Real> added[S];
    for (int s = 0; s < S; ++s) {
      const Index column = slice_.cell.traced[s] * slice_.pitch + i;
      for (int after = 0; moves && after < S; ++after) F[after][s] = load(F_[after] + column);
      if (credits) carry[s] = load(pass.carry + column);
      added[s] = given_added[s];
    }
    const Matrix<Real> old{from.at(pass.b) + entry * from.entry + i, apart * from.entry};
    const Matrix<Real> moved{moves ? to.at(pass.b) + entry * to.entry + i : nullptr, apart * to.entry};
    Peak<Real> seen = peak;
    with_access<Real>(std::min<Index>(lanes, slice_.units - i), [&](auto access) COLA_LAMBDA {
      for (Index z = 0; z < count; ++z) {
        V E[S], credit{};
        for (int s = 0; s < S; ++s) {
          __builtin_prefetch(old[z + kTileRows] + s * from.plane, 0, 2);
          E[s] = access.get(old[z] + s * from.plane);
          seen.see(E[s]);
          credit += carry[s] * E[s];
        }
        if (credits) store(sum[z], load(sum[z]) + credit);
        for (int after = 0; moves && after < S; ++after) {
          V next = load(added[after][z]);
          for (int s = 0; s < S; ++s) next += F[after][s] * E[s];
          access.put(moved[z] + after * to.plane, next);
        }
      }
    });
    peak = seen;
  }

  const Slice<Real>& slice_;
  const int S_;
  const Index width_;
  Matrix<Real> z_h_, z_u_;  // by step
  // One of each for each traced plane after the last step: its derivative by the planes before the first step, by the
  // constants, and by each step's sums.
  Real *F_[kMostTraced], *by_constants_[kMostTraced];
  Matrix<Real> FX_[kMostTraced], FX_recurrent_[kMostTraced], tile_[kMostTraced];
  Panels<Real> layout_;  // the panels of a gradient, without rows
};

}  // namespace cola::COLA_ISA::scan
