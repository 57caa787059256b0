// Sliding sums along a row and down the columns, at a cost that does not depend on the radius.
//
// A line is cut into blocks as long as the window; a window is then the end of one block plus the start of the next
// (van Herk's method). Nothing is ever subtracted, so no rounding residue leaves a window, and fp32 is accurate
// enough. Blocks are fixed to the matrix, so a sum does not depend on where a thread starts.
#pragma once

#include <array>

#include "slp/basics.h"

namespace cola::COLA_ISA::slp {

template <int kDistance, int kCount>
struct Delayed {
  static constexpr int at(int lane) { return kCount - kDistance + lane; }
};

// Rows that the caller will soon need. They are fetched while the row window keeps the arithmetic units busy.
template <class Real>
using Upcoming = std::array<const Real*, 4>;

// sum[j] = A[j - radius + 1] + ... + A[j], for j from just before the own columns to `radius` past them.
template <class Real>
class RowWindow {
 public:
  RowWindow(Index n, Index radius, Range own)
      : whole_(radius / kStep * kStep),
        unit_(whole_ > kDirect ? whole_ : kStep),
        needed_{std::max<Index>(own.first - radius, 0) / unit_ * unit_, std::min(own.end + radius, n)},
        length_(round_up(own.end + radius - needed_.first, kStep)),
        margin_(whole_ + kStep),
        double_up_(pick(radius - whole_, std::make_integer_sequence<int, kStep>())),
        rows_(4, 2 * margin_ + length_ + 2 * kStep) {}

  Range needed() const { return needed_; }
  // The caller writes A for the needed columns here, and zeros after them.
  Real* amounts() const { return row(0); }
  const Real* sums_from(Index j) const { return row(3) + (j - needed_.first); }

  void slide(const Upcoming<Real>& upcoming) const {
    const Index whole = whole_, length = length_;
    Real *vectors = row(1), *tails = row(2) - whole, *sums = row(3);
    double_up_(amounts(), length, vectors, whole ? row(2) : sums, upcoming);
    if (!whole) return;
    if (whole <= kDirect) {
      for (Index j = 0; j < length; j += 4 * kStep) add_directly(std::min(j, std::max<Index>(length - 4 * kStep, 0)));
      return;
    }
    for (Index first = 0; first < length; first += whole) {
      Vec<Real> prefix{}, suffix{};
      for (Index j = first + whole - kStep; j >= first; j -= kStep) {
        store(sums + j, suffix + load(tails + j));
        suffix += load(vectors + j - whole);
      }
      for (Index j = first; j < first + whole; j += kStep)
        store(sums + j, load(sums + j) + (prefix += load(vectors + j)));
    }
  }

 private:
  static constexpr int kStep = kLanes<Real>, kLevels = __builtin_ctz(kStep), kDirect = 8 * kStep;

  // Doubling gives the sums of the last kStep entries, and on the way those of the last kRest.
  template <int kRest>
  static void double_up(const Real* amounts, Index length, Real* vectors, Real* tails, Upcoming<Real> upcoming) {
    Vec<Real> previous[kLevels] = {}, previous_tail[kLevels] = {};
    for (Index j = 0; j < length; j += kStep) {
      for (const Real* row : upcoming) prefetch(row, j);
      Vec<Real> x = load(amounts + j), tail{};
      unroll<kLevels>([&](auto level) COLA_LAMBDA {
        constexpr int kDistance = 1 << level();
        using Delay = Delayed<kDistance, kStep>;
        if constexpr (kRest & kDistance) {
          tail = kRest % kDistance ? x + shuffle<Delay>(std::exchange(previous_tail[level()], tail), tail) : x;
        }
        x += shuffle<Delay>(std::exchange(previous[level()], x), x);
      });
      store(vectors + j, x), store(tails + j, tail);
    }
  }

  template <int... kRest>
  static auto pick(Index rest, std::integer_sequence<int, kRest...>) {
    return std::array{&double_up<kRest>...}[rest];
  }

  // Four vectors of a short window.
  COLA_INLINE void add_directly(Index j) const {
    const Real *vectors = row(1) + j, *tails = row(2) + j - whole_;
    Real* out = row(3) + j;
    Vec<Real> sums[4];
    unroll<4>([&](auto v) COLA_LAMBDA { sums[v()] = load(tails + v() * kStep); });
    for (Index back = 0; back < whole_; back += kStep) {
      unroll<4>([&](auto v) COLA_LAMBDA { sums[v()] += load(vectors - back + v() * kStep); });
    }
    unroll<4>([&](auto v) COLA_LAMBDA { store(out + v() * kStep, sums[v()]); });
  }

  Real* row(int which) const { return rows_[which] + margin_; }

  Index whole_, unit_;  // the window's whole vectors, and what the start is a multiple of, in entries
  Range needed_;
  Index length_, margin_;
  decltype(&double_up<0>) double_up_;
  Rows<Real> rows_;  // A; its sums over kStep entries; those over the rest of the window; the result
};

// After row i, sums = B[i - radius + 1] + ... + B[i].
template <class Real>
class ColumnWindow {
 public:
  ColumnWindow(Index n, Index radius) : n_(n), radius_(radius), rows_(radius + 3, n, {}) {}

  const Real* sums() const { return rows_[radius_ + 2]; }
  const Real* next_suffix() const { return rows_[slot_ + 1]; }

  void start_at(Index i) {
    rows_.clear();
    slot_ = radius_ ? i % radius_ : 0;
  }

  // amount(j, access) is a vector of the next row of B; use(j, sum, access) gets the new sums.
  template <class Amount, class Use>
  COLA_INLINE void push(Amount amount, Use use) {
    const Index n = n_;
    Real *row = rows_[slot_], *prefix = rows_[radius_ + 1], *sums = rows_[radius_ + 2];
    const Real *suffix = next_suffix(), *start = slot_ ? prefix : rows_[radius_];
    sweep<Real>(n, [&](Index j, auto access) COLA_LAMBDA {
      const Vec<Real> x = amount(j, access), head = load(start + j) + x, sum = head + load(suffix + j);
      store(row + j, x), store(prefix + j, head), store(sums + j, sum);
      use(j, sum, access);
    });
    if (++slot_ < radius_) return;
    slot_ = 0;
    for (Index k = radius_ - 2; k > 0; --k) {
      Real *to = rows_[k], *from = rows_[k + 1];
      for (Index j = 0; j < n; j += kLanes<Real>) store(to + j, load(to + j) + load(from + j));
    }
  }

 private:
  Index n_, radius_;
  Index slot_ = 0;   // slots before it hold this block's rows; those after it, sums to the end of the last block
  Rows<Real> rows_;  // the slots, a row of zeros, the prefix and the sums
};

}  // namespace cola::COLA_ISA::slp
