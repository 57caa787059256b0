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
  const auto simulate = [&](int part) {
    Phases<Real>& phases = simulators[part];
    const Range own = share_of(samples, part, threads);
    for (Index sample = own.first; sample < own.end && watch.go_on(sample_cost(job)); ++sample) {
      phases.present(sample, sample, whole_layer<Real>(job), currents[part * steps]);
      phases.run_free(currents[part * steps], {hidden[part], output[part]}, sample);
    }
  };
  Team(threads, runtime, watch).each(simulate, samples * sample_cost(job));
  return !watch.stopped();
}

template <class Real>
bool learn(const NetworkJob& job, const Runtime& runtime) {
  constexpr Index kWorthACopy = 64, kColumnsForAThread = 128;
  const Index hidden = job.output.weight.shape[0], lines = ceil_div(hidden, 16);
  const bool in_place = job.order.shape[0] < kWorthACopy && !runtime.always_split;
  const Index useful = runtime.always_split ? lines : std::min(hidden / kColumnsForAThread, job.batch_size);
  const int threads = in_place ? 1 : int(std::clamp<Index>(useful, 1, runtime.threads));
  Exchange<Real> shared(job, threads);
  std::deque<Learner<Real>> learners;
  for (int part = 0; part < threads; ++part) {
    learners.emplace_back(job, shared, part, units_of(hidden, part, threads, 16), in_place);
  }
  const Index samples = job.order.shape[0];
  if (samples == 0) return true;
  const Index rounds_per_batch = ceil_div(shared.batch, threads);
  Watch watch(runtime);
  const Team team(threads, runtime, watch);
  const bool finished = team.loop(sample_cost(job), [&](Thread& thread, Index round) {
    const Index first = round / rounds_per_batch * shared.batch;
    const Range batch{first, std::min(first + shared.batch, samples)};
    const Index b = round % rounds_per_batch * threads;
    if (round == 0) thread.each([&](int part) { learners[part].copy_in(); });
    thread.each([&](int part) { learners[part].present_round(round, batch, b); });
    thread.sync();
    thread.each([&](int part) { learners[part].simulate_round(round, batch, b); });
    if (b + threads < batch.size()) return true;
    thread.sync();
    thread.each([&](int part) { learners[part].update(batch); });
    return batch.end < samples;
  });
  team.each([&](int part) { learners[part].copy_out(); });
  return finished;
}

}  // namespace cola::COLA_ISA::slp

template <>
bool cola::slp::network<cola::kIsa>(const NetworkJob& job, const Runtime& runtime) {
  using namespace COLA_ISA::slp;
  const bool single = job.scores.type == Type::f32;
  if (job.labels) return single ? learn<float>(job, runtime) : learn<double>(job, runtime);
  return single ? infer<float>(job, runtime) : infer<double>(job, runtime);
}
