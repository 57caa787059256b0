// What the SLP kernels share: scratch matrices, the number of threads and the matrix that is written.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "common/pages.h"
#include "common/rows.h"
#include "slp/jobs.h"

namespace cola::COLA_ISA::slp {

using namespace cola::slp;
using cola::slp::Fault;
using cola::slp::Layer;

// A matrix whose rows are whole, aligned cache lines. The padding starts as zeros, like the rest.
template <class Element>
class Rows {
 public:
  struct Uninitialised {
    bool long_lived = false;
  };

  Rows(Index rows, Index columns, Uninitialised use) : stride_(round_up(columns, 16)), size_(rows * stride_) {
    const Index bytes = size_ * sizeof(Element);
    const Index unit = bytes >= (use.long_lived ? kHugePage / 4 : 2 * kHugePage) ? kHugePage : 64;
    bytes_.reset(new char[round_up(bytes, unit) + unit]);
    data_ = reinterpret_cast<Element*>(bytes_.get() + -reinterpret_cast<std::uintptr_t>(bytes_.get()) % unit);
    if (unit == kHugePage) ask_for_huge_pages(data_, round_up(bytes, unit));
  }
  Rows(Index rows, Index columns) : Rows(rows, columns, Uninitialised{}) { clear(); }

  void clear() { std::fill_n(data_, size_, Element()); }
  Index stride() const { return stride_; }
  Element* operator[](Index row) const { return data_ + row * stride_; }

 private:
  Index stride_, size_;
  std::unique_ptr<char[]> bytes_;
  Element* data_;
};

// The address may lie outside any array.
template <class Element>
COLA_INLINE void prefetch(const Element* row, Index j) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(row) + j * sizeof(Element)));
}

// A thread pays for itself from about this many matrix entries.
inline int threads_for(const Runtime& runtime, Index entries) {
  return runtime.team_size(entries / 32768, runtime.threads);
}

// Calls work(part, range) for the parts of [0, count).
template <class Work>
void share_out(Index count, int parts, const Runtime& runtime, Work work) {
  Watch watch(runtime);
  Team(parts, runtime, watch).each([&](int part) { work(part, share_of(count, part, parts)); });
}

// Takes the result of a comparison.
template <class Int>
COLA_INLINE bool any_lane(Int chosen) {
  using Real = std::conditional_t<sizeof(chosen[0]) == 4, float, double>;
  return nonzero_lanes(chosen ? splat(Real(1)) : Vec<Real>{});
}

template <class Real>
bool in_range(const Real* values, Index count) {
  Peak<Real> peak;
  peak.see(values, count);
  return peak.within(Real(kLargestValue));
}

// The matrix that an operator writes: U, or with `add`, keep * itself + U.
template <class Real>
struct Target {
  Real* data;
  Index stride;
  bool add = false;
  Real keep = 1;

  Real* operator[](Index i) const { return data + i * stride; }
  bool unchanged_by_zeros() const { return add && keep == 1; }
  template <class Writer>
  COLA_INLINE void write(Real* at, Vec<Real> value, Writer access) const {
    access.put(at, add ? keep * access.get(at) + value : value);
  }
};

}  // namespace cola::COLA_ISA::slp
