// exp and tanh on vectors, to a few units in the last place. NaN comes through both.
#pragma once

#include "common/simd.h"

namespace cola::COLA_ISA {

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }

// exp(x) = power * (1 + rest), where power is a power of two.
template <class V>
struct SplitExp {
  V power, rest;
};

// For |x| small enough that the power is a normal number.
template <class V>
COLA_INLINE SplitExp<V> split_exp(V x) {
  using Real = ElementOf<V>;
  constexpr bool single = sizeof(Real) == 4;
  constexpr int mantissa = single ? 23 : 52, bias = single ? 127 : 1023, degree = single ? 7 : 13;
  // Adding this rounds to an integer, and leaves it, biased, in the low bits.
  constexpr Real rounder = Real(1.5) * (Bits<Real>(1) << mantissa) + bias;
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr Real ln2_high = 0.693145751953125, ln2_low = 1.42860682030941723212e-6;

  const V shifted = x * Real(1.44269504088896340736) + rounder, n = shifted - rounder;
  const V r = (x - n * ln2_high) - n * ln2_low;
  V series = splat(Real(inverse_factorial(degree)));
  unroll<degree - 1>([&](auto i) COLA_LAMBDA {
    constexpr Real coefficient = inverse_factorial(degree - 1 - decltype(i)::value);
    series = series * r + coefficient;
  });
  return {(V)((Vec<std::make_unsigned_t<Bits<Real>>>)shifted << mantissa), series * r};
}

// For x <= 0. Exactly 0 far below it.
template <class V>
COLA_INLINE V vexp(V x) {
  using Real = ElementOf<V>;
  // There the biased exponent is 0, which makes the power 0.
  const auto [power, rest] = split_exp(vmax(splat(Real(sizeof(Real) == 4 ? -88 : -709)), x));
  return power * rest + power;
}

template <class V>
COLA_INLINE V vtanh(V x) {
  using Real = ElementOf<V>;
  const auto [power, rest] = split_exp(clip(x + x, sizeof(Real) == 4 ? 20 : 40));
  const V expm1 = power * rest + (power - Real(1));
  return expm1 / (expm1 + Real(2));
}

}  // namespace cola::COLA_ISA
