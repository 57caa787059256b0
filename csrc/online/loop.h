// The time loop of one model. Compare reference/online.py.
//
// Workers meet once per layer and step. A gradient that is passed down, to a lower layer or to the inputs, costs one
// more meeting. Each worker normally has a thread of its own. While other work crowds the cores, one thread runs them
// all in turn, which gives the same bits.
#pragma once

#include "online/worker.h"

namespace cola::COLA_ISA {

// The workers that one thread runs.
template <class Real>
struct Shift {
  Worker<Real>* workers;
  Share own;
  Barrier& barrier;
  int rank;

  template <class Stage>
  COLA_INLINE void each(Stage stage) const {
    for (Index p = own.first; p < own.end(); ++p) stage(workers[p]);
  }
};

constexpr Index kFinished = -1;

// Runs from step t. Returns the step to go on from after a pause, or else kFinished, having set `fault`. `wish` is
// asked once a step, with the live rows.
template <class Real, class Wish>
Index run_steps(const Crew<Real>& crew, const Shift<Real>& shift, Index t, Wish wish, Fault& fault) {
  using W = Worker<Real>;
  const W& lead = shift.workers[shift.own.first];
  const Index top = crew.design.L - 1;
  if (t == 0) {
    shift.each([](W& w) { w.start(); });
    shift.barrier.sync(shift.rank);
  }
  for (Next next = Next::go_on;; ++t) {
    if (next == Next::pause) return t;
    shift.each([&](W& w) { w.read_step(t); });
    if (!lead.live()) break;

    for (Index l = 0; l <= top; ++l) {
      shift.each([&](W& w) { w.forward(l); });
      if (l == top) shift.each([&, wished = wish(lead.live())](W& w) { w.publish(wished); });
      shift.barrier.arrive(shift.rank);
      shift.each([&](W& w) { w.measure(l); });
      shift.barrier.wait(shift.rank);
    }
    shift.each([&](W& w) { next = w.read_out(); });
    if (next == Next::stop) break;

    if (lead.scored()) {
      shift.each([](W& w) { w.compare(); });
      for (Index l = top; l >= 0; --l) {
        shift.each([&](W& w) { w.teach(l); });
        if (lead.passes_down(l)) shift.barrier.sync(shift.rank);
      }
    }
    if (crew.results.input_grad) shift.each([](W& w) { w.write_input_grad(); });
    if (lead.scored()) shift.each([](W& w) { w.update(); });
  }
  shift.each([](W& w) { w.inspect(); });
  shift.barrier.sync(shift.rank);
  shift.each([&](W& w) { fault = w.finish(); });
  return kFinished;
}

// Runs the loop in stretches, and decides before each how many threads to use. With `watches`, the calling thread is
// the one that may look for Ctrl-C.
template <class Real>
Fault run_loop(const Crew<Real>& crew, const Runtime& runtime, Watch& watch, bool watches) {
  constexpr auto kStretch = std::chrono::milliseconds(20);
  const Design& d = crew.design;
  const double per_row = 4.0 * d.H * (2 * d.L * d.H + (d.tokens ? 0 : d.D) + d.K);
  Fault fault = kOk;
  int most = crew.size;
  for (Index t = 0; t != kFinished;) {
    const int threads = most > 1 && !runtime.always_split && Crowding::now() ? 1 : most;
    const Clock::time_point end = crew.size > 1 ? Clock::now() + kStretch : Clock::time_point();
    Barrier barrier(threads);
    run_team(threads, [&, first = t](int rank, int granted) {
      if (rank == 0 && granted < threads) most = granted;
      if (granted < threads) return;
      double unclocked = 0;
      const auto wish = [&](Index rows) {
        if (rank > 0) return Next::go_on;
        const double operations = 1e3 + rows * per_row;
        if (watches) watch.poll(operations);
        if (watch.stopped()) return Next::stop;
        if (crew.size == 1 || (unclocked += operations) < 2e6) return Next::go_on;
        unclocked = 0;
        return Clock::now() > end ? Next::pause : Next::go_on;
      };
      Fault verdict = kOk;
      const Index reached =
          run_steps(crew, {crew.workers, Share(crew.size, rank, threads), barrier, rank}, first, wish, verdict);
      if (rank == 0) t = reached, fault = verdict;
    });
  }
  return fault;
}

}  // namespace cola::COLA_ISA
