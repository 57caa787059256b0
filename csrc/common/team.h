// The team of threads that every kernel runs on.
//
// A kernel cuts its job into parts, and only that cut decides the result. Each part normally has a thread of its own.
// While other work crowds the cores, one thread runs all the parts in turn, which gives the same bits. So a part keeps
// its state in an object of its own, and never in a thread's local variables. The work must not throw.
//
//     const Team team(runtime.team_size(shares, most), runtime, watch);
//     team.loop(operations_per_step, [&](Thread& thread, Index t) {
//       thread.each([&](int part) { workers[part].forward(t); });
//       thread.sync();
//       thread.each([&](int part) { workers[part].update(t); });
//       return t + 1 < T;
//     });
#pragma once

#include <limits>

#include "common/range.h"
#include "common/threads.h"

namespace cola {

// One thread of a team's loop.
class Thread {
 public:
  const Range parts;  // those that it runs, never none

  // The only thread of a job with one part.
  Thread() : parts{0, 1} {}
  Thread(int rank, int size, int all_parts, Barrier& barrier)
      : parts(share_of(all_parts, rank, size)), rank_(rank), size_(size), barrier_(&barrier) {}

  // Calls stage(part) for each of its parts.
  template <class Stage>
  __attribute__((always_inline)) void each(Stage stage) const {
    for (Index part = parts.first; part < parts.end; ++part) stage(int(part));
  }

  // Waits until all parts have finished the stages before this.
  void sync() {
    arrive();
    wait();
  }

  // The halves of sync. A stage that needs nothing from other parts can go between them.
  void arrive() {
    ++round_;
    if (size_ > 1) barrier_->arrive(rank_, round_);
  }
  void wait() const {
    if (size_ > 1) barrier_->wait(size_, round_);
  }

 private:
  friend class Team;

  const int rank_ = 0, size_ = 1;
  Barrier* barrier_ = nullptr;
  std::uint64_t round_ = 0;
};

class Team {
 public:
  const int parts;

  Team(int parts, const Runtime& runtime, Watch& watch) : parts(parts), runtime_(runtime), watch_(watch) {}

  // Calls work(part) for parts that never wait for each other. Long work should ask watch.go_on now and then. If the
  // whole job's `operations` are many, it keeps its threads on crowded cores too, since they meet only at its end.
  template <class Work>
  void each(Work work, double operations = 0) const {
    const bool is_long = operations > kLongJob;
    std::atomic<int> finished{0};
    start_threads(is_long ? most_threads() : threads(), [&](int rank, int size) {
      const Range own = share_of(parts, rank, size);
      for (Index part = own.first; part < own.end; ++part) work(int(part));
      if (size == 1) return;
      ++finished;
      // Only the caller can see Ctrl-C, so it keeps looking until the others are done.
      while (rank == 0 && finished < size && watch_.go_on(1e4)) std::this_thread::yield();
    });
  }

  // Calls step(thread, t) on every thread for t = 0, 1, ... until it returns false, which all threads must do in the
  // same step. All must call sync equally often in a step; if they never do, they meet at its end. Between steps the
  // number of threads may change, and Ctrl-C may end the loop, which then returns false.
  template <class Step>
  bool loop(double operations_per_step, Step step) const {
    for (Index t = 0; t != kFinished;) {
      if (watch_.stopped()) return false;
      t = run_stretch(t, operations_per_step, step);
    }
    return true;
  }

 private:
  static constexpr Index kFinished = -1;
  static constexpr double kLongJob = 1e9, kOperationsPerClockReading = 2e6;
  static constexpr std::chrono::milliseconds kStretch{20};

  int most_threads() const { return std::min(parts, runtime_.threads); }
  int threads() const { return parts > 1 && !runtime_.always_split && Crowding::now() ? 1 : most_threads(); }

  // Runs steps from `first` on one set of threads. Returns the step to go on from, or kFinished.
  template <class Step>
  Index run_stretch(Index first, double operations_per_step, Step& step) const {
    const int count = threads();
    const Clock::time_point end = parts > 1 ? Clock::now() + kStretch : Clock::time_point();
    Barrier barrier(count);
    // Rank 0 sets this before a step. The others see it by that step's end, because they have met in between.
    alignas(128) std::atomic<Index> last_step{std::numeric_limits<Index>::max()};
    alignas(128) Index next = kFinished;
    start_threads(count, [&](int rank, int size) {
      Thread thread(rank, size, parts, barrier);
      double unclocked = 0;
      const auto time_is_up = [&] {
        if (parts == 1 || (unclocked += operations_per_step) < kOperationsPerClockReading) return false;
        unclocked = 0;
        return Clock::now() > end;
      };
      for (Index t = first;; ++t) {
        if (rank == 0 && (!watch_.go_on(operations_per_step) || time_is_up())) {
          last_step.store(t, std::memory_order_relaxed);
        }
        const std::uint64_t round = thread.round_;
        if (!step(thread, t)) return;
        if (thread.round_ == round) thread.sync();
        if (t < last_step.load(std::memory_order_relaxed)) continue;
        if (rank == 0) next = t + 1;
        return;
      }
    });
    return next;
  }

  const Runtime& runtime_;
  Watch& watch_;
};

}  // namespace cola
