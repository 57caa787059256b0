// Lists of events, and the sums of rows over them that stand in for matrix products.
#pragma once

#include "slp/basics.h"

namespace cola::COLA_ISA::slp {

struct SetBits {
  std::int32_t position[256][8] = {}, count[256] = {};
  constexpr SetBits() {
    for (int bits = 0; bits < 256; ++bits) {
      for (int bit = 0; bit < 8; ++bit) {
        if (bits >> bit & 1) position[bits][count[bits]++] = bit;
      }
    }
  }
};

// Appends first + i for each lane i that is not zero, without a branch. Writes up to kListSlack entries past the end.
constexpr Index kListSlack = 16;
template <class V>
COLA_INLINE std::int32_t* append_lanes(std::int32_t* end, V x, Index first) {
  const unsigned bits = nonzero_lanes(x);
#if defined(__AVX512F__)
  const auto lanes = (__m512i)(lane_index<float>() + std::int32_t(first));
  _mm512_storeu_si512(end, _mm512_mask_compress_epi32(lanes, bits, lanes));
  return end + __builtin_popcount(bits);
#else
  static constexpr SetBits kSetBits;
  store(end, load(kSetBits.position[bits]) + std::int32_t(first));
  return end + kSetBits.count[bits];
#endif
}

template <class Real>
struct Term {
  const Real* row;
  Real weight;
};

template <int kWidth, int kChains = 1, class Real, class Terms, class Reader>
COLA_INLINE void sum_strip(Real* out, const Real* start, Index j, Index count, Terms term, Reader access) {
  constexpr int kStep = kLanes<Real>;
  Vec<Real> sums[kChains][kWidth] = {};
  if (start) unroll<kWidth>([&](auto v) COLA_LAMBDA { sums[0][v()] = access.get(start + j + v() * kStep); });
  const auto add = [&](auto chain, Index k) COLA_LAMBDA {
    const Term<Real> next = term(k);
    const Real* row = next.row + j;
    unroll<kWidth>([&](auto v) COLA_LAMBDA { sums[chain()][v()] += next.weight * access.get(row + v() * kStep); });
  };
  Index k = 0;
  for (; k + kChains <= count; k += kChains) unroll<kChains>([&](auto c) COLA_LAMBDA { add(c, k + c()); });
  if constexpr (kChains > 1) {
    for (; k < count; ++k) add(std::integral_constant<int, 0>(), k);
  }
  unroll<kWidth>([&](auto v) COLA_LAMBDA {
    unroll<kChains - 1>([&](auto c) COLA_LAMBDA { sums[0][v()] += sums[c() + 1][v()]; });
    access.put(out + j + v() * kStep, sums[0][v()]);
  });
}

// out = start + the sum of term(k).weight * term(k).row for k < count, over n columns. `start` may be null, never
// `out`. Each column adds its terms in order, wherever the row is cut.
template <int kWidth = kRegisters / 2, class Real, class Terms>
void sum_rows(Real* out, const Real* start, Index n, Index count, Terms term, Index j = 0) {
  constexpr Index kStrip = kWidth * kLanes<Real>;
  // The last strip overlaps the one before it, unless a quarter as wide a strip covers the rest.
  for (; n >= kStrip && n - j > kStrip / 4 * (kWidth > 1); j += kStrip) {
    sum_strip<kWidth>(out, start, std::min(j, n - kStrip), count, term, Access<Real, true>{});
  }
  if (j >= n) return;
  if constexpr (kWidth > 1) {
    sum_rows<std::max(kWidth / 4, 1)>(out, start, n, count, term, j);
  } else {
    sum_strip<1>(out, start, 0, count, term, Access<Real, false>{n});
  }
}

// The same for rows of one vector, where a single chain of adds would wait on itself.
template <class Real, class Terms>
void sum_vectors(Real* out, const Real* start, Index count, Terms term) {
  sum_strip<1, 4>(out, start, 0, count, term, Access<Real, true>{});
}

// A sum of outer products with sparse left factors, formed one row at a time.
template <class Real>
class OuterSum {
 public:
  OuterSum(Index rows, Index capacity) : ends_(rows + 1), terms_(1, capacity, {}) {}

  // list(emit) calls emit(i, term) for each term of row i, the same way twice.
  template <class List>
  void collect(List list) {
    std::fill(ends_.begin(), ends_.end(), 0);
    Index* next = ends_.data() + 1;
    list([&](Index i, Term<Real>) COLA_LAMBDA { ++next[i]; });
    Index total = 0;
    for (Index& end : ends_) total += std::exchange(end, total);
    Term<Real>* terms = terms_[0];
    list([&](Index i, Term<Real> term) COLA_LAMBDA { terms[next[i]++] = term; });
  }

  bool empty(Index i) const { return ends_[i] == ends_[i + 1]; }

  Real* row(Index i, Range columns, Real* out) const {
    const Term<Real>* terms = terms_[0] + ends_[i];
    sum_rows(out + columns.first, (const Real*)nullptr, columns.size(), ends_[i + 1] - ends_[i],
             [=](Index k) COLA_LAMBDA {
               return Term<Real>{terms[k].row + columns.first, terms[k].weight};
             });
    return out;
  }

 private:
  std::vector<Index> ends_;
  Rows<Term<Real>> terms_;
};

}  // namespace cola::COLA_ISA::slp
