// Loops over one row. A padded row has room up to a whole number of vectors; a caller's row has not.
#pragma once

#include "common/simd.h"

namespace cola::COLA_ISA {

template <class Real>
COLA_INLINE void fill_padded(Real* row, Index count, Real value) {
  for (Index i = 0; i < count; i += kLanes<Real>) {
    store(row + i, splat(value));
    asm("");  // or the compiler calls memset, which is slower on rows this short
  }
}

template <class Real>
COLA_INLINE void scale_padded(Real* row, Index count, Real factor) {
  for (Index i = 0; i < count; i += kLanes<Real>) store(row + i, load(row + i) * factor);
}

// How a loop body reads and writes one vector of a caller's row. The last one may be short: it is read with zeros after
// its `count` elements.
template <class Real, bool Whole>
struct Access {
  Index count = kLanes<Real>;

  COLA_INLINE Vec<Real> get(const Real* from) const { return Whole ? load(from) : load_first(from, count); }
  COLA_INLINE void put(Real* to, Vec<Real> value) const { Whole ? store(to, value) : store_first(to, value, count); }
};

// The loop over callers' rows: calls body(i, access) for i = 0, kLanes, ... below `count`.
template <class Real, class Body>
COLA_INLINE void sweep(Index count, Body body) {
  Index i = 0;
  for (; i + kLanes<Real> <= count; i += kLanes<Real>) {
    body(i, Access<Real, true>{});
    asm("");  // or the compiler calls memcpy
  }
  if (i < count) body(i, Access<Real, false>{count - i});
}

// Calls each(i, vector) over a caller's row.
template <class Real, class Each>
COLA_INLINE void for_vectors(const Real* row, Index count, Each each) {
  sweep<Real>(count, [&](Index i, auto access) COLA_LAMBDA { each(i, access.get(row + i)); });
}

// From a caller's row to a padded one, whose padding becomes 0.
template <class Real>
COLA_INLINE void copy_in(const Real* from, Index count, Real* to) {
  for_vectors(from, count, [&](Index i, Vec<Real> x) COLA_LAMBDA { store(to + i, x); });
}

// Fills a caller's row with the vectors value(i).
template <class Real, class Value>
COLA_INLINE void write_out(Real* to, Index count, Value value) {
  sweep<Real>(count, [&](Index i, auto access) COLA_LAMBDA { access.put(to + i, value(i)); });
}

template <class Real>
COLA_INLINE void copy_out(const Real* from, Index count, Real* to) {
  write_out(to, count, [&](Index i) COLA_LAMBDA { return load(from + i); });
}

// to = (1 + decay) from, between callers' rows that may be the same. `decay` keeps digits that 1 + decay would lose.
template <class Real>
COLA_INLINE void copy_out_decayed(const Real* from, Index count, Real decay, Real* to) {
  sweep<Real>(count, [&](Index i, auto access) COLA_LAMBDA {
    const Vec<Real> x = access.get(from + i);
    access.put(to + i, x + decay * x);
  });
}

// The largest magnitude seen. It compares bits as integers, where NaN is the largest of all.
template <class Real>
class Peak {
 public:
  COLA_INLINE void see(Vec<Real> x) { bits_ = vmax(bits_, (Vec<Bits<Real>>)vabs(x)); }

  void see(const Real* row, Index count) {
    for_vectors(row, count, [&](Index, Vec<Real> x) COLA_LAMBDA { see(x); });
  }

  bool within(Real limit) const { return max_lanes(bits_) <= ((Vec<Bits<Real>>)splat(limit))[0]; }

 private:
  Vec<Bits<Real>> bits_{};
};

// As copy_in, from the last axis of an array of any type and stride. Calls each(vector) on what it read.
template <class Real, class Each>
COLA_INLINE void read_in(const Array& array, const char* from, Index count, Real* to, Each each) {
  const Index stride = array.stride[array.rank - 1];
  const Real* source = reinterpret_cast<const Real*>(from);
  if (array.type != (sizeof(Real) == 4 ? Type::f32 : Type::f64) || stride != sizeof(Real)) {
    read_row(from, array.type, stride, count, to);
    source = to;
  }
  for_vectors(source, count, [&](Index i, Vec<Real> x) COLA_LAMBDA {
    store(to + i, x);
    each(x);
  });
}

}  // namespace cola::COLA_ISA
