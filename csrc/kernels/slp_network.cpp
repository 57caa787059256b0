// The spiking and the rate engine: learning, where threads share out hidden neurons, and inference, where they share
// out samples.
#include <deque>

#include "slp/learner.h"

namespace cola::COLA_ISA::slp {

template <class Real>
bool infer(const NetworkJob& job, const Runtime& runtime) {
  const OutputLayer<Real> w2(job.output);
  const Index samples = job.scores.shape[0], steps = current_steps(job);
  const int threads = threads_for(runtime, samples * w2.hidden * 16);
  std::vector<Phases<Real>> simulators;
  for (int rank = 0; rank < threads; ++rank) simulators.emplace_back(job, w2);
  const Rows<Real> currents(threads * steps, w2.hidden), hidden(threads, w2.hidden), output(threads, w2.outputs);
  Watch watch(runtime);
  work_together(threads, [&](const Team& team) {
    Phases<Real>& phases = simulators[team.rank];
    for (Index sample = team.begin(samples); sample < team.end(samples) && !watch.stopped(); ++sample) {
      phases.present(sample, sample, whole_layer<Real>(job), currents[team.rank * steps]);
      phases.run_free(currents[team.rank * steps], {hidden[team.rank], output[team.rank]}, sample);
      if (team.rank == 0) watch.poll(sample_cost(job));
    }
  });
  return !watch.stopped();
}

template <class Real>
bool learn(const NetworkJob& job, const Runtime& runtime) {
  constexpr Index kWorthACopy = 64, kColumnsForAThread = 128;
  const Index hidden = job.output.weight.shape[0], lines = ceil_div(hidden, 16);
  const bool in_place = job.order.shape[0] < kWorthACopy && !runtime.always_split;
  const Index useful = runtime.always_split ? lines : std::min(hidden / kColumnsForAThread, job.batch_size);
  const int threads = in_place ? 1 : int(std::clamp<Index>(useful, 1, runtime.threads));
  Exchange<Real> shared(job, runtime, threads);
  std::deque<Learner<Real>> learners;
  for (int rank = 0; rank < threads; ++rank) {
    const Team team{rank, threads};
    learners.emplace_back(job, shared, Columns{16 * team.begin(lines), std::min(16 * team.end(lines), hidden)},
                          in_place);
  }
  std::atomic<bool> granted{true};
  work_together(threads, [&](const Team& team) {
    if (team.size == threads) return learners[team.rank].run(team);
    granted = false;
  });
  return granted ? shared.finished() : learn<Real>(job, {1, false, runtime.interrupted});
}

}  // namespace cola::COLA_ISA::slp

template <>
bool cola::slp::network<cola::kIsa>(const NetworkJob& job, const Runtime& runtime) {
  using namespace COLA_ISA::slp;
  const bool single = job.scores.type == Type::f32;
  if (job.labels) return single ? learn<float>(job, runtime) : learn<double>(job, runtime);
  return single ? infer<float>(job, runtime) : infer<double>(job, runtime);
}
