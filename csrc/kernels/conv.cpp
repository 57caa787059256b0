// ConvRNN's time loop. The parts meet once in a step without targets, and three times in one that learns.
#include "conv/worker.h"

namespace cola::COLA_ISA::conv {
namespace {

// Returns false when no row is left, or after bad input.
template <class Real>
bool run_step(Worker<Real>* workers, Thread& thread, Index t) {
  const Worker<Real>& lead = workers[thread.parts.first];
  thread.each([&](int p) { workers[p].read_step(t); });
  if (!lead.live()) return false;
  thread.each([&](int p) { workers[p].forward(); });
  thread.sync();
  bool good = true;
  thread.each([&](int p) { good = workers[p].read_out(); });
  if (!good || !lead.scored()) return good;
  thread.each([&](int p) { workers[p].backward(); });
  thread.sync();
  thread.each([&](int p) { workers[p].update(); });
  thread.sync();
  thread.each([&](int p) { workers[p].track_mu(); });
  return true;
}

template <class Real>
void finish(Worker<Real>* workers, Thread& thread, Fault& fault) {
  const Worker<Real>& lead = workers[thread.parts.first];
  if (lead.has_shown() && !lead.live()) {
    thread.each([&](int p) { workers[p].backward_to_stills(); });
    thread.sync();
    thread.each([&](int p) { workers[p].end_showing_of_stills(); });
  }
  thread.each([&](int p) { workers[p].inspect(); });
  thread.sync();
  thread.each([&](int p) {
    const Fault verdict = workers[p].finish();
    if (p == 0) fault = verdict;
  });
}

template <class Real>
Fault run_loop(const Job& job, const Runtime& runtime, Watch& watch) {
  // A part needs this many vector multiply-adds per step to outweigh the barriers, and this many positions to outweigh
  // reading the other parts' gradients.
  constexpr double kLeastWork = 30000, kLeastPositions = 32;
  const Index B = job.head.batch.B, H = job.new_state.shape[4], F = job.input_kernel.weight.shape[3];
  const double positions = double(B) * job.new_state.shape[1] * job.new_state.shape[2];
  const double work = positions * kTaps * (H + 2 * F) * ceil_div(H, kLanes<Real>);
  const Team team(runtime.team_size(std::min(work / kLeastWork, positions / kLeastPositions), B), runtime, watch);

  Workspace space;
  const Shared<Real> shared(space, job, team.parts);
  Worker<Real>* workers = space.per_part(team.parts, [&](int part) { return Worker<Real>(space, shared, part); });
  for (int p = 0; p < team.parts; ++p) workers[p].introduce(workers);
  Fault fault = kOk;
  team.loop(4 * kLanes<Real> * work, [&](Thread& thread, Index t) {
    if (t == 0) {
      thread.each([&](int p) { workers[p].start(); });
      thread.sync();
    }
    if (run_step(workers, thread, t)) return true;
    finish(workers, thread, fault);
    return false;
  });
  return fault;
}

}  // namespace
}  // namespace cola::COLA_ISA::conv

template <>
cola::Fault cola::conv::run<cola::kIsa>(const Job& job, const Runtime& runtime, Watch& watch) {
  using COLA_ISA::conv::run_loop;
  return job.type == Type::f32 ? run_loop<float>(job, runtime, watch) : run_loop<double>(job, runtime, watch);
}
