// The table through which a scan reaches its cell: one step of some rows and units, forward or backward.
// kernels/scan_cells.cpp fills it.
#pragma once

#include "cells/cell.h"
#include "online/rule.h"

namespace cola::COLA_ISA::scan {

// Every matrix begins at the first of the rows and of the units. In a padded one, gates and planes lie `pitch` apart.
template <class Real>
struct Step {
  Index rows, units, pitch;
  Matrix<Real> before[kMostPlanes], after[kMostPlanes];  // they may be the same
  Matrix<Real> saved;
  Index saved_pitch;
  const Real* constants;  // padded, with the derived ones
  const double* options;
};

// All padded.
template <class Real>
struct Sums {
  Matrix<Real> x, recurrent;  // W_xh u and W_hh h
  const Real* bias;
};

// The gradients of one step. All but `g` are padded.
template <class Real>
struct Flow {
  Matrix<Real> g[kMostOutputs];  // by the outputs, from outside the layer
  Matrix<Real> carry;            // by the planes: what the next step passed back, and then what this one does
  Matrix<Real> d, d_recurrent;   // filled; the second only for a cell with separate sums
  Matrix<Real> constants;        // added to, unless it has no data
  // With `mu`, COLA's delta takes the place of the carry, and `signal` is filled.
  const Real* mu = nullptr;
  Signal<Real> signal;
};

template <class Real>
struct CellKernels {
  void (*forward)(const Step<Real>&, const Sums<Real>&);
  void (*backward)(const Step<Real>&, const Flow<Real>&);
  void (*derive)(double*);
  int saved, derived;  // how many numbers of each a unit has
  int traced_gates;    // only the first so many reach a traced plane
  double options[kMostOptions];
};

// Throws if there is no such cell.
template <class Real>
CellKernels<Real> find_cell(const CellSpec& spec);

}  // namespace cola::COLA_ISA::scan
