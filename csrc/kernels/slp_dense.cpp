// `gain` and `spread` on a dense update.
#include "slp/propagation.h"

namespace cola::COLA_ISA::slp {

template <class Real>
Fault propagate(const DenseJob& job, const Runtime& runtime) {
  const Index m = job.update.shape[0], n = job.update.shape[1];
  int threads = threads_for(runtime, m * n);
  // With more, each would spend its time on the rows that it shares with its neighbours.
  if (!runtime.always_split) threads = int(std::min<Index>(threads, 1 + m / (job.rule.post.radius + 1)));
  Propagation<Real> propagation(m, n, {0, n}, job.rule, job.mask, threads, job.column_gain.at<double>());
  const Real* update = job.update.at<Real>();
  std::atomic<Fault> fault{Fault::none};
  const auto check = [&](const Real* row) {
    if (!in_range(row, n)) fault = Fault::value;
  };
  Watch watch(runtime);
  Team(threads, runtime, watch).loop(0, [&](Thread& thread, Index) {
    propagation.run([=](Index i, Range) { return update + i * n; }, check, {job.result.at<Real>(), n}, thread);
    return false;
  });
  return fault;
}

}  // namespace cola::COLA_ISA::slp

template <>
cola::slp::Fault cola::slp::dense<cola::kIsa>(const DenseJob& job, const Runtime& runtime) {
  using COLA_ISA::slp::propagate;
  return job.update.type == Type::f32 ? propagate<float>(job, runtime) : propagate<double>(job, runtime);
}
