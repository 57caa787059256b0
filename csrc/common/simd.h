// Vectors of the instruction set being compiled, and the few operations that the compiler's vector types lack.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "common/array.h"
#include "common/isa.h"
#include "common/range.h"

#define COLA_INLINE inline __attribute__((always_inline))
#define COLA_LAMBDA __attribute__((always_inline))

namespace cola::COLA_ISA {

constexpr int kVectorBytes = kIsa == Isa::avx512 ? 64 : kIsa == Isa::avx2 ? 32 : 16;
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kIsa == Isa::avx512 ? 32 : 16;
#endif

template <class Element>
struct VectorOf {
  typedef Element type __attribute__((vector_size(kVectorBytes)));
};
template <class Element>
using Vec = typename VectorOf<Element>::type;
template <class Real>
using Bits = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
template <class V>
using ElementOf = std::decay_t<decltype(std::declval<V>()[0])>;
template <class Real>
constexpr int kLanes = kVectorBytes / sizeof(Real);

// Calls body(0) ... body(N - 1) with compile-time indices, so that arrays of vectors stay in registers.
template <class Body, int... I>
COLA_INLINE void unroll(Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>()), ...);
}
template <int N, class Body>
COLA_INLINE void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, N>());
}

template <class Real>
COLA_INLINE Vec<Real> splat(Real value) {
  return value - Vec<Real>{};
}

template <class Real>
COLA_INLINE Vec<Real> load(const Real* from) {
  typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
  return *reinterpret_cast<const Unaligned*>(from);
}

template <class Real>
COLA_INLINE void store(Real* to, Vec<Real> value) {
  typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

// 0, 1, 2, ... as integers as wide as Real.
template <class Real>
COLA_INLINE Vec<Bits<Real>> lane_index() {
  Vec<Bits<Real>> index{};
  unroll<kLanes<Real>>([&](auto i) COLA_LAMBDA { index[i()] = i(); });
  return index;
}

// The first `count` elements (1 to kLanes), then zeros. Touches no memory past them.
template <class Real>
COLA_INLINE Vec<Real> load_first(const Real* from, Index count) {
#if defined(__AVX512F__)
  return (Vec<Real>)_mm512_maskz_loadu_epi32((1u << count * (sizeof(Real) / 4)) - 1, from);
#elif defined(__AVX2__)
  return (Vec<Real>)_mm256_maskload_ps((const float*)from, (__m256i)(lane_index<Real>() < Bits<Real>(count)));
#else
  Vec<Real> value{};
  unroll<kLanes<Real>>([&](auto i) COLA_LAMBDA { value[i()] = i() < count ? from[i()] : 0; });
  return value;
#endif
}

template <class Real>
COLA_INLINE void store_first(Real* to, Vec<Real> value, Index count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi32(to, (1u << count * (sizeof(Real) / 4)) - 1, (__m512i)value);
#else
  unroll<kLanes<Real>>([&](auto i) COLA_LAMBDA {
    if (i() < count) to[i()] = value[i()];
  });
#endif
}

// A NaN in `b` comes through.
template <class V>
COLA_INLINE V vmax(V a, V b) {
  return a > b ? a : b;
}
template <class V>
COLA_INLINE V vmin(V a, V b) {
  return a < b ? a : b;
}

// Keeps NaN, so that a clip cannot hide divergence.
template <class V>
COLA_INLINE V clip(V x, ElementOf<V> limit) {
  return vmin(splat(limit), vmax(splat(-limit), x));
}

template <class V>
COLA_INLINE V vabs(V x) {
  using Int = Vec<Bits<ElementOf<V>>>;
  return (V)((Int)x & ~(Int)(-V{}));
}

template <class V>
COLA_INLINE V vsqrt(V x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(x[0]) == 4)
    return _mm512_maskz_sqrt_ps(-1, x);
  else
    return _mm512_maskz_sqrt_pd(-1, x);
#elif defined(__AVX2__)
  if constexpr (sizeof(x[0]) == 4)
    return _mm256_sqrt_ps(x);
  else
    return _mm256_sqrt_pd(x);
#else
  unroll<kLanes<ElementOf<V>>>([&](auto i) COLA_LAMBDA { x[i()] = __builtin_sqrt(x[i()]); });
  return x;
#endif
}

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, class V, int... I>
COLA_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, Vec<Bits<ElementOf<V>>>{Pick::at(I)...});
#endif
}
template <class Pick, class V>
COLA_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes<ElementOf<V>>>());
}

template <int Distance>
struct Partner {
  static constexpr int at(int lane) { return lane ^ Distance; }
};

// Combines all lanes; every lane of the result holds the answer.
template <int Distance = 1, class V, class Combine>
COLA_INLINE V fold_lanes(V x, Combine combine) {
  if constexpr (Distance == kLanes<ElementOf<V>>) {
    return x;
  } else {
    return fold_lanes<2 * Distance>(combine(x, shuffle<Partner<Distance>>(x, x)), combine);
  }
}

template <class V>
COLA_INLINE ElementOf<V> sum_lanes(V x) {
  return fold_lanes(x, [](V a, V b) COLA_LAMBDA { return a + b; })[0];
}

template <class V>
COLA_INLINE ElementOf<V> max_lanes(V x) {
  return fold_lanes(x, [](V a, V b) COLA_LAMBDA { return vmax(a, b); })[0];
}

// Bit i is set where lane i is not zero.
template <class V>
COLA_INLINE unsigned nonzero_lanes(V x) {
#if defined(__AVX512F__)
  if constexpr (sizeof(x[0]) == 4)
    return _mm512_cmpneq_ps_mask(x, V{});
  else
    return _mm512_cmpneq_pd_mask(x, V{});
#elif defined(__AVX2__)
  if constexpr (sizeof(x[0]) == 4)
    return _mm256_movemask_ps((V)(x != 0));
  else
    return _mm256_movemask_pd((V)(x != 0));
#else
  unsigned bits = 0;
  unroll<kLanes<ElementOf<V>>>([&](auto i) COLA_LAMBDA { bits |= unsigned(x[i()] != 0) << i(); });
  return bits;
#endif
}

}  // namespace cola::COLA_ISA
