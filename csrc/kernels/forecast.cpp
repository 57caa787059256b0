// The forecaster's loops, on one thread. cola_kernels/reference/forecast states the same in NumPy.
#include "common/team.h"
#include "forecast/stepper.h"

namespace cola::forecast {

using COLA_ISA::forecasting::Stepper;

// Every kStride steps a rehearsal branches off. It forecasts on from there, one step with each sample, which scores it.
// With outside inputs, a second one goes without their future.
template <>
void update<kIsa>(const Call& call, const double* samples, double net_rate) {
  const FlushDenormals flush;
  const State& state = call.state;
  const Sizes& sizes = state.sizes;
  Stepper stepper(call);
  const View live(state.views, sizes);
  for (Index t = 0; t < call.steps; ++t, samples += sizes.channels) {
    const Index seen = call.seen + t;
    for (Index rehearsal = 0; rehearsal + 1 < sizes.views(); ++rehearsal) {
      const Index since_first = seen - rehearsal % kRehearsals * kStride;
      if (since_first < 0) continue;
      const Index done = since_first % kRehearsed;
      char* view = state.views + (1 + rehearsal) * state.view_bytes;
      if (done == 0) stepper.branch(view, rehearsal >= kRehearsals);
      Stepper::Rollout step{};
      step.seen = seen - done;
      step.ahead = done + 1;
      step.outside = rehearsal < kRehearsals ? samples + sizes.outputs : nullptr;
      step.truth = samples;
      stepper.rollout_step(View(view, sizes), step);
    }
    stepper.learn_step(live, seen, samples, net_rate, call.forecasts + t * sizes.outputs);
  }
}

template <>
void predict<kIsa>(const Call& call, const double* outside, const double* growth) {
  const FlushDenormals flush;
  const Sizes& sizes = call.state.sizes;
  Stepper stepper(call);
  stepper.branch(stepper.spare_view, false);
  const View view(stepper.spare_view, sizes);
  Stepper::Rollout step{};
  step.seen = call.seen;
  step.growth = growth;
  step.growth_steps = call.steps;
  for (Index t = 0; t < call.steps; ++t) {
    step.ahead = t + 1;
    step.outside = outside ? outside + t * sizes.outside() : nullptr;
    step.forecasts = call.forecasts + t * sizes.outputs;
    stepper.rollout_step(view, step);
  }
}

}  // namespace cola::forecast
