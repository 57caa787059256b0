// `gain` (Eq. 11 and 12): one pass for the sums of LTP and LTD along rows and columns, and one to scale.
#pragma once

#include "slp/basics.h"

namespace cola::COLA_ISA::slp {

// Turns the LTP (row 0) and LTD (row 1) sums of a side's lines into strength * sigma(sum) + offset.
inline void sums_to_gains(const Rows<double>& sums, Index count, const Side& side, bool by_sum, const double* offset) {
  for (int sign = 0; sign < 2; ++sign) {
    double* line = sums[sign];
    Vec<double> norms{};
    for (Index k = 0; k < count; k += kLanes<double>) {
      norms = by_sum ? norms + load(line + k) : vmax(norms, load(line + k));
    }
    const double norm = by_sum ? sum_lanes(norms) : max_lanes(norms);
    const double strength = sign ? side.ltd : side.ltp, divisor = norm > 0 ? norm : 1;
    for (Index k = 0; k < count; ++k) line[k] = strength * (line[k] / divisor) + (offset ? offset[k] : 0);
  }
}

// Threads own whole chunks of rows and each chunk has its own column sums, so results do not depend on their number.
template <class Real>
class Gain {
 public:
  Gain(Index m, Index n, Range own, const Rule& rule, const double* column_gain, int parts)
      : m_(m),
        n_(n),
        chunks_(ceil_div(m, kChunk)),
        parts_(parts),
        own_(own),
        rule_(rule),
        column_gain_(column_gain),
        rows_(2, m),
        columns_(2, n),
        chunk_sums_(2 * chunks_, n, {}),
        factors_(3, n) {}

  template <class Source, class Check>
  void run(Source source, Check check, const Target<Real>& target, Thread& thread) {
    thread.each([&](int part) { sum_lines(source, check, part); });
    thread.sync();
    if (thread.parts.first == 0) find_factors();
    thread.sync();
    thread.each([&](int part) { scale(source, target, part); });
  }

 private:
  static constexpr Index kChunk = 64;

  template <class Source, class Check>
  void sum_lines(Source source, Check check, int part) {
    const auto [first, last] = units_of(m_, part, parts_, kChunk);
    const Index n = n_;
    const bool post_ltp = rule_.post.ltp;
    for (Index i = first; i < last; ++i) {
      Real *ltp = chunk_sums_[i / kChunk * 2], *ltd = chunk_sums_[i / kChunk * 2 + 1];
      if (i % kChunk == 0) std::fill_n(ltp, 2 * chunk_sums_.stride(), Real());
      Vec<Real> row_ltp{}, row_ltd{};
      const Real* row = source(part, i, Range{0, n});
      if (row) {
        sweep<Real>(n, [&](Index j, auto access) COLA_LAMBDA {
          const Vec<Real> x = access.get(row + j), up = vmax(Vec<Real>{}, x), down = up - x;
          row_ltp += up;
          row_ltd += down;
          if (post_ltp) store(ltp + j, load(ltp + j) + up);
          store(ltd + j, load(ltd + j) + down);
        });
      }
      rows_[0][i] = sum_lanes(row_ltp);
      rows_[1][i] = sum_lanes(row_ltd);
      if (!(rows_[0][i] + rows_[1][i] < kLargestValue / 2)) check(row);
    }
  }

  template <class Source>
  void scale(Source source, const Target<Real> target, int part) {
    const auto [first, last] = units_of(m_, part, parts_, kChunk);
    const Index n = n_;
    const Real *column_ltp = factors_[0] + own_.first, *column_ltd = factors_[1] + own_.first;
    for (Index i = last - 1; i >= first; --i) {  // backwards, while the last rows are still in the cache
      const Real* row = source(part, i, own_);
      if (!row && target.unchanged_by_zeros()) continue;
      row = row ? row + own_.first : factors_[2];
      const Real row_ltp = Real(1 + rows_[0][i]), row_ltd = Real(1 + rows_[1][i]);
      Real* out = target[i];
      sweep<Real>(own_.size(), [&](Index j, auto access) COLA_LAMBDA {
        prefetch(row, j - n);
        prefetch(out, j - target.stride);
        const Vec<Real> x = access.get(row + j);
        const Vec<Real> ltp = row_ltp + load(column_ltp + j), ltd = row_ltd + load(column_ltd + j);
        target.write(out + j, x * (x > 0 ? ltp : ltd), access);
      });
    }
  }

  void find_factors() {
    columns_.clear();
    for (Index part = 0; part < 2 * chunks_; ++part) {
      double* total = columns_[part % 2];
      const Real* sums = chunk_sums_[part];
      for (Index j = 0; j < n_; ++j) total[j] += sums[j];
    }
    sums_to_gains(rows_, m_, rule_.pre, rule_.sum, nullptr);
    sums_to_gains(columns_, n_, rule_.post, rule_.sum, column_gain_);
    for (int sign = 0; sign < 2; ++sign) std::copy_n(columns_[sign], n_, factors_[sign]);
  }

  Index m_, n_, chunks_, parts_;
  Range own_;
  Rule rule_;
  const double* column_gain_;
  Rows<double> rows_, columns_;
  Rows<Real> chunk_sums_, factors_;  // factors: LTP, LTD, and a row of zeros
};

}  // namespace cola::COLA_ISA::slp
