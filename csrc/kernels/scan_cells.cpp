// Wraps each cell in the micro-kernels of the scans.
#include "cells/all.h"
#include "common/rows.h"
#include "scan/cell_kernels.h"
#include "scan/job.h"

namespace cola::COLA_ISA::scan {
namespace {

// Calls each(b, i, access, unit, options) for every vector of every row, with the constants and the planes before.
template <class Cell, class Real, class Each>
COLA_INLINE void for_units(const Step<Real>& step, Each each) {
  Real options[kMostOptions];
  std::copy_n(step.options, kMostOptions, options);
  for (Index b = 0; b < step.rows; ++b) {
    sweep<Real>(step.units, [&](Index i, auto access) COLA_LAMBDA {
      Unit<Vec<Real>> unit;
      for (int c = 0; c < Cell::kConstants + Cell::kDerived; ++c) unit.p[c] = load(step.constants + c * step.pitch + i);
      for (int n = 0; n < Cell::kOutputs + Cell::kState; ++n) unit.before[n] = access.get(step.before[n][b] + i);
      each(b, i, access, unit, options);
    });
  }
}

// The arguments are copied, so that the compiler knows that no store changes them.
template <class Cell, class Real>
void forward(const Step<Real>& given_step, const Sums<Real>& given_sums) {
  const Step<Real> step = given_step;
  const Sums<Real> sums = given_sums;
  for_units<Cell>(step, [&](Index b, Index i, auto access, Unit<Vec<Real>>& unit, const Real* options) COLA_LAMBDA {
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      const Index column = gate * step.pitch + i;
      unit.x[gate] = access.get(sums.x[b] + column) + load(sums.bias + column);
      unit.recurrent[gate] = access.get(sums.recurrent[b] + column);
      if (!Cell::kSeparateSums) unit.x[gate] += unit.recurrent[gate];
    }
    Cell::forward(unit, options);
    for (int n = 0; n < Cell::kOutputs + Cell::kState; ++n) access.put(step.after[n][b] + i, unit.after[n]);
    for (int n = 0; n < Cell::kSaved; ++n) access.put(step.saved[b] + n * step.saved_pitch + i, unit.saved[n]);
  });
}

template <class Cell, class Real>
void backward(const Step<Real>& given_step, const Flow<Real>& given_flow) {
  using V = Vec<Real>;
  constexpr int planes = Cell::kOutputs + Cell::kState;
  const Step<Real> step = given_step;
  const Flow<Real> flow = given_flow;
  for_units<Cell>(step, [&](Index b, Index i, auto access, Unit<V>& unit, const Real* options) COLA_LAMBDA {
    const auto at = [&](Matrix<Real> padded, int plane) COLA_LAMBDA { return padded[b] + plane * step.pitch + i; };
    for (int n = 0; n < planes; ++n) unit.after[n] = access.get(step.after[n][b] + i);
    for (int n = 0; n < Cell::kSaved; ++n) unit.saved[n] = access.get(step.saved[b] + n * step.saved_pitch + i);

    Gradient<V> g{};
    const V slope = Cell::slope(unit, options);
    if (flow.mu) {
      const V s = slope * access.get(flow.g[0][b] + i);
      g.after[0] = teaching_signal(s, slope, load(flow.mu + i));
      store(at(flow.signal.s, 0), s);
      store(at(flow.signal.delta, 0), g.after[0]);
      store(at(flow.signal.slope, 0), slope);
    } else {
      for (int n = 0; n < planes; ++n) g.after[n] = access.get(at(flow.carry, n));
      for (int n = 0; n < Cell::kOutputs; ++n) g.after[n] = slope * (g.after[n] + access.get(flow.g[n][b] + i));
    }
    Cell::backward(unit, g, options);

    for (int n = 0; n < planes && !flow.mu; ++n) store(at(flow.carry, n), g.before[n]);
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      store(at(flow.d, gate), g.x[gate]);
      if (Cell::kSeparateSums) store(at(flow.d_recurrent, gate), g.recurrent[gate]);
    }
    for (int c = 0; c < Cell::kConstants && flow.constants.data; ++c) {
      store(at(flow.constants, c), load(at(flow.constants, c)) + g.p[c]);
    }
  });
}

}  // namespace

template <class Real>
CellKernels<Real> find_cell(const CellSpec& spec) {
  const auto is_plane = [&](int plane) { return plane >= 0 && plane < spec.planes(); };
  if ((spec.recurrent && spec.outputs > 1) || spec.traced.size() > 2 ||
      !std::all_of(spec.traced.begin(), spec.traced.end(), is_plane)) {
    throw std::invalid_argument("the C++ scans take at most two traced planes, and one output with recurrence");
  }
  return with_cell(spec, [&](auto cell) {
    using Cell = decltype(cell);
    CellKernels<Real> kernels{};
    kernels.forward = forward<Cell, Real>;
    kernels.backward = backward<Cell, Real>;
    kernels.derive = Cell::derive;
    kernels.saved = Cell::kSaved;
    kernels.derived = Cell::kDerived;
    kernels.traced_gates = std::min(Cell::kTracedGates, Cell::kGates);
    Cell::read_options(spec, kernels.options);
    return kernels;
  });
}

template CellKernels<float> find_cell(const CellSpec&);
template CellKernels<double> find_cell(const CellSpec&);

}  // namespace cola::COLA_ISA::scan

template <>
int cola::scan::saved_planes<cola::kIsa>(const CellSpec& cell) {
  return cell.state + COLA_ISA::scan::find_cell<float>(cell).saved;
}
