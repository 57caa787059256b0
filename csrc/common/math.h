// exp and tanh on vectors, to a few units in the last place. NaN comes through both.
#pragma once

#include "common/simd.h"

namespace cola::COLA_ISA {

// Coefficient k of the numerator of exp's Pade approximant of this degree.
constexpr double pade(int degree, int k) {
  return k ? pade(degree, k - 1) * (degree - k + 1) / (k * (2 * degree - k + 1)) : 1;
}

// The sum of pade(k) r2^(k / 2) over k = K, K + 2, ...
template <int Degree, int K, class V>
COLA_INLINE V pade_series(V r2) {
  constexpr ElementOf<V> coefficient = pade(Degree, K);
  if constexpr (K + 2 > Degree) {
    return splat(coefficient);
  } else {
    return coefficient + r2 * pade_series<Degree, K + 2>(r2);
  }
}

// exp(x) = power (even + odd) / (even - odd), where power is a power of two.
template <class V>
struct SplitExp {
  V power, even, odd;
};

// For |x| small enough that the power is a normal number.
template <class V>
COLA_INLINE SplitExp<V> split_exp(V x) {
  using Real = ElementOf<V>;
  constexpr bool single = sizeof(Real) == 4;
  constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023, degree = single ? 3 : 6;
  // Adding this rounds to an integer, and leaves it, biased, in the low bits.
  constexpr Real rounder = Real(1.5) * (Bits<Real>(1) << mantissa) + bias;
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr Real ln2_high = 0.693145751953125, ln2_low = 1.42860682030941723212e-6;

  const V shifted = x * Real(1.44269504088896340736) + rounder, n = shifted - rounder;
  const V r = (x - n * ln2_high) - n * ln2_low;
  const V power = (V)((Vec<std::make_unsigned_t<Bits<Real>>>)shifted << mantissa);
  return {power, pade_series<degree, 0>(r * r), r * pade_series<degree, 1>(r * r)};
}

// For x <= 0. Exactly 0 far below it.
template <class V>
COLA_INLINE V vexp(V x) {
  using Real = ElementOf<V>;
  // There the biased exponent is 0, which makes the power 0.
  const auto [power, even, odd] = split_exp(vmax(splat(Real(sizeof(Real) == 4 ? -88 : -709)), x));
  return power * (even + odd) / (even - odd);
}

// (exp(2x) - 1) / (exp(2x) + 1), arranged so that nothing cancels near 0.
template <class V>
COLA_INLINE V vtanh(V x) {
  const auto [power, even, odd] = split_exp(clip(x + x, sizeof(x[0]) == 4 ? 20 : 40));
  const V below = power - 1, above = power + 1;
  return (below * even + above * odd) / (above * even + below * odd);
}

}  // namespace cola::COLA_ISA
