// A working copy of some columns of a weight. The loop changes only such copies, and writes them to the model once
// the whole call has succeeded. The true weights are a scale times the copy, so weight decay changes only that number.
#pragma once

#include "common/rows.h"
#include "common/workspace.h"
#include "online/job.h"

namespace cola::COLA_ISA {

// Where the columns are in the model: `planes` runs of `width` columns in each row, one run per gate or output.
template <class Real>
struct WeightColumns {
  Real *weight, *lead;  // the first of them; there is no lead unless the net is averaged and the weight learns
  Index rows, row_stride;
  Index planes, plane_stride, width;

  Index pitch() const { return round_up(width, kLanes<Real>); }  // from run to run in a copy

  WeightColumns from(Index offset) const {
    WeightColumns moved = *this;
    moved.weight += offset;
    if (lead) moved.lead += offset;
    return moved;
  }
};

// What a copy would go through in one step, done on the model itself: adds z^T d, for `count` rows of each, applies the
// decay, and takes a snapshot unless `share` is 0. The columns must be one run of whole vectors.
template <class Real>
void update_in_place(const WeightColumns<Real> c, Matrix<Real> z, Matrix<Real> d, Index count, Real decay, Real share) {
  for (Index row = 0; row < c.rows; ++row) {
    Real *weight = c.weight + row * c.row_stride;
    Real *changed = c.lead ? c.lead + row * c.row_stride : weight;
    for (Index i = 0; i < c.width; i += kLanes<Real>) {
      Vec<Real> change{};
      for (Index k = 0; k < count; ++k) change += z[k][row] * load(d[k] + i);
      const Vec<Real> old = load(weight + i), moved = load(changed + i) + change;
      const Vec<Real> decayed = moved + decay * (c.lead ? old + moved : moved);
      store(changed + i, decayed - share * decayed);
      if (share) store(weight + i, old + share * decayed);
    }
  }
}

template <class Real>
class WorkingCopy {
  using V = Vec<Real>;

 public:
  Matrix<Real> w;

  WorkingCopy() = default;
  // `average` is needed only with a lead. Both matrices are [rows, planes * pitch].
  WorkingCopy(const WeightColumns<Real> &columns, Matrix<Real> copy, Matrix<Real> average, bool has_average = false)
      : w(copy), columns_(columns), average_(average), has_average_(has_average) {}

  // The model's own memory, for a call too short to be worth a copy. It must be one run of whole vectors.
  Matrix<Real> stored() const { return {columns_.weight, columns_.row_stride}; }
  Matrix<Real> stored_lead() const { return {columns_.lead, columns_.row_stride}; }

  void copy_in() {
    const Real *weight = columns_.weight, *lead = columns_.lead;
    Real *copy = w.data;
    if (!lead)
      return for_each([=](Index at, Index own, auto access)
                          COLA_LAMBDA { store(copy + own, access.get(weight + at)); });
    for_each([=](Index at, Index own, auto access)
                 COLA_LAMBDA { store(copy + own, access.get(weight + at) + access.get(lead + at)); });
  }

  void rescale(Real factor) {
    for (Index row = 0; row < columns_.rows; ++row) scale_padded(w[row], columns_.planes * columns_.pitch(), factor);
  }

  // Moves the average towards the true weights.
  void snapshot(Real scale, Real share) {
    const Real *weight = columns_.weight, *copy = w.data;
    Real *average = average_.data;
    const bool started = std::exchange(has_average_, true);
    for_each([=](Index at, Index own, auto access) COLA_LAMBDA {
      const V old = started ? load(average + own) : access.get(weight + at);
      store(average + own, old + share * (scale * load(copy + own) - old));
    });
  }

  void show(Peak<Real> &peak) const {
    Peak<Real> seen = peak;
    const Index width = columns_.planes * columns_.pitch();
    for (Index row = 0; row < columns_.rows; ++row) {
      for (Index i = 0; i < width; i += kLanes<Real>) seen.see(load(w[row] + i));
    }
    peak = seen;
  }

  // `decay` is the scale less 1, which keeps digits that the scale itself would lose.
  void copy_out(Real decay) const {
    Real *weight = columns_.weight, *lead = columns_.lead;
    const Real *copy = w.data, *average = has_average_ ? average_.data : nullptr;
    for_each([=](Index at, Index own, auto access) COLA_LAMBDA {
      const V learnt = load(copy + own) + decay * load(copy + own);
      if (!lead) return access.put(weight + at, learnt);
      const V averaged = average ? load(average + own) : access.get(weight + at);
      if (average) access.put(weight + at, averaged);
      access.put(lead + at, learnt - averaged);
    });
  }

 private:
  // Calls each(offset in the model, offset in the copy, access) for every vector.
  template <class Each>
  COLA_INLINE void for_each(Each each) const {
    const WeightColumns<Real> c = columns_;
    const Index stride = w.stride;
    for (Index plane = 0; plane < c.planes; ++plane) {
      for (Index row = 0; row < c.rows; ++row) {
        const Index at = row * c.row_stride + plane * c.plane_stride, own = row * stride + plane * c.pitch();
        sweep<Real>(c.width, [&](Index i, auto access) COLA_LAMBDA { each(at + i, own + i, access); });
      }
    }
  }

  WeightColumns<Real> columns_{};
  Matrix<Real> average_;
  bool has_average_ = false;  // until the first snapshot, the average is still the model's weight
};

}  // namespace cola::COLA_ISA
