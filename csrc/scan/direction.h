// One direction of an autograd layer: how it is cut into slices, and how those read torch's tensors.
#pragma once

#include "scan/gradients.h"
#include "scan/job.h"

namespace cola::COLA_ISA::scan {

using cola::scan::Layer;
using cola::scan::Results;
using cola::scan::Weights;

// Of a contiguous array with two axes, or an absent one.
template <class Real>
Matrix<Real> matrix_of(const Array& array) {
  return {array.at<Real>(), array.shape[1]};
}

// Of an array that is either [T, B, n] or packed.
template <class Real>
Sequence<Real> sequence_of(const Array& array) {
  if (!array) return {};
  const auto stride = [&](int axis) { return array.stride[axis] / Index(sizeof(Real)); };
  return {array.at<Real>(), stride(array.rank - 2), stride(array.rank - 1), array.rank == 3 ? stride(0) : -1};
}

// `work` counts vector multiply-adds. A thread must get this many to be worth waking.
inline int team_size(double work, double most, const Runtime& runtime) {
  constexpr double kLeastPerCall = 20000;
  return runtime.team_size(work / kLeastPerCall, most);
}

// With fixed weights the rows are independent, so parts take rows and never wait. They take units instead where there
// are few rows, or where each would spend its time copying all the weights or could not keep them in its cache.
struct Split {
  int parts;
  bool by_units;

  // `passes` is how many products of the weights' size a step needs.
  template <class Real>
  static Split of(const Layer& layer, int passes, bool needs_all_rows, const Runtime& runtime) {
    constexpr double kLeastPerStep = 4000, kCacheBytes = 512 << 10, kCellWork = 24, kCopyWork = 8;
    constexpr Index kLeastRows = 4, kLeastUses = 64;
    const Index vectors = ceil_div(layer.U, kLanes<Real>);
    const double per_row = (passes * layer.Z() + kCellWork) * layer.cell->gates * vectors;
    // With one row, the time goes to reading the weights, as if there were two.
    const double step = std::max(double(layer.N()) / layer.T, 2.0) * per_row;
    const double traces = layer.traces ? kCopyWork * layer.B * layer.cell->traced.size() * per_row / passes : 0;
    const double call = step * layer.T + traces + (passes - 1) * per_row;
    const bool meets = layer.cell->recurrent && layer.T > 1 && !needs_all_rows && !runtime.always_split;
    const int units =
        team_size(call, meets ? std::min<double>(vectors, step / passes / kLeastPerStep) : vectors, runtime);
    const int rows = needs_all_rows ? 0 : team_size(call, layer.B / kLeastRows, runtime);
    const bool heavy = double(layer.Z()) * layer.cell->gates * layer.U * sizeof(Real) > kCacheBytes ||
                       (layer.N() < kLeastUses * rows && !runtime.always_split);
    const bool by_units = units > rows || (units == rows && units > 1 && heavy);
    return {by_units ? units : rows, by_units};
  }
};

template <class Real>
class Direction {
 public:
  static constexpr Index kTileRows = 24;

  const Layer& layer;
  const Results& results;
  const int index;
  const Split split;
  const Steps steps;
  const Weights& weights;
  const Shape<Real> shape;

  Direction(const Layer& layer, const Results& results, int index, Split split)
      : layer(layer),
        results(results),
        index(index),
        split(split),
        steps{layer.T, layer.starts.data(), index == 1},
        weights(layer.weights[index]),
        shape{*layer.cell, find_cell<Real>(*layer.cell), layer.D, layer.U, false, layer.cell->sparse} {
    if (results.saved) tape = matrix_of<Real>(results.saved[index]);
  }

  Matrix<Real> tape;  // [N, planes U]

  // The plane n of a list like Layer.state.
  Matrix<Real> plane(const Array* state, int n) const {
    const int outputs = layer.cell->outputs;
    const Array& array = state[std::max(0, n + 1 - outputs)];
    return array ? matrix_of<Real>(array[index]).from(0, n < outputs ? n * layer.U : 0) : Matrix<Real>{};
  }

  Slice<Real> slice(Workspace& space, int part) const {
    const Range rows = split.by_units ? Range{0, layer.B} : Range{boundary(part), boundary(part + 1)};
    const Range units = split.by_units ? units_of(layer.U, part, split.parts, kLanes<Real>) : Range{0, layer.U};
    Slice<Real> slice(space, shape, steps, rows, units, std::min(layer.N(), rows.size() * layer.T));
    slice.inputs = sequence_of<Real>(layer.inputs);
    slice.h = {results.outputs.at<Real>() + index * layer.H(), layer.directions * layer.H()};
    if (tape.data) slice.tape = tape.from(0, units.first);
    slice.tape_pitch = layer.U;
    for (int n = 0; n < layer.cell->planes(); ++n) {
      slice.first[n] = plane(layer.state, n);
      slice.last[n] = plane(results.state, n);
    }
    return slice;
  }

  // How many rows a slice's products with W_hh have in all.
  Index recurrent_uses(const Slice<Real>& slice, bool at_first_step) const {
    return slice.most_rows - (at_first_step ? 0 : slice.rows.size());
  }

  // The gate from which on b_hh holds constants instead of biases.
  Index biased_gates() const { return layer.cell->gates - (weights.constants ? 0 : layer.cell->constants.size()); }

  void read_constants(const Slice<Real>& slice) const {
    Matrix<Real> given = slice.zeros();
    if (weights.constants) {
      given = matrix_of<Real>(weights.constants).from(0, slice.first_unit());
    } else if (weights.b_hh) {
      given = {weights.b_hh.at<Real>(slice.gates.first(biased_gates())), layer.U};
    }
    copy_rows_in(given, slice.constant_count(), slice.units, slice.constants);
    slice.derive_constants();
  }

  void read_biases(const Slice<Real>& slice) const {
    for (Index gate = 0; gate < layer.cell->gates; ++gate) {
      const auto row = [&](const Array& bias, bool used) {
        return bias && used ? bias.at<Real>(slice.gates.first(gate)) : slice.zeros().data;
      };
      const Real *b_xh = row(weights.b_xh, true), *b_hh = row(weights.b_hh, gate < biased_gates());
      sweep<Real>(slice.units, [&](Index i, auto access) COLA_LAMBDA {
        store(slice.bias + gate * slice.pitch + i, access.get(b_xh + i) + access.get(b_hh + i));
      });
    }
  }

  // The gradients by the weights of the units `gates`, in torch's layout.
  void write_sum(const Panels<Real>& sum, const Columns<Real>& gates, const Weights& to) const {
    const Index split = shape.recurrent_rows(), Z = shape.Z();
    if (split) sum.rows({0, split}).write_flipped(matrix_of<Real>(to.w_hh), gates);
    sum.rows({split, Z - 1}).write_flipped(matrix_of<Real>(to.w_xh), gates);
    for (const Array* bias : {&to.b_xh, &to.b_hh}) {
      if (*bias) sum.rows({Z - 1, Z}).write({bias->at<Real>(), 0}, gates);
    }
  }

  // As write_sum, from the one block that holds all rows. `tile` is [kTileRows, the longer of H and D + 1].
  __attribute__((noinline)) void write_block(const Block<Real>& block, const Slice<Real>& slice, Matrix<Real> tile,
                                             const Weights& to) const {
    const Index H = shape.recurrent_rows(), D = layer.D;
    for (Index gate = 0; gate < slice.gates.runs; ++gate) {
      for (Index i = 0; i < slice.units; i += kTileRows) {
        const Index count = std::min(kTileRows, slice.units - i);
        const Index own = gate * slice.pitch + i, given = slice.gates.first(gate) + i;
        if (H) {
          const Matrix<Real> w_hh = matrix_of<Real>(to.w_hh).from(given), out = H % kLanes<Real> ? tile : w_hh;
          product(transposed(block.d_recurrent.from(0, own)), block.z_h, out, count, H, layer.N(), Mode::assign);
          if (H % kLanes<Real>) copy_rows_out(tile, count, H, w_hh);
        }
        product(transposed(block.d.from(0, own)), block.z_u, tile, count, D + 1, layer.N(), Mode::assign);
        copy_rows_out(tile, count, D, matrix_of<Real>(to.w_xh).from(given));
        for (const Array* bias : {&to.b_xh, &to.b_hh}) {
          for (Index n = 0; *bias && n < count; ++n) *bias->at<Real>(given + n) = tile[n][D];
        }
      }
    }
  }

  // After the biases, whose last entries they may replace.
  void write_constants(Matrix<Real> sum, Range units, const Weights& to) const {
    if (!to.constants && !to.b_hh) return;
    Real* constants = to.constants ? to.constants.at<Real>() : to.b_hh.at<Real>(biased_gates() * layer.U);
    copy_rows_out(sum, layer.cell->constants.size(), units.size(), {constants + units.first, layer.U});
  }

 private:
  // The first row of a part. Packed rows differ in length, so this evens out the steps and not the rows.
  Index boundary(int part) const {
    if (part == 0 || part == split.parts || layer.N() == layer.T * layer.B) return layer.B * part / split.parts;
    const Steps forward{layer.T, layer.starts.data()};
    Index b = 0;
    for (Index length = layer.T, seen = 0; seen * split.parts < layer.N() * part; ++b) {
      while (forward.live(length - 1) <= b) --length;
      seen += length;
    }
    return b;
  }
};

}  // namespace cola::COLA_ISA::scan
