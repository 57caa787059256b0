// One layer's SLP, in whichever form its rule has, on the synapses that its mask leaves.
#pragma once

#include <optional>

#include "slp/gain.h"
#include "slp/spread.h"

namespace cola::COLA_ISA::slp {

// Computes the `own` columns of the result, to the same bits however rows and columns are shared out.
template <class Real>
class Propagation {
 public:
  // `mask` is absent, or [m, n] with any strides.
  Propagation(Index m, Index n, Range own, const Rule& rule, const Array& mask, int parts = 1,
              const double* column_gain = nullptr)
      : masked_(mask), mask_(mask ? m : 0, n), rows_(mask ? parts : 0, n) {
    for (Index i = 0; mask && i < m; ++i) read_row(mask.at<char>(i), mask.type, mask.stride[1], n, mask_[i]);
    if (rule.form == Form::gain) {
      gain_.emplace(m, n, own, rule, column_gain, parts);
    } else {
      spread_.emplace(m, n, own, rule, mask ? &mask_ : nullptr, parts);
    }
  }

  // source(i, columns) is row i of dW, valid at least in those columns, or null for zeros. check(row) sees at least
  // each row that holds a value out of range. The target starts at the first own column. The parts share out rows.
  template <class Source, class Check>
  void run(Source source, Check check, const Target<Real>& target, Thread& thread) {
    const auto existing = [&](int part, Index i, Range columns) -> const Real* {
      const Real* row = source(i, columns);
      if (!row || !masked_) return row;
      Real* kept = rows_[part] + columns.first;
      const Real *changes = row + columns.first, *mask = mask_[i] + columns.first;
      sweep<Real>(columns.size(),
                  [&](Index j, auto access) COLA_LAMBDA { store(kept + j, access.get(changes + j) * load(mask + j)); });
      return rows_[part];
    };
    if (gain_) return gain_->run(existing, check, target, thread);
    thread.each([&](int part) { spread_->run(existing, check, target, part); });
  }

 private:
  bool masked_;
  Rows<Real> mask_, rows_;
  std::optional<Gain<Real>> gain_;
  std::optional<Spread<Real>> spread_;
};

}  // namespace cola::COLA_ISA::slp
