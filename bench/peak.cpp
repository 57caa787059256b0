// Nothing but independent fp32 multiply-adds, on every core, in the widest vectors of the machine that compiles it.
#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vec __attribute__((vector_size(kBytes)));
constexpr int kChains = 14;

// Returns the number of floating-point operations done.
extern "C" double multiply_add(long rounds, int threads) {
#pragma omp parallel num_threads(threads)
  {
    volatile float opaque = 0.5f;
    const Vec factor = opaque - Vec{};
    Vec sums[kChains], total{};
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) sums[i] = opaque - Vec{};
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 16
      for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
    }
#pragma GCC unroll 16
    for (int i = 0; i < kChains; ++i) total += sums[i];
    for (int lane = 0; lane < kBytes / 4; ++lane) opaque = opaque + total[lane];
  }
  return 2.0 * rounds * threads * kChains * (kBytes / 4);
}
