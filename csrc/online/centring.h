// The normalised update's centred inputs. Compare reference/centring.py. Every thread keeps the whole centre.
#pragma once

#include "online/feed.h"

namespace cola::COLA_ISA {

template <class Real>
class Centre {
  using V = Vec<Real>;
  static constexpr int lanes = kLanes<Real>;

 public:
  Centre() = default;
  // `stored` covers the first `size` of z's `columns`.
  Centre(Workspace& space, Real* stored, Index size, Index columns)
      : stored_(stored), size_(size), columns_(columns), m_(space.take<Real>(columns)) {}

  explicit operator bool() const { return stored_; }

  void copy_in() {
    fill_padded(m_, columns_, Real(0));
    COLA_ISA::copy_in(stored_, size_, m_);
  }

  void copy_out() const { COLA_ISA::copy_out(m_, size_, stored_); }

  // Subtracts m from the scored rows of z, and gives each the bias's input 1 - (z - m).m. Returns their sum of squares.
  double apply(const Feed<Real>& feed, Matrix<Real> z, Real* bias_input) const {
    const Real* m = m_;
    const Index columns = columns_;
    V total{};
    for (Index b = 0; b < feed.live; ++b) {
      if (!feed.scored[b]) continue;
      V squares{}, along{};
      for (Index i = 0; i < columns; i += lanes) {
        const V shifted = load(z[b] + i) - load(m + i);
        store(z[b] + i, shifted);
        squares += shifted * shifted;
        along += shifted * load(m + i);
      }
      total += squares;
      bias_input[b] = 1 - sum_lanes(along);
      if (size_ < columns) z[b][columns - 1] = bias_input[b];
    }
    return sum_lanes(total);
  }

  // At a snapshot, with the z that `apply` has left.
  void move(const Feed<Real>& feed, Matrix<Real> z, Real share) {
    constexpr Real kMostMove = 4;
    for (Index i = 0; i < size_; i += lanes) {
      V sum{};
      for (Index b = 0; b < feed.live; ++b) sum += feed.scored[b] ? load(z[b] + i) : V{};
      const V m = load(m_ + i), moved = m + share * clip(sum / Real(feed.scored_count), kMostMove);
      store(m_ + i, lane_index<Real>() < Bits<Real>(size_ - i) ? moved : V{});
    }
  }

 private:
  Real* stored_ = nullptr;
  Index size_ = 0, columns_ = 0;
  Real* m_ = nullptr;  // padded with zeros to z's columns
};

}  // namespace cola::COLA_ISA
