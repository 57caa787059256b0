// The threads of one call: how many, how they start, how they wait for each other and how they are stopped.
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
#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace cola {

// What a call may use. Made by a binding, while it holds the GIL.
struct Runtime {
  int threads = 1;
  bool always_split = false;        // use all of them even where the job is too small to gain
  bool (*interrupted)() = nullptr;  // true after Ctrl-C; only the calling thread, rank 0, may ask

  // The threads for a job that has enough work for `shares` of them, and cannot be cut into more than `most` parts.
  int team_size(double shares, double most) const {
    return int(std::clamp<double>(always_split ? most : std::min(shares, most), 1, threads));
  }
};

// Denormals are many times slower than other numbers, and decaying averages end up there.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
  ~FlushDenormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;
  static std::uint64_t mode() { return _mm_getcsr(); }
  static void set_mode(std::uint64_t bits) { _mm_setcsr(unsigned(bits)); }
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
      _mm_pause();
#endif
    }
  }
}

// Each thread counts its arrivals in a cache line of its own, so a wait costs one transfer between cores. Work that
// needs nothing from the others can go between arrive and wait.
class Barrier {
 public:
  static constexpr int kMaxThreads = 64;

  explicit Barrier(int size) : size_(size) {
    for (int rank = 0; rank < size; ++rank) arrivals_[rank].count.store(0, std::memory_order_relaxed);
  }

  void arrive(int rank) {
    std::atomic<std::uint64_t>& mine = arrivals_[rank].count;
    mine.store(mine.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }

  void wait(int rank) const {
    const std::uint64_t round = arrivals_[rank].count.load(std::memory_order_relaxed);
    for (int other = 0; other < size_; ++other) {
      wait_until([&] { return arrivals_[other].count.load(std::memory_order_acquire) >= round; });
    }
  }

  void sync(int rank) {
    arrive(rank);
    wait(rank);
  }

 private:
  struct alignas(128) Line {
    std::atomic<std::uint64_t> count;
  };
  Line arrivals_[kMaxThreads];
  int size_;
};

using Clock = std::chrono::steady_clock;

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

// Runs work(rank, size) on up to `threads` threads; rank 0 is the caller. OpenMP may grant fewer than were asked
// for. `work` must not throw.
template <class Work>
inline void run_team(int threads, Work work) {
#ifdef _OPENMP
  if (threads > 1) {
    const Clock::time_point start = Clock::now();
    Clock::rep least = Clock::duration::max().count();
#pragma omp parallel num_threads(threads) reduction(min : least)
    {
      const Clock::duration before = Crowding::thread_time();
      const FlushDenormals flush;
      work(omp_get_thread_num(), omp_get_num_threads());
      least = (Crowding::thread_time() - before).count();
    }
    const Clock::duration wall = Clock::now() - start;
    Crowding::report(wall, wall - Clock::duration(least));
    return;
  }
#endif
  const FlushDenormals flush;
  work(0, 1);
}

// Looks for Ctrl-C about ten times a second, without reading the clock at every step.
class Watch {
 public:
  explicit Watch(const Runtime& runtime) : interrupted_(runtime.interrupted) {}

  // For rank 0, after about `operations` more arithmetic operations.
  void poll(double operations) {
    if ((operations_ += operations) < 1e7 || stopped()) return;
    operations_ = 0;
    const auto now = Clock::now();
    if (now < next_) return;
    const bool first = next_ == decltype(next_)();
    next_ = now + std::chrono::milliseconds(100);
    if (!first && interrupted_()) stopped_.store(true, std::memory_order_relaxed);
  }

  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }

 private:
  bool (*interrupted_)();
  double operations_ = 0;
  Clock::time_point next_{};
  alignas(128) std::atomic<bool> stopped_{false};
};

}  // namespace cola
