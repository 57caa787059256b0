// What a team is made of: the threads that a call may use, how they start and wait, and how Ctrl-C reaches them.
#pragma once

#include <time.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace cola {

using Clock = std::chrono::steady_clock;

constexpr int kMaxThreads = 64;

// What a call may use. Made by a binding, while it holds the GIL.
struct Runtime {
  int threads = 1;
  bool always_split = false;        // use all of them, even where the job is too small or the cores are crowded
  bool (*interrupted)() = nullptr;  // true after Ctrl-C; only the calling thread may ask

  // The parts for a job that has enough work for `shares` threads, and cannot be cut into more than `most`.
  int team_size(double shares, double most) const {
    return int(std::clamp<double>(always_split ? most : std::min(shares, most), 1, threads));
  }
};

// Looks for Ctrl-C about ten times a second, without reading the clock at every step.
class Watch {
 public:
  explicit Watch(const Runtime& runtime) : interrupted_(runtime.interrupted) {}

  // Any thread may call this, after about `operations` arithmetic operations. False once the call is to stop.
  bool go_on(double operations) {
    if (std::this_thread::get_id() == caller_ && (operations_ += operations) >= 1e7) look();
    return !stopped();
  }

  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }

 private:
  void look() {
    operations_ = 0;
    const Clock::time_point now = Clock::now();
    if (now < next_ || stopped()) return;
    const bool first = next_ == Clock::time_point();
    next_ = now + std::chrono::milliseconds(100);
    if (!first && interrupted_()) stopped_.store(true, std::memory_order_relaxed);
  }

  bool (*interrupted_)();
  double operations_ = 0;
  Clock::time_point next_{};
  // All threads read these two, so they are kept away from the lines that the caller writes.
  alignas(128) std::atomic<bool> stopped_{false};
  const std::thread::id caller_ = std::this_thread::get_id();
};

// Denormals are many times slower than other numbers, and decaying averages end up there.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
  ~FlushDenormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;
  static std::uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(std::uint64_t bits) { __builtin_ia32_ldmxcsr(unsigned(bits)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;
  static std::uint64_t mode() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t mode() { return 0; }
  static void set_mode(std::uint64_t) {}
#endif
  std::uint64_t saved_;
};

// Spins briefly, then yields, so that a thread without a core of its own can catch up.
template <class Ready>
inline void wait_until(Ready ready) {
  for (int spins = 0; !ready(); ++spins) {
    if (spins > 64) {
      std::this_thread::yield();
    } else {
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }
}

// Each thread counts its arrivals in a cache line of its own, so a wait costs one transfer between cores.
class Barrier {
 public:
  explicit Barrier(int most_threads) {
    for (int rank = 0; rank < most_threads; ++rank) arrivals_[rank].count.store(0, std::memory_order_relaxed);
  }

  // Rounds count from 1.
  void arrive(int rank, std::uint64_t round) { arrivals_[rank].count.store(round, std::memory_order_release); }

  void wait(int threads, std::uint64_t round) const {
    for (int other = 0; other < threads; ++other) {
      wait_until([&] { return arrivals_[other].count.load(std::memory_order_acquire) >= round; });
    }
  }

 private:
  struct alignas(128) Line {
    std::atomic<std::uint64_t> count;
  };
  Line arrivals_[kMaxThreads];
};

// Whether other work has lately kept a team's threads off their cores. Threads that meet at every step then spend
// their time waiting for each other, and one thread alone is many times faster.
class Crowding {
 public:
  static bool now() { return Clock::now().time_since_epoch().count() < until_.load(std::memory_order_relaxed); }

  // A team took `wall`, of which one of its threads was not running for `lost`. Trying again costs a tenth of the time.
  static void report(Clock::duration wall, Clock::duration lost) {
    if (lost < std::chrono::microseconds(300) || lost < wall / 3) return;
    until_ = (Clock::now() + std::min<Clock::duration>(10 * lost, std::chrono::seconds(1))).time_since_epoch().count();
  }

  static Clock::duration thread_time() {
    timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

 private:
  static inline std::atomic<Clock::rep> until_{0};
};

// Runs work(rank, size) on up to `threads` threads; rank 0 is the caller. OpenMP may grant fewer than were asked for.
inline void start_threads(int threads, void (*work)(const void* context, int rank, int size), const void* context) {
#ifdef _OPENMP
  if (threads > 1) {
    const Clock::time_point start = Clock::now();
    Clock::rep most_lost = 0, longest = 0;
#pragma omp parallel num_threads(threads) reduction(max : most_lost, longest)
    {
      const Clock::duration before = Crowding::thread_time();
      const FlushDenormals flush;
      work(context, omp_get_thread_num(), omp_get_num_threads());
      longest = (Clock::now() - start).count();
      most_lost = longest - (Crowding::thread_time() - before).count();
    }
    const Clock::duration wall = Clock::now() - start, joining = wall - Clock::duration(longest);
    Crowding::report(wall, Clock::duration(most_lost) + joining);
    return;
  }
#endif
  const FlushDenormals flush;
  work(context, 0, 1);
}

// One copy of the code serves one thread and many, so that they round alike.
template <class Work>
void start_threads(int threads, const Work& work) {
  const auto call = [](const void* context, int rank, int size) __attribute__((noinline)) {
    (*static_cast<const Work*>(context))(rank, size);
  };
  start_threads(threads, call, &work);
}

}  // namespace cola
