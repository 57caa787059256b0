// One thread's columns of the rows that tokens look up, and of the bias that goes with them.
//
// A vocabulary is often far larger than a call. So learning copies a row only when its token first comes up, over the
// same scale as the other weights, and the rest are touched once, at the end, for their decay.
#pragma once

#include "online/feed.h"

namespace cola::COLA_ISA {

template <class Real>
class Tokens {
 public:
  Tokens() = default;
  Tokens(Workspace& space, const Design& design, const Batch& batch, Range units)
      : units_(units), D_(design.D), H_(design.H) {
    if (!batch.targets) return;
    copies_ = space.matrix<Real>(std::min(D_, std::min(batch.T, D_) * batch.B) + 1, units.size());
    slots_ = space.take<std::int32_t>(D_ + 1);
  }

  // `table` is [D + 1, H], with the bias last.
  void load_from(Real* table) {
    table_ = {table, H_};
    if (slots_) std::fill_n(slots_, D_ + 1, kNotCopied);
  }

  // x += scale (each row's token's weights + the bias), for `width` units from `first`.
  void forward(const Feed<Real>& feed, Matrix<Real> x, Index first, Index width, Real scale) {
    const Real* bias = row(D_) + first;
    for (Index b = 0; b < feed.live; ++b) {
      add(x[b], row(feed.token[b]) + first, width, scale), add(x[b], bias, width, scale);
    }
  }

  void update(const Feed<Real>& feed, Matrix<Real> d) {
    for (Index b = 0; b < feed.live; ++b) add(row(feed.token[b]), d[b], units_.size(), 1);
    Real* bias = row(D_);
    for (Index i = 0; i < units_.size(); i += kLanes<Real>) {
      Vec<Real> sum{};
      for (Index b = 0; b < feed.live; ++b) sum += load(d[b] + i);
      store(bias + i, load(bias + i) + sum);
    }
  }

  void rescale(Real factor) {
    rescaled_ *= factor;
    for (Index slot = 0; slot < used_; ++slot) scale_padded(copies_[slot], units_.size(), factor);
  }

  void finish(Peak<Real>& peak) const {
    for (Index slot = 0; slot < used_; ++slot) peak.see(copies_[slot], units_.size());
  }

  // All threads have copied the same tokens. They share the others out as whole rows, which share no cache lines.
  void store_to(Real* table, Real decay) const {
    const Index first = (D_ + 1) * units_.first / H_, end = (D_ + 1) * (units_.first + units_.size()) / H_;
    const Real whole_decay = rescaled_ * (1.0 + decay) - 1;
    for (Index token = 0; token <= D_; ++token) {
      if (slots_[token] != kNotCopied) {
        copy_out_decayed(copies_[slots_[token]], units_.size(), decay, table + token * H_ + units_.first);
      } else if (token >= first && token < end) {
        copy_out_decayed(table_[token], H_, whole_decay, table + token * H_);
      }
    }
  }

 private:
  static constexpr std::int32_t kNotCopied = -1;

  COLA_INLINE Real* row(Index token) {
    if (!slots_) return table_[token] + units_.first;
    if (slots_[token] == kNotCopied) {
      copy_in(table_[token] + units_.first, units_.size(), copies_[used_]);
      scale_padded(copies_[used_], units_.size(), Real(rescaled_));
      slots_[token] = used_++;
    }
    return copies_[slots_[token]];
  }

  COLA_INLINE static void add(Real* to, const Real* from, Index width, Real scale) {
    for_vectors(from, width, [&](Index i, Vec<Real> x) COLA_LAMBDA { store(to + i, load(to + i) + scale * x); });
  }

  Range units_{};
  Index D_ = 0, H_ = 0, used_ = 0;
  Matrix<Real> table_, copies_;
  std::int32_t* slots_ = nullptr;  // null in inference, which reads the table where it is
  double rescaled_ = 1;
};

}  // namespace cola::COLA_ISA
