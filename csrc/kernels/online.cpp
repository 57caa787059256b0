// The step engine: decides how many threads a call can use, and runs its models.
#include "online/loop.h"
#include "online/members.h"

namespace cola::COLA_ISA {
namespace {

// In vector multiply-adds: what a thread must get per step to outweigh the barrier, and per call to be worth waking.
constexpr double kLeastPerStep = 9000, kLeastPerCall = 60000;

// With few rows, the time goes to reading the weights, as if there were more rows.
template <class Real>
double work_per_step(const Job& job) {
  double per_row = 0;
  for (const LayerSpec& layer : job.design.layers) {
    const double fan_in = layer.recurrent_rows() + (layer.tokens ? 0 : layer.inputs);
    const double per_vector =
        layer.cell.gates * (2 * fan_in + 60) + (&layer == &job.design.layers.back() ? 3 * job.design.K : 0);
    per_row += per_vector * ceil_div(layer.units, kLanes<Real>) * (layer.cell.sparse ? 0.5 : 1);
  }
  return std::max<Index>(job.batch.B, 2) * per_row * (job.batch.targets ? 1 : 0.5);
}

template <class Real>
void run(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults) {
  const StepKernels<Real> kernels(job.design);
  const double step = work_per_step<Real>(job), work = step * (job.batch.T + 2);
  Index vectors = job.design.width;
  for (const LayerSpec& layer : job.design.layers) vectors = std::min(vectors, ceil_div(layer.units, kLanes<Real>));
  const int most_parts = runtime.team_size(std::min(step / kLeastPerStep, work / kLeastPerCall), vectors);

  run_members(job, most_parts, work, runtime, watch, faults, [&](const ModelCall& call, int parts) {
    Workspace space;
    Worker<Real>* workers =
        space.per_part(parts, [&](int part) { return Worker<Real>(space, call, kernels, part, parts); });
    for (int part = 0; part < parts; ++part) workers[part].introduce(workers);
    return run_loop(call, workers, Team(parts, runtime, watch), 1e3 + 2 * kLanes<Real> * step);
  });
}

}  // namespace
}  // namespace cola::COLA_ISA

template <>
void cola::run_online<cola::kIsa>(const Job& job, const Runtime& runtime, Watch& watch, Fault* faults) {
  using namespace COLA_ISA;
  job.type == Type::f32 ? run<float>(job, runtime, watch, faults) : run<double>(job, runtime, watch, faults);
}
