// The step engine's micro-kernel for a cell: one step of a panel of units, in all live rows.
#pragma once

#include "cells/all.h"
#include "common/workspace.h"

namespace cola::COLA_ISA {

// Matrices have a row for each row of the batch. Planes lie `pitch` apart in it, and units count from the thread's
// first.
template <class Real>
struct PanelStep {
  Range units;
  Index rows, pitch;
  const bool* fresh;          // a new sequence starts in this row
  Matrix<Real> x, recurrent;  // the panel's sums: for each vector of units, its gates side by side
  Matrix<Real> h_before, h;
  Matrix<Real> state;      // the private planes, moved in place
  Matrix<Real> constants;  // a row for each constant, and for each number derived from them
  bool learning;           // fill the two below
  Matrix<Real> slope;
  Matrix<Real> gains;  // what turns each output's delta into the gradient of each sum: see gain_plane
};

// The plane of `gains` for one gate and output. With separate sums, the recurrent ones come second.
constexpr Index gain_plane(int gates, int outputs, bool recurrent, int gate, int output) {
  return ((recurrent ? gates : 0) + gate) * outputs + output;
}

template <class Cell, class Real>
COLA_INLINE void store_gains(const Unit<Vec<Real>>& unit, const Real* options, Real* to, Index pitch) {
  unroll<Cell::kOutputs>([&](auto output) COLA_LAMBDA {
    Gradient<Vec<Real>> g{};
    g.after[output()] = splat(Real(1));
    Cell::backward(unit, g, options);
    unroll<Cell::kGates>([&](auto gate) COLA_LAMBDA {
      store(to + gain_plane(Cell::kGates, Cell::kOutputs, false, gate(), output()) * pitch, g.x[gate()]);
      if constexpr (Cell::kSeparateSums) {
        store(to + gain_plane(Cell::kGates, Cell::kOutputs, true, gate(), output()) * pitch, g.recurrent[gate()]);
      }
    });
  });
}

// Lanes past the last unit get an output and a slope of 0, whatever the cell makes of them.
template <class Cell, class Real>
void step_panel(const PanelStep<Real>& given, const Real* given_options) {
  using V = Vec<Real>;
  constexpr int lanes = kLanes<Real>, outputs = Cell::kOutputs;
  // Local copies, which the stores below cannot alias.
  const PanelStep<Real> p = given;
  Real options[kMostOptions];
  std::copy_n(given_options, kMostOptions, options);

  for (Index i = p.units.first; i < p.units.end; i += lanes) {
    const auto is_unit = lane_index<Real>() < Bits<Real>(p.units.end - i);
    const Index sums = (i - p.units.first) * Cell::kGates;
    Unit<V> unit{};
    unroll<Cell::kConstants + Cell::kDerived>([&](auto c) COLA_LAMBDA { unit.p[c()] = load(p.constants[c()] + i); });
    if (Cell::kSteadyGain && p.learning) store_gains<Cell>(unit, options, p.gains[0] + i, p.pitch);

    for (Index b = 0; b < p.rows; ++b) {
      unroll<Cell::kGates>([&](auto gate) COLA_LAMBDA {
        unit.x[gate()] = load(p.x[b] + sums + gate() * lanes);
        if constexpr (Cell::kSeparateSums) unit.recurrent[gate()] = load(p.recurrent[b] + sums + gate() * lanes);
      });
      unroll<outputs + Cell::kState>([&](auto plane) COLA_LAMBDA {
        const Real* from =
            plane() < outputs ? p.h_before[b] + plane() * p.pitch : p.state[b] + (plane() - outputs) * p.pitch;
        unit.before[plane()] = p.fresh[b] ? V{} : load(from + i);
      });
      Cell::forward(unit, options);
      unroll<outputs>([&](auto o) COLA_LAMBDA { store(p.h[b] + o() * p.pitch + i, is_unit ? unit.after[o()] : V{}); });
      unroll<Cell::kState>([&](auto s)
                               COLA_LAMBDA { store(p.state[b] + s() * p.pitch + i, unit.after[outputs + s()]); });
      if (!p.learning) continue;

      const V slope = is_unit ? Cell::slope(unit, options) : V{};
      unroll<outputs>([&](auto o) COLA_LAMBDA { store(p.slope[b] + o() * p.pitch + i, slope); });
      if constexpr (!Cell::kSteadyGain) store_gains<Cell>(unit, options, p.gains[b] + i, p.pitch);
    }
  }
}

// A cell's entry in the step engine's table.
template <class Real>
struct StepKernel {
  void (*step)(const PanelStep<Real>&, const Real* options);
  void (*derive)(double*);
  int derived;
  bool steady_gain;
  Real options[kMostOptions];

  // Throws if there is no such cell.
  explicit StepKernel(const CellSpec& spec) {
    double numbers[kMostOptions] = {};
    with_cell(spec, [&](auto cell) {
      using Cell = decltype(cell);
      step = step_panel<Cell, Real>;
      derive = Cell::derive;
      derived = Cell::kDerived;
      steady_gain = Cell::kSteadyGain;
      Cell::read_options(spec, numbers);
    });
    std::copy_n(numbers, kMostOptions, options);
  }
};

}  // namespace cola::COLA_ISA
