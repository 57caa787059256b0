// What a cell is in C++: a struct of sizes and of functions on one vector of units. Compare reference/cells.
//
// An engine wraps those functions in micro-kernels of its own, which loop over a panel, and picks them with with_cell
// (cells/all.h). Everything is inlined into them, so whatever an engine does not read is never computed.
#pragma once

#include "cells/spec.h"
#include "common/math.h"

namespace cola::COLA_ISA {

constexpr int kMostGates = 4, kMostOutputs = 2, kMostPlanes = 3, kMostSaved = 5, kMostConstants = 8, kMostOptions = 4;

// One step of one vector of units. Planes are the outputs, then the private state.
template <class V>
struct Unit {
  V x[kMostGates];          // W z; with kSeparateSums, W_xh u + b alone
  V recurrent[kMostGates];  // with kSeparateSums, W_hh h
  V p[kMostConstants];      // the constants, then what `derive` made of them
  V before[kMostPlanes];
  V after[kMostPlanes];  // set by forward
  V saved[kMostSaved];   // set by forward; slope and backward read these and the planes, but not the sums
};

// The gradient by each part of a Unit. Start from Gradient<V>{}, and fill `after`: for an output, its gradient times
// the slope; for a private plane, what the next step passed back.
template <class V>
struct Gradient {
  V after[kMostPlanes];
  V x[kMostGates], recurrent[kMostGates];
  V p[kMostConstants];
  V before[kMostPlanes];  // through the unit alone, and not through W_hh
};

// The defaults of a cell, which also has kName, forward and backward.
struct BasicCell {
  static constexpr int kGates = 1, kOutputs = 1, kState = 0, kSaved = 0, kConstants = 0, kDerived = 0;
  static constexpr int kTracedGates = kMostGates;  // only the first so many gates reach a traced plane
  static constexpr bool kSeparateSums = false;
  // The gradient by the sums is that by the outputs times a factor that depends on the constants alone.
  static constexpr bool kSteadyGain = false;

  // Fills up to kMostOptions numbers that the other functions get as `options`.
  static void read_options(const CellSpec&, double*) {}

  // From one unit's constants, p[0] to p[kConstants - 1], fills the kDerived numbers after them.
  static void derive(double*) {}

  // The derivative of the outputs by the quantity whose gradient COLA estimates. It is at most the entry's max_slope.
  template <class V>
  COLA_INLINE static V slope(const Unit<V>&, const ElementOf<V>*) {
    return V{} + 1;
  }
};

template <class V>
COLA_INLINE V vsigmoid(V x) {
  using Real = ElementOf<V>;
  const auto [power, even, odd] = split_exp(clip(x, sizeof(Real) == 4 ? 40 : 80));
  const V above = power * (even + odd);
  return above / (above + (even - odd));
}

}  // namespace cola::COLA_ISA
