// The instruction sets that csrc/kernels is compiled for, and the choice between them at run time.
//
// A kernel is declared once as `template <Isa> R kernel(...)`. Its file in csrc/kernels defines the specialisation
// for kIsa, and a binding calls it through with_isa. Everything else in such a file lives in `namespace
// cola::COLA_ISA`, so the builds never share a symbol.
#pragma once

#include <type_traits>

namespace cola {

enum class Isa { baseline, avx2, avx512 };

#ifdef COLA_ISA
constexpr Isa kIsa = Isa::COLA_ISA;
#endif

inline Isa widest_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

extern Isa active_isa;

// with_isa([&](auto isa) { return kernel<isa()>(job); })
template <class Call>
auto with_isa(Call call) {
#if defined(COLA_ONLY_ISA)  // a sanitised build
  return call(std::integral_constant<Isa, Isa::COLA_ONLY_ISA>());
#else
#ifdef __x86_64__
  if (active_isa == Isa::avx512) return call(std::integral_constant<Isa, Isa::avx512>());
  if (active_isa == Isa::avx2) return call(std::integral_constant<Isa, Isa::avx2>());
#endif
  return call(std::integral_constant<Isa, Isa::baseline>());
#endif
}

}  // namespace cola
