// The team and its barrier, for ThreadSanitizer. The parts share plain variables, so a missing barrier is a race.
//
// The sanitizer cannot see into GCC's OpenMP library, so this file supplies the few functions that the team calls.
#include "common/team.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <vector>

namespace {

thread_local int own_rank = 0, own_size = 1;
int most_granted = 64, launches = 0;
std::mutex reduction;

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

}  // namespace

extern "C" {
int omp_get_thread_num() noexcept { return own_rank; }
int omp_get_num_threads() noexcept { return own_size; }
void GOMP_atomic_start() { reduction.lock(); }
void GOMP_atomic_end() { reduction.unlock(); }

void GOMP_parallel(void (*work)(void*), void* data, unsigned asked, unsigned) {
  const int size = std::min<int>(asked, most_granted);
  const auto run = [=](int rank) {
    own_rank = rank;
    own_size = size;
    work(data);
  };
  std::vector<std::thread> others;
  for (int rank = 1; rank < size; ++rank) others.emplace_back(run, rank);
  run(0);
  for (std::thread& other : others) other.join();
  ++launches;
}
}

using namespace cola;

constexpr int kParts = 4;

// At each step, every part mixes what all parts wrote. Goes on until `steps`, or for ever if that is 0.
std::uint64_t mix(const Runtime& runtime, Index steps, bool meets = true) {
  Watch watch(runtime);
  std::uint64_t written[2][kParts] = {}, mixed[kParts] = {};
  Index taken[kParts] = {};
  const bool finished = Team(kParts, runtime, watch).loop(1e7, [&](Thread& thread, Index t) {
    thread.each([&](int part) { written[t & 1][part] = mixed[part] + t + part; });
    thread.arrive();
    thread.each([&](int part) { expect(taken[part]++ == t, "each part takes each step once"); });
    if (meets) thread.wait();
    thread.each([&](int part) {
      for (std::uint64_t value : written[t & 1]) mixed[part] = mixed[part] * 31 + value;
    });
    if (t % 100 == 0 && thread.parts.first == 0) std::this_thread::sleep_for(std::chrono::milliseconds(21));
    return t + 1 != steps;
  });
  expect(finished == (steps > 0), "only Ctrl-C ends a loop early");
  expect(!meets || std::count(taken, taken + kParts, taken[0]) == kParts, "all parts stop at the same step");
  return mixed[kParts - 1];
}

void steps_without_a_barrier_meet_at_their_end(const Runtime& runtime) {
  Watch watch(runtime);
  Index values[2][kParts] = {};
  Team(kParts, runtime, watch).loop(1, [&](Thread& thread, Index t) {
    thread.each([&](int part) { values[~t & 1][part] = values[t & 1][(part + 1) % kParts] + 1; });
    return t < 99;
  });
  expect(values[0][0] == 100, "a step sees the last one's results");
}

void ctrl_c_reaches_parts_that_outlast_the_caller(const Runtime& runtime) {
  Watch watch(runtime);
  int ended[kParts] = {};
  Team(kParts, runtime, watch).each([&](int part) {
    while (part > 0 && watch.go_on(1)) std::this_thread::yield();
    ++ended[part];
  });
  expect(watch.stopped() && std::count(ended, ended + kParts, 1) == kParts, "each part runs once");
}

int main(int count, char** arguments) {
  const auto never = [] { return false; };
  const auto at_once = [] { return true; };
  const Runtime alone{1, true, never}, together{kParts, true, never}, interrupted{kParts, true, at_once};
  if (count > 1 && std::string(arguments[1]) == "--skip-the-wait") return mix(together, 300, false) == 0;

  const std::uint64_t expected = mix(alone, 300);
  expect(mix(together, 300) == expected && launches > 2, "threads that pause and go on give one thread's result");
  expect(mix({kParts, false, never}, 300) == expected, "so do threads that give way to one");
  mix(interrupted, 0);
  steps_without_a_barrier_meet_at_their_end(together);
  ctrl_c_reaches_parts_that_outlast_the_caller(interrupted);
  most_granted = 3;
  expect(mix(together, 300) == expected, "so do fewer threads than were asked for");
}
