// The time loop of one model. Compare reference/online.py.
//
// Workers meet once per layer and step. A gradient that is passed down, to a lower layer or to the inputs, costs one
// more meeting.
#pragma once

#include "online/worker.h"

namespace cola::COLA_ISA {

// Returns false when no row is left, or after bad input.
template <class Real>
COLA_INLINE bool run_step(const ModelCall& call, Worker<Real>* workers, Thread& thread, Index t) {
  const Worker<Real>& first = workers[thread.parts.first];
  thread.each([&](int p) { workers[p].read_step(t); });
  if (!first.live()) return false;

  const Index top = first.highest_needed();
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

  if (first.scored()) {
    thread.each([&](int p) { workers[p].compare(); });
    for (Index l = top; l >= first.lowest_taught(); --l) {
      thread.each([&](int p) { workers[p].teach(l); });
      if (first.passes_down(l)) thread.sync();
    }
  }
  if (call.results.input_grad) thread.each([&](int p) { workers[p].write_input_grad(); });
  if (first.scored()) thread.each([&](int p) { workers[p].update(); });
  return true;
}

// `operations` is the rough cost of one step.
template <class Real>
Fault run_loop(const ModelCall& call, Worker<Real>* workers, const Team& team, double operations) {
  Fault fault = kOk;
  team.loop(operations, [&](Thread& thread, Index t) {
    if (t == 0) {
      thread.each([&](int p) { workers[p].start(); });
      thread.sync();
    }
    if (run_step(call, workers, thread, t)) return true;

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
