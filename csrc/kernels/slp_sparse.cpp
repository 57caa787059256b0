// `gain` and `spread` on a CSR update.
#include "slp/gain.h"
#include "slp/sparse_spread.h"

namespace cola::COLA_ISA::slp {

template <class Real>
void sparse_gain(const SparseJob& job, const Pattern& pattern, const Real* update, Real* result) {
  const Rows<double> rows(2, job.rows), columns(2, job.columns);
  const std::uint32_t *row = pattern.rows(), *column = pattern.columns();
  for (Index e = 0; e < pattern.count; ++e) {
    const double size = __builtin_fabs(update[e]);
    rows[update[e] < 0][row[e]] += size;
    columns[update[e] < 0][column[e]] += size;
  }
  sums_to_gains(rows, job.rows, job.rule.pre, job.rule.sum, nullptr);
  sums_to_gains(columns, job.columns, job.rule.post, job.rule.sum, job.column_gain.at<double>());
  for (Index e = 0; e < pattern.count; ++e) {
    result[e] = Real(update[e] * (1 + rows[update[e] < 0][row[e]] + columns[update[e] < 0][column[e]]));
  }
}

template <class Real>
Fault propagate(const SparseJob& job, const Runtime& runtime) {
  const FlushDenormals flush;
  Pattern pattern(job);
  const Fault fault = job.indices.type == Type::i32 ? pattern.read(job.indices.at<std::int32_t>(), job.columns)
                                                    : pattern.read(job.indices.at<std::int64_t>(), job.columns);
  if (fault != Fault::none || pattern.count == 0) return fault;
  const Real* update = job.update.at<Real>();
  if (!in_range(update, pattern.count)) return Fault::value;
  if (job.rule.form == Form::gain) {
    sparse_gain(job, pattern, update, job.result.at<Real>());
  } else {
    SparseSpread<Real>(job, pattern, runtime).run();
  }
  return Fault::none;
}

}  // namespace cola::COLA_ISA::slp

template <>
cola::slp::Fault cola::slp::sparse<cola::kIsa>(const SparseJob& job, const Runtime& runtime) {
  using COLA_ISA::slp::propagate;
  return job.update.type == Type::f32 ? propagate<float>(job, runtime) : propagate<double>(job, runtime);
}
