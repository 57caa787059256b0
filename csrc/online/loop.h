// The time loop of one model. Compare reference/online.py.
//
// Workers meet once per layer and step. A gradient that is passed down, to a lower layer or to the inputs, costs one
// more meeting.
#pragma once

#include "online/worker.h"

namespace cola::COLA_ISA {

// Returns false when no row is left, or after bad input.
template <class Real>
COLA_INLINE bool run_step(const Crew<Real>& crew, Thread& thread, Index t) {
  Worker<Real>* workers = crew.workers;
  const Worker<Real>& lead = workers[thread.parts.first];
  const Index top = crew.design.L - 1;
  thread.each([&](int p) { workers[p].read_step(t); });
  if (!lead.live()) return false;

  for (Index l = 0; l <= top; ++l) {
    thread.each([&](int p) { workers[p].forward(l); });
    if (l == top) thread.each([&](int p) { workers[p].publish(); });
    thread.arrive();
    thread.each([&](int p) { workers[p].measure(l); });
    thread.wait();
  }
  bool good = true;
  thread.each([&](int p) { good = workers[p].read_out(); });
  if (!good) return false;

  if (lead.scored()) {
    thread.each([&](int p) { workers[p].compare(); });
    for (Index l = top; l >= 0; --l) {
      thread.each([&](int p) { workers[p].teach(l); });
      if (lead.passes_down(l)) thread.sync();
    }
  }
  if (crew.results.input_grad) thread.each([&](int p) { workers[p].write_input_grad(); });
  if (lead.scored()) thread.each([&](int p) { workers[p].update(); });
  return true;
}

template <class Real>
Fault run_loop(const Crew<Real>& crew, const Runtime& runtime, Watch& watch) {
  const Design& d = crew.design;
  const double per_row = 4.0 * d.H * (2 * d.L * d.H + (d.tokens ? 0 : d.D) + d.K);
  Worker<Real>* workers = crew.workers;
  Fault fault = kOk;
  Team(crew.size, runtime, watch).loop(1e3 + crew.batch.B * per_row, [&](Thread& thread, Index t) {
    if (t == 0) {
      thread.each([&](int p) { workers[p].start(); });
      thread.sync();
    }
    if (run_step(crew, thread, t)) return true;

    thread.each([&](int p) { workers[p].inspect(); });
    thread.sync();
    thread.each([&](int p) {
      const Fault verdict = workers[p].finish();
      if (p == 0) fault = verdict;
    });
    return false;
  });
  return fault;
}

}  // namespace cola::COLA_ISA
